"""Messages and log entries for a resubmitted request, or one whose Redis reply is lost."""

import pytest
from django.contrib.admin.models import LogEntry

from distlock import force_release
from distlock._core.scripts import FORCE_RELEASE
from distlock._tasks import claims
from distlock._tasks.claims import QUEUED, Claim, list_claims
from distlock.admin import _actions, _log
from scripts.lib.waiting import wait_until
from tests.admin.pages import LIST, get_links, get_messages, open_first_row
from tests.support.locks import find_lock

pytestmark = pytest.mark.django_db


def get_log_messages():
    return [entry.change_message for entry in LogEntry.objects.order_by("pk")]


def drop_all_replies(proxy, monkeypatch, function):
    """Patch `function` so that Redis executes its commands, but every reply is dropped."""
    original = getattr(_actions, function)

    def call_without_reply(*args, **kwargs):
        proxy.delay = 30
        try:
            return original(*args, **kwargs)
        finally:
            proxy.delay = 0
            proxy.close_connections()
            monkeypatch.setattr(_actions, function, original)

    monkeypatch.setattr(_actions, function, call_without_reply)


@pytest.fixture
def claim_page(admin_client):
    Claim.create("warm").clear()  # loads the script
    Claim.create("job").acquire("id/1", "task", QUEUED, 60)
    return open_first_row(admin_client).request["PATH_INFO"]


def test_resubmission_before_log_write_reports_success(admin_client, acquire_lock, monkeypatch):
    acquire_lock("a")
    release, record_action, responses = (
        get_links(open_first_row(admin_client))["Release"],
        _log.record_action,
        [],
    )

    def resubmit_then_record(*args):
        responses.append(admin_client.post(release, follow=True))
        record_action(*args)

    monkeypatch.setattr(_log, "record_action", resubmit_then_record)
    admin_client.post(release)

    assert get_messages(responses[0]).startswith("Released the hold")
    assert len(get_log_messages()) == 1


def test_concurrent_resubmission_is_logged_once(admin_client, acquire_lock, monkeypatch):
    acquire_lock("a")
    release, end_hold = get_links(open_first_row(admin_client))["Release"], _actions.end_hold

    def resubmit_then_end_hold(*args, **kwargs):
        monkeypatch.setattr(_actions, "end_hold", end_hold)
        admin_client.post(release, follow=True)
        return end_hold(*args, **kwargs)

    monkeypatch.setattr(_actions, "end_hold", resubmit_then_end_hold)

    assert get_messages(admin_client.post(release, follow=True)).startswith("Released the hold")
    assert len(get_log_messages()) == 1


def test_later_resubmission_reports_releasing_user(
    admin_client, create_staff_client, acquire_lock, lock_redis
):
    acquire_lock("a")
    release = get_links(open_first_row(admin_client))["Release"]
    admin_client.post(release, follow=True)

    other_response = create_staff_client("release_lock").post(release, follow=True)
    lock_redis.flushall()

    for page in (other_response, admin_client.post(release, follow=True)):
        assert "already ended. By admin: Released the hold" in get_messages(page)
    assert len(get_log_messages()) == 1


def test_refresh_queues_no_message(admin_client):
    for page in ["release/1/", "end/default/1/", "clear/id/"]:
        admin_client.get(f"{LIST}a/{page}", headers={"Distlock-Refresh": "1"})
    assert get_messages(admin_client.get(LIST)) == ""


def test_release_succeeds_after_one_dropped_reply(admin_client, proxy, acquire_lock, in_thread):
    held = acquire_lock("a")
    successor = in_thread(acquire_lock, "a", wait=30)
    wait_until(lambda: find_lock("a").waiters)
    release = get_links(open_first_row(admin_client))["Release"]
    proxy.drop_next_reply(lambda command: command[1:2] == [FORCE_RELEASE.sha])

    page = admin_client.post(release, follow=True)

    assert proxy.dropped == 1
    assert [get_messages(page)] == get_log_messages()
    assert get_messages(page).startswith(f"Released the hold with fence {held.fence}")
    assert find_lock("a").holders[0].fence == successor.result(30).fence


def test_release_without_reply_logs_unknown_outcome(admin_client, proxy, acquire_lock, monkeypatch):
    force_release("warm", 1)  # loads the script
    acquire_lock("a", lease=600)
    release = get_links(open_first_row(admin_client))["Release"]
    drop_all_replies(proxy, monkeypatch, "end_hold")

    page = admin_client.post(release, follow=True)

    assert find_lock("a") is None
    assert "may or may not have been done" in get_messages(page)
    assert [get_messages(page)] == get_log_messages()
    assert "Nothing was released" not in get_messages(admin_client.post(release, follow=True))


def test_second_clear_reports_first_clear(admin_client, claim_page):
    admin_client.post(claim_page, follow=True)

    assert "By admin: Cleared the claim" in get_messages(admin_client.post(claim_page, follow=True))
    assert len(get_log_messages()) == 1


def test_clear_succeeds_after_one_dropped_reply(admin_client, proxy, claim_page):
    proxy.drop_next_reply(lambda command: command[1:2] == [claims._CLEAR.sha])

    page = admin_client.post(claim_page, follow=True)

    assert (proxy.dropped, list_claims()) == (1, [])
    assert (
        [get_messages(page)]
        == get_log_messages()
        == ["Asked to clear the claim of task task[id/1], and it is gone."]
    )


def test_clear_without_reply_logs_unknown_outcome(admin_client, proxy, claim_page, monkeypatch):
    drop_all_replies(proxy, monkeypatch, "clear_claim")

    page = admin_client.post(claim_page, follow=True)

    assert list_claims() == []
    assert "may or may not have been done" in get_messages(page)
    assert [get_messages(page)] == get_log_messages()
