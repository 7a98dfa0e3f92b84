"""A release requires permission and confirmation, and affects only the displayed hold."""

import pytest
from django.contrib.admin.models import LogEntry
from django.db import OperationalError

from distlock import list_locks
from distlock._tasks.claims import QUEUED, Claim, list_claims
from scripts.lib.waiting import wait_until
from tests.admin.holders import hold_in_transaction
from tests.admin.pages import (
    HISTORY,
    LIST,
    get_links,
    get_listed_names,
    get_messages,
    get_rows,
    get_text,
    open_first_row,
)
from tests.support.locks import find_lock, is_blocked_in_postgres, is_held
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db

SPECIAL_NAMES = {
    "<script>alert('&')</script>": None,
    "a/../b//c?d=%2F#e": None,
    "..": None,
    "*[a-z]?\\": None,
    "a_3Ab~41": None,
    "{tag}日本語🔒": None,
    "\x1b[31mred\x1b[0m": r"\x1b[31mred\x1b[0m",
    "nul\0\r\n\u202e": r"nul\x00\r\n\u202e",
    "lone\ud800": r"lone\ud800",
    "語" * 4096: "語" * 200 + "…",
}


@pytest.mark.parametrize(
    ("name", "display_name"), SPECIAL_NAMES.items(), ids=range(len(SPECIAL_NAMES))
)
def test_special_names_are_displayed_searchable_and_releasable(
    admin_client, acquire_lock, lock_redis, name, display_name
):
    display_name = display_name or name
    acquire_lock("bystander")
    acquire_lock(name)

    assert get_listed_names(admin_client, q=display_name.rstrip("…")) == [display_name]
    detail = open_first_row(admin_client, q=display_name.rstrip("…"))
    confirmation = admin_client.get(get_links(detail)["Release"])
    assert find_lock(name)
    response = admin_client.post(get_links(detail)["Release"], follow=True)

    assert [lock.name for lock in list_locks()] == ["bystander"]
    index = admin_client.get("/admin/")
    for page in (detail, confirmation, index):
        assert display_name[:100] in get_text(page)
    for page in (detail, confirmation, response, index):
        assert "<script>alert" not in page.text and "\x1b" not in page.text
    assert len(get_links(detail)["Release"]) < 1100
    lock_redis.flushall()
    log_page = admin_client.get(LogEntry.objects.get().get_admin_url())
    assert "Released the hold" in get_text(get_rows(log_page, "distlock-history")[0])
    assert display_name[:100] in get_text(log_page)
    [row] = get_rows(admin_client.get(HISTORY, {"q": display_name}), "distlock-history")
    assert list(get_links(row)) == [display_name]


def test_pages_and_actions_enforce_permissions(
    admin_client, client, create_staff_client, acquire_lock
):
    acquire_lock("a")
    Claim.create("job").acquire("id", "task", QUEUED, 60)
    detail = open_first_row(admin_client, kind="exclusive")
    release, end = get_links(detail)["Release"], f"{LIST}a/end/default/1/"
    clear = open_first_row(admin_client, kind="claim").request["PATH_INFO"]
    unprivileged, viewer = create_staff_client(), create_staff_client("view_lock")

    for url in [LIST, HISTORY, detail.request["PATH_INFO"], release, end, clear]:
        assert client.get(url).url.startswith("/admin/login/")
        assert unprivileged.get(url).status_code == 403
    for url in [release, end, clear]:
        assert unprivileged.post(url).status_code == viewer.post(url).status_code == 403
    assert viewer.get(release).status_code == 403
    assert "Release" not in get_links(open_first_row(viewer, kind="exclusive"))
    assert "Yes, clear it" not in viewer.get(clear).text
    assert (
        create_staff_client("release_lock", "view_lock", enforce_csrf_checks=True)
        .post(release)
        .status_code
        == 403
    )
    assert is_held("a") and list_claims()

    create_staff_client("release_lock").post(release)
    assert not is_held("a")


def test_release_is_logged_and_notifies_holder(admin_client, admin_user, acquire_lock, caplog):
    held = acquire_lock("a", lease=600)

    admin_client.post(get_links(open_first_row(admin_client))["Release"])

    wait_until(lambda: held.lost)
    entry = LogEntry.objects.get()
    assert (entry.user, entry.object_repr) == (admin_user, "a")
    assert f"fence {held.fence}" in entry.change_message
    assert entry.change_message in caplog.text


def test_release_succeeds_when_log_write_fails(admin_client, acquire_lock, monkeypatch):
    def raise_database_error(*args, **kwargs):
        raise OperationalError("database is locked")

    acquire_lock("a")
    monkeypatch.setattr(LogEntry, "save", raise_database_error)

    page = admin_client.post(get_links(open_first_row(admin_client))["Release"], follow=True)

    assert "could not be recorded in the admin log" in get_text(page)
    assert not is_held("a")


def test_stale_fence_releases_nothing(admin_client, acquire_lock):
    first = acquire_lock("a")
    release = get_links(open_first_row(admin_client))["Release"]
    first.release()
    second = acquire_lock("a")

    assert "Nothing was released" in get_text(admin_client.post(release, follow=True))
    assert find_lock("a").holders[0].fence == second.fence
    assert not LogEntry.objects.exists()


def test_release_ends_only_selected_shared_hold(admin_client, acquire_lock, in_thread):
    first = acquire_lock("a", shared=True)
    second = in_thread(acquire_lock, "a", shared=True).result(30)

    admin_client.post(
        get_links(get_rows(open_first_row(admin_client), "distlock-holders")[1])["Release"]
    )

    assert [holder.fence for holder in find_lock("a").holders] == [first.fence]
    wait_until(lambda: second.lost)


def test_clear_affects_only_displayed_claim(admin_client):
    claim = Claim.create("a/<b>")
    claim.acquire("first/1", "task", QUEUED, 60)
    stale = open_first_row(admin_client).request["PATH_INFO"]
    claim.clear()
    Claim.create("a/<b>").acquire("second/2", "task", QUEUED, 60)

    assert "Nothing was cleared" in get_text(admin_client.post(stale, follow=True))
    assert [claim.task_id for claim in list_claims()] == ["second/2"]

    admin_client.post(open_first_row(admin_client).request["PATH_INFO"])
    assert list_claims() == []
    assert "task[second/2]" in LogEntry.objects.get().change_message


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_admin_terminates_stale_holder_session(admin_client, spawn, atomic_requests):
    paused_holder = spawn(hold_in_transaction, "a")
    pid = paused_holder.receive()
    paused_holder.pause()
    detail = open_first_row(admin_client)
    assert "Belongs to the holder" in get_text(detail)
    assert "End session" not in get_links(detail)

    assert "Outlived its hold" in get_text(
        admin_client.post(get_links(detail)["Release"], follow=True)
    )
    search = get_links(admin_client.get(LIST, {"q": "a"}))
    detail_url = search["Look for an open transaction under exactly this name"]
    successor = spawn(hold_in_transaction, "a")
    wait_until(is_blocked_in_postgres)
    detail = admin_client.get(detail_url)
    assert "Blocking a later holder" in get_text(detail)
    end = get_links(detail)["End session"]
    assert str(pid) in get_text(admin_client.get(end))

    assert f"Ended session {pid}" in get_text(admin_client.post(end, follow=True))
    successor.receive()
    assert f"By admin: Ended session {pid}" in get_messages(admin_client.post(end, follow=True))
    assert "Nothing was ended" in get_messages(admin_client.post(f"{end[:-1]}0/", follow=True))
    successor.send()
    successor.result()
    assert Item.objects.count() == 1
    assert LogEntry.objects.count() == 2
