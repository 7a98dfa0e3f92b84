import pytest

from tests.activity.records import reset_activity


@pytest.fixture(autouse=True)
def _empty_activity(lock_redis):
    reset_activity(lock_redis)
