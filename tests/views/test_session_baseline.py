"""The patch of `SessionBase` records the data as last loaded or saved, for every backend."""

from importlib import import_module

import pytest
from asgiref.sync import async_to_sync
from django.contrib.sessions.backends.base import SessionBase

from distlock._patches.sessions import get_baseline, set_baseline

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(params=["db", "cached_db", "cache", "file", "signed_cookies"])
def session(request, tmp_path, monkeypatch):
    """Return a stored session that has not been loaded."""
    store_class = import_module(f"django.contrib.sessions.backends.{request.param}").SessionStore
    monkeypatch.setattr(store_class, "_storage_path", str(tmp_path), raising=False)
    session = store_class()
    session.update({"count": 1, "cart": {"items": [1]}})
    session.save()
    return store_class(session.session_key)


@pytest.mark.parametrize("is_async", [False, True])
def test_baseline_changes_only_on_load_and_save(session, is_async):
    cart = (async_to_sync(session.aget) if is_async else session.get)("cart")
    assert session.accessed
    cart["items"].append(2)
    session["count"] = 2
    assert get_baseline(session) == {"count": 1, "cart": {"items": [1]}}
    (async_to_sync(session.asave) if is_async else session.save)()
    cart["items"].append(3)
    assert get_baseline(session) == {"count": 2, "cart": {"items": [1, 2]}}


def test_save_after_clear_sets_baseline_without_load():
    class Store(SessionBase):
        def save(self, must_create=False):
            pass

    (session := Store()).clear()
    session["count"] = 1
    session.save()
    assert get_baseline(session) == {"count": 1}


def test_unpicklable_value_is_copied():
    class LocalList(list):
        pass

    set_baseline(session := SessionBase(), {"items": (items := LocalList([1]))})
    items.append(2)
    assert get_baseline(session) == {"items": [1]}
