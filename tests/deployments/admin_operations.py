"""Admin operations that each Redis topology and database vendor must support."""

from contextlib import suppress

from distlock import Lock, LockLost
from distlock._tasks.claims import QUEUED, Claim, list_claims
from scripts.lib.waiting import wait_until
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
from tests.support.locks import acquire_once, get_queue_length, hold_in_thread
from tests.support.threads import start_thread
from tests.testapp.models import Item

URLS = "tests.admin.urls"
ITEMS = "/ops/testapp/item/"


def release_contended_lock(client, name):
    hold = Lock(name, using=None).acquire()
    try:
        waiter = start_thread(acquire_once, name, wait=60)
        wait_until(lambda: get_queue_length(name))
        assert get_listed_names(client, state="contended") == [name]
        page = open_first_row(client, state="contended")
        assert len(get_rows(page, "distlock-queue")) == 1

        for _ in range(2):
            response = client.post(get_links(page)["Release"], follow=True)
            assert f"Released the hold with fence {hold.fence}" in get_messages(response)
            assert len(get_rows(response, "distlock-history")) == 1

        assert waiter.result(30) > hold.fence
        wait_until(lambda: hold.lost)
        [entry] = get_rows(client.get(HISTORY, {"q": hold.fence}), "distlock-history")
        assert list(get_links(entry)) == [name]
    finally:
        with suppress(LockLost):
            hold.release()


def clear_claim(client):
    Claim.create("job").acquire("id", "task", QUEUED, 60)
    page = client.post(open_first_row(client, kind="claim").request["PATH_INFO"], follow=True)
    assert "Cleared the claim" in get_messages(page)
    assert list_claims() == []


def list_and_edit_items(client):
    """List and edit items. 19 locks are enough to cover every node of a cluster."""
    unlocked_item, *locked_items = [Item.objects.create() for _ in range(20)]
    with hold_in_thread(*locked_items):
        assert get_listed_names(client, o="0") == sorted(item.lock_name for item in locked_items)
        assert "messagelist" not in client.get(LIST).text
        assert sum("pid " in get_text(row) for row in get_rows(client.get(ITEMS))) == len(
            locked_items
        )
        assert "Object item " in get_text(
            open_first_row(client, "/ops/distlock/lock/").text.replace("<dd>", " ")
        )
        assert "successfully" in get_messages(
            client.post(f"{ITEMS}{unlocked_item.pk}/change/", {"stock": 7}, follow=True)
        )
    assert Item.objects.get(stock=7) == unlocked_item


def run_admin_operations(client):
    list_and_edit_items(client)
    release_contended_lock(client, "report {a}/日本語🔒")
    clear_claim(client)
