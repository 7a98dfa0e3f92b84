import pytest

# scripts/matrix passes these directories explicitly, in the rows that provide their servers.
collect_ignore = ["brokers", "databases"]


@pytest.fixture
def start_load(transactional_db, spawn):
    """Return a function that starts a `Load` with settings `overrides` and lock `options`."""
    from tests.deployments.load import Load  # imports models, so it must follow django.setup()

    return lambda overrides, **options: Load(spawn, overrides, options)
