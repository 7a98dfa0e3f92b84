"""`find_session()` and `end_session()` affect only the transaction that locks a fence row."""

import pytest
from django.db import OperationalError, connection, transaction

from distlock import Lock, force_release
from distlock._inspection.sessions import end_session, find_session, get_session_databases
from distlock.models import Fence
from scripts.lib.waiting import wait_until
from tests.admin.holders import get_backend_pid, hold_in_transaction
from tests.support.locks import find_lock, is_blocked_in_postgres
from tests.support.processes import parent
from tests.testapp.models import Item

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


def force_release_holder(name):
    assert force_release(name, find_lock(name).holders[0].fence)


def hold_in_released_savepoint(name):
    with transaction.atomic():
        with transaction.atomic(), Lock(name):
            pid = get_backend_pid()
        parent.send(pid)
        parent.receive()


def hold_in_second_transaction(name):
    with Lock(name):
        Item.objects.count()
        hold_in_transaction(name)


@pytest.mark.parametrize("holder", [hold_in_transaction, hold_in_released_savepoint])
@pytest.mark.parametrize("row_exists", [False, True])
def test_find_session_returns_fence_row_owner(spawn, holder, row_exists):
    if row_exists:
        with Lock("a", atomic=True):
            Item.objects.count()
    other_holder, process = spawn(hold_in_transaction, "b"), spawn(holder, "a")
    other_holder.receive()
    pid = process.receive()

    session = find_session("a", "default")

    assert (session.pid, session.state) == (pid, "idle in transaction")
    assert not session.is_stale and not session.is_blocking
    assert find_session("c", "default") is None
    assert Fence.objects.count() == row_exists  # the probe's insert is rolled back


@pytest.mark.parametrize("holder", [hold_in_transaction, hold_in_second_transaction])
def test_end_session_terminates_stale_holder_not_blocked_successor(spawn, holder):
    paused_holder = spawn(holder, "a")
    pid = paused_holder.receive()
    paused_holder.pause()
    force_release_holder("a")
    successor = spawn(hold_in_transaction, "a")
    wait_until(is_blocked_in_postgres)

    # Poll, because a delay between the PostgreSQL and Redis queries makes `is_stale` false.
    session = wait_until(lambda: (result := find_session("a", "default")).is_stale and result)
    assert (session.pid, session.is_blocking) == (pid, True)
    assert end_session("a", "default", session.xid).pid == pid

    successor_pid = successor.receive()
    assert end_session("a", "default", session.xid) is None
    assert find_session("a", "default").pid == successor_pid
    successor.send()
    successor.result()
    assert Item.objects.count() == 1


def test_end_session_skips_current_holder(spawn):
    holder = spawn(hold_in_transaction, "a")
    holder.receive()

    assert end_session("a", "default", find_session("a", "default").xid) is None

    holder.send()
    holder.result()
    assert Item.objects.count() == 1


def run_two_transactions(name):
    hold_in_transaction(name)
    hold_in_transaction(name)


def test_end_session_skips_session_with_different_xid(spawn):
    holder = spawn(run_two_transactions, "a")
    pid = holder.receive()
    first_session = find_session("a", "default")
    holder.send()
    assert holder.receive() == pid
    force_release_holder("a")

    assert end_session("a", "default", first_session.xid) is None
    assert find_session("a", "default").pid == pid


def test_find_session_uses_one_pooled_connection(spawn, in_thread, monkeypatch):
    pid = spawn(hold_in_transaction, "a").receive()
    pool = {"min_size": 1, "max_size": 1, "timeout": 5}
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", {"pool": pool})
    try:
        assert in_thread(find_session, "a", "default").result(30).pid == pid
    finally:
        connection.close_pool()


def lock_fence_table():
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("DELETE FROM distlock_fence")
        cursor.execute("LOCK distlock_fence")
        parent.send()
        parent.receive()


def test_table_lock_raises_timeout_and_returns_no_session(spawn):
    spawn(lock_fence_table).receive()
    with pytest.raises(OperationalError, match="lock timeout"):
        find_session("a", "default")


def test_session_databases_include_only_postgresql():
    assert get_session_databases() == ["default"]
