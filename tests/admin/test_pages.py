"""The change list and the detail page: content, invalid input and outages."""

import io
import os
import re

import pytest
from django.core.management import call_command

from distlock import Lock
from distlock._tasks.claims import QUEUED, Claim
from distlock.admin import LockAdmin
from scripts.lib.ports import HOST
from scripts.lib.servers import RedisServer
from scripts.lib.waiting import wait_until
from tests.admin.holders import hold_lock
from tests.admin.pages import LIST, get_links, get_listed_names, get_rows, get_text, open_first_row
from tests.support.locks import get_queue_length
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db


def backdate_hold(lock_redis, name, held_for=0, unrenewed_for=0, fence=None):
    """Subtract `held_for` and `unrenewed_for` seconds from a hold's timestamps in Redis."""
    key = f"distlock:lock:{name}"
    for field, value in lock_redis.hgetall(key).items():
        parts = value.split(b" ")
        if parts[0] == b"H" and fence in (None, int(parts[4])):
            parts[2] = b"%d" % (int(parts[2]) - held_for * 10**6)
            parts[3] = b"%d" % (int(parts[3]) - unrenewed_for * 10**6)
            lock_redis.hset(key, field, b" ".join(parts))


def set_holder_identity(lock_redis, name, identity):
    """Overwrite the "pid host label" of each holder of `name` with `identity`."""
    key = f"distlock:lock:{name}"
    for field, value in lock_redis.hgetall(key).items():
        if value.startswith(b"H "):
            lock_redis.hset(key, field, b" ".join([*value.split(b" ")[:9], identity.encode()]))


def test_change_list_filters_sorts_and_searches(admin_client, acquire_lock, spawn, lock_redis):
    acquire_lock("plain")
    acquire_lock("old", "contended", lease=600)
    acquire_lock("late", lease=600, shared=True)
    acquire_lock("api", limit=5)
    Claim.create("job").acquire("id-123", "shop.fulfil", QUEUED, 3600)
    backdate_hold(lock_redis, "old", held_for=3 * 86400)
    backdate_hold(lock_redis, "late", unrenewed_for=400)
    waiter = spawn(hold_lock, "contended")
    wait_until(lambda: get_queue_length("contended"))

    row_texts = {
        next(iter(get_links(row))): get_text(row) for row in get_rows(admin_client.get(LIST))
    }

    assert next(iter(row_texts)) == "old"
    assert f"Exclusive pid {os.getpid()} on " in row_texts["plain"]
    assert "3 d 0 h" in row_texts["old"]
    assert row_texts["contended"].endswith(" 1")
    assert " only " in row_texts["late"]
    assert "Counted 1 of 5" in row_texts["api"]
    assert "Task claim queued shop.fulfil id-123" in row_texts["job"]
    assert get_listed_names(admin_client, state="contended") == ["contended"]
    assert get_listed_names(admin_client, state="long") == ["old"]
    assert get_listed_names(admin_client, state="late", kind="shared") == ["late"]
    assert (
        get_listed_names(admin_client, kind="claim")
        == get_listed_names(admin_client, q="ID-123")
        == ["job"]
    )
    assert get_listed_names(admin_client, q=f" PLAIN  {os.getpid()}") == ["plain"]
    assert get_listed_names(admin_client, o="0") == sorted(row_texts)
    assert get_listed_names(admin_client, o="-5.-0")[:2] == ["contended", "plain"]
    assert get_listed_names(admin_client, o="1")[-1] == "job"
    assert (
        get_listed_names(admin_client, o="2")[0]
        == get_listed_names(admin_client, o="4")[-1]
        == "job"
    )

    detail = open_first_row(admin_client, q="contended")
    assert f"1 pid {waiter.pid} on" in get_text(get_rows(detail, "distlock-queue")[0])


def test_search_matches_displayed_holder_text(admin_client, acquire_lock, lock_redis):
    acquire_lock("a", "b", "c" * 300)
    set_holder_identity(lock_redis, "a", "29967 vm shop.views.buy")
    set_holder_identity(lock_redis, "b", "29967 other ")

    assert get_listed_names(admin_client, q="pid 29967 on vm") == ["a"]
    assert get_listed_names(admin_client, q="shop.views.buy, pid 29967 on vm") == ["a"]
    assert get_listed_names(admin_client, q="c" * 200 + "…") == ["c" * 200 + "…"]


def test_columns_sort_by_displayed_value(admin_client, acquire_lock, lock_redis):
    identities = {"a": "10 vm ", "B": "9 vm ", "c": "1 vm zebra", "\x1b": "2 vm Ant"}
    acquire_lock(*identities, "[")
    for name, identity in (identities | {"[": "11 vm "}).items():
        set_holder_identity(lock_redis, name, identity)

    assert get_listed_names(admin_client, o="0") == ["[", r"\x1b", "a", "B", "c"]
    assert get_listed_names(admin_client, o="2") == [r"\x1b", "c", "B", "a", "["]


def test_shared_lock_displays_and_sorts_by_most_urgent_lease(
    admin_client, acquire_lock, in_thread, lock_redis
):
    acquire_lock("plain", lease=400)
    acquire_lock("shared", shared=True, lease=900)
    short_lease = in_thread(acquire_lock, "shared", shared=True, lease=240).result(30)
    late = in_thread(acquire_lock, "shared", shared=True, lease=800).result(30)
    assert get_listed_names(admin_client, o="4") == ["shared", "plain"]

    backdate_hold(lock_redis, "shared", unrenewed_for=500, fence=late.fence)

    assert re.search(
        r" only [45] min", get_text(get_rows(admin_client.get(LIST, {"q": "shared"}))[0])
    )
    assert not short_lease.lost


def test_pagination_clamps_out_of_range_page(admin_client, acquire_lock, monkeypatch):
    monkeypatch.setattr(LockAdmin, "list_per_page", 2)
    acquire_lock(*"abcde")

    assert get_listed_names(admin_client, o="0", p=2) == ["c", "d"]
    assert get_listed_names(admin_client, o="0", p=9) == ["e"]
    assert get_listed_names(admin_client, o="0", all="") == list("abcde")


@pytest.mark.parametrize(
    "query", ["o=99.x.-", "p=x", "p=-1", "state=no", "other=1", "q=%00", "q=%FF", "_facets=1"]
)
def test_invalid_query_string_returns_200(admin_client, acquire_lock, query):
    acquire_lock("a")
    assert admin_client.get(f"{LIST}?{query}").status_code == 200


def test_invalid_slug_returns_404(admin_client):
    assert admin_client.get(f"{LIST}~FF/change/").status_code == 404


@pytest.mark.parametrize(
    "page", ["%00/change/", "~~%00/change/", "a/clear/%00~FF/", "a/end/x/%00/"]
)
def test_url_with_nul_returns_200(admin_client, page):
    assert admin_client.get(LIST + page, follow=True).status_code == 200


def test_fence_renders_without_thousands_separators(admin_client, acquire_lock, settings):
    settings.USE_THOUSAND_SEPARATOR = True
    fence = acquire_lock("a").fence
    assert f" {fence} " in get_text(open_first_row(admin_client))


def add_tenant_prefix(name):
    return f"acme/{name}"


@pytest.mark.parametrize("key_function", [None, add_tenant_prefix])
def test_detail_links_to_object_on_custom_site(
    admin_client, create_staff_client, acquire_lock, settings, key_function
):
    settings.DISTLOCK = {**settings.DISTLOCK, "KEY_FUNCTION": key_function}
    item = Item.objects.create()
    acquire_lock(item)

    detail = open_first_row(admin_client, "/ops/distlock/lock/")

    assert get_links(detail)[str(item)] == f"/ops/testapp/item/{item.pk}/change/"
    assert not [url for url in get_links(detail).values() if url.startswith("/admin/")]
    assert str(item) not in get_text(
        open_first_row(create_staff_client("view_lock"), "/ops/distlock/lock/")
    )


@pytest.mark.parametrize("name", ["testapp.item:x", "testapp.item:0", f"testapp.item:{10**30}"])
def test_name_without_matching_row_has_no_object_link(admin_client, acquire_lock, name):
    acquire_lock(name)
    detail = open_first_row(admin_client, "/ops/distlock/lock/")
    assert "Release" in get_links(detail)
    assert "<dt>Object" not in detail.text


def test_banners_report_eviction_policy_and_outage(admin_client, settings):
    with RedisServer("--requirepass", "hunter2", "--maxmemory-policy", "volatile-lru") as redis:
        settings.DISTLOCK = {"URL": f"redis://:hunter2@{HOST}:{redis.port}/1"}
        with Lock("a", using=None):
            assert "maxmemory-policy is volatile-lru" in get_text(admin_client.get(LIST))
            detail = open_first_row(admin_client)
        redis.kill()
        release = get_links(detail)["Release"]

        for url in [LIST, detail.request["PATH_INFO"], release]:
            page = admin_client.get(url)
            assert page.status_code == 200
            assert "Redis is unavailable" in get_text(page)
            assert "No lock is held" not in get_text(page) and "Nobody holds" not in get_text(page)
            assert "hunter2" not in page.text
        assert "Nothing was done." in get_text(admin_client.post(release, follow=True))


def test_healthy_redis_shows_no_banner(admin_client):
    page = admin_client.get(LIST)
    assert "No lock is held right now." in get_text(page)
    assert "messagelist" not in page.text


def test_missing_settings_show_banner(admin_client, settings):
    settings.DISTLOCK = {}
    assert "distlock needs a Redis" in get_text(admin_client.get(LIST))


def test_memory_backend_is_supported(admin_client, settings, acquire_lock):
    settings.DISTLOCK = {"URL": "memory://"}
    acquire_lock("a")
    page = admin_client.post(get_links(open_first_row(admin_client))["Release"], follow=True)
    assert "Nobody holds this lock." in get_text(page)


@pytest.mark.django_db(databases="__all__")
def test_unmanaged_model_does_not_break_management_commands(admin_client):
    for options in [{}, {"all": True}]:
        call_command("dumpdata", "distlock", stdout=io.StringIO(), **options)
    call_command("makemigrations", "distlock", check=True, dry_run=True, verbosity=0)
    call_command("check", tags=["admin", "models"], stdout=io.StringIO())

    assert get_links(admin_client.get("/admin/"))["Locks"] == LIST
