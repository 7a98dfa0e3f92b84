"""The History page: search, pagination and operation without Redis."""

import pytest

from distlock.admin import _history, _log
from scripts.lib.ports import HOST, find_free_port
from tests.admin.pages import HISTORY, LIST, get_links, get_rows, get_text

pytestmark = pytest.mark.django_db


def get_lock_names(page):
    return [next(iter(get_links(row))) for row in get_rows(page, "distlock-history")]


def test_search_results_are_paginated(admin_client, admin_user, monkeypatch):
    monkeypatch.setattr(_history, "PAGE_SIZE", 2)
    for name in ["a:1", "b", "a:2", "a:3", "100%"]:
        _log.record_action(
            admin_user, name, f"Released the hold with fence 7, of view {name[0] * 3}."
        )

    first = admin_client.get(get_links(admin_client.get(LIST))["History"], {"q": "A: admin"})

    assert get_lock_names(first) == ["a:3", "a:2"]
    assert get_lock_names(admin_client.get(HISTORY + get_links(first)["Older"])) == ["a:1"]
    assert get_lock_names(admin_client.get(HISTORY, {"q": "bbb"})) == ["b"]
    assert get_lock_names(admin_client.get(HISTORY, {"q": "%"})) == ["100%"]


@pytest.mark.parametrize("query", ["q=%00", "lock=%00", "p=x", "p=99", "q=%FF"])
def test_invalid_query_string_returns_200(admin_client, query):
    assert admin_client.get(f"{HISTORY}?{query}").status_code == 200


def test_history_renders_without_redis(admin_client, admin_user, settings):
    _log.record_action(admin_user, "a", "Released the hold.")
    settings.DISTLOCK = {"URL": f"redis://{HOST}:{find_free_port()}"}

    [row] = get_rows(admin_client.get(HISTORY), "distlock-history")
    page = admin_client.get(get_links(row)["a"])

    assert "Redis is unavailable" in get_text(page) and "Released the hold." in get_text(page)
