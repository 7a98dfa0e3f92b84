import pytest


@pytest.fixture(autouse=True)
def _check_stale_items(monkeypatch):
    monkeypatch.setattr("tests.testapp.models.Item.lock_check_stale", True)
