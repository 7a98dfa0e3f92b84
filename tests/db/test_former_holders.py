"""The current holder terminates a stale holder's open transaction, and no other session."""

from contextlib import closing, contextmanager
from contextvars import copy_context

import pytest
from django.db import connection, transaction
from django.db.models import F

from distlock import Lock, LockBusy, LockLost
from distlock._db.backends import BACKENDS
from distlock._db.backends.base import create_second_connection
from distlock.signals import session_ended
from scripts.lib.waiting import wait_until
from tests.support.databases import is_behind_pooler, run_query
from tests.support.processes import parent
from tests.support.threads import start_thread
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def terminated_sessions():
    """Collect the keyword arguments of each `session_ended` signal."""
    if connection.vendor == "sqlite":
        pytest.skip("SQLite has no sessions")
    events = []

    def record_event(**details):
        events.append(details)

    session_ended.connect(record_event)
    yield events
    session_ended.disconnect(record_event)


@pytest.fixture
def pk():
    return Item.objects.create(stock=0).pk


def add_stock(pk, amount):
    Item.objects.filter(pk=pk).update(stock=F("stock") + amount)


def increment_as_successor(pk, **options):
    with Lock("job", **{"atomic": True, **options}):
        add_stock(pk, 1)
    return Item.objects.get(pk=pk).stock


def wait_for_parent():
    parent.send()
    parent.receive(60)


def pause_in_first_transaction(pk, **options):
    with Lock("job", atomic=True, **options):
        add_stock(pk, 100)
        wait_for_parent()


def pause_in_later_transaction(pk, **options):
    with Lock("job", **options):
        Item.objects.count()
        with transaction.atomic():
            add_stock(pk, 100)
            wait_for_parent()
            add_stock(pk, 100)


def pause_after_block(pk, **options):
    with transaction.atomic():
        with Lock("job", **options):
            add_stock(pk, 100)
        wait_for_parent()


@pytest.mark.parametrize("cause", ["freeze", "flush"])
@pytest.mark.parametrize(
    "run_holder", [pause_in_first_transaction, pause_in_later_transaction, pause_after_block]
)
def test_stale_holder_session_is_terminated_and_raises_lock_lost(
    spawn, pk, lock_redis, terminated_sessions, caplog, run_holder, cause
):
    stale_holder = spawn(run_holder, pk, lease=1 if cause == "freeze" else 600)
    stale_holder.receive()
    stale_holder.pause() if cause == "freeze" else lock_redis.flushall()

    assert increment_as_successor(pk, wait=20) == 1
    [details] = wait_until(lambda: terminated_sessions)
    assert (details["name"], details["using"]) == ("job", "default")
    assert f"session ({details['session']}) has been ended" in caplog.text

    stale_holder.send()
    stale_holder.resume()
    with pytest.raises(LockLost) as raised:
        stale_holder.result()
    assert not raised.value.after_commit
    assert Item.objects.get(pk=pk).stock == 1


@pytest.mark.parametrize("atomic", [True, False])
def test_successor_with_zero_wait_terminates_stale_session(spawn, pk, lock_redis, atomic):
    spawn(pause_in_first_transaction, pk).receive()
    lock_redis.flushall()

    def try_increment():  # simulates the retry of a deferred task
        try:
            return increment_as_successor(pk, wait=0, atomic=atomic)
        except LockBusy:
            return None

    assert wait_until(try_increment) == 1


def test_stale_holder_never_terminates_current_holder(spawn, pk, lock_redis, terminated_sessions):
    with pytest.raises((LockBusy, LockLost)), Lock("job", atomic=True, wait=1.5):
        lock_redis.flushall()
        current_holder = spawn(pause_in_first_transaction, pk)
        current_holder.receive()
        add_stock(pk, 1)
    current_holder.send()
    current_holder.result()
    assert (Item.objects.get(pk=pk).stock, terminated_sessions) == (100, [])


@contextmanager
def run_in_second_session(sql):
    with (
        closing(create_second_connection(connection)) as other_connection,
        other_connection.cursor() as cursor,
    ):
        cursor.execute("BEGIN")
        cursor.execute(sql)
        yield
        cursor.execute("COMMIT")  # raises if the session was terminated


@pytest.mark.parametrize(
    "lock", ["FOR UPDATE", pytest.param("FOR SHARE", marks=pytest.mark.postgres)]
)
def test_unrelated_session_is_not_terminated(pk, terminated_sessions, lock):
    increment_as_successor(pk)
    with run_in_second_session(f"SELECT * FROM distlock_fence {lock}"), pytest.raises(LockBusy):
        increment_as_successor(pk, wait=1.5)
    assert terminated_sessions == []


def test_current_holder_transaction_is_not_terminated(pk, terminated_sessions, monkeypatch):
    """Simulate a slow COMMIT: the fence row is still locked, but can no longer be borrowed."""
    with Lock("job", atomic=True, wait=1.5) as hold:
        add_stock(pk, 1)
        [grant] = hold._state.grants
        connection._distlock.current.fences.withdraw()
        monkeypatch.setattr(
            grant, "accepted_fences", {}
        )  # simulates a second alias of this database
        helper = start_thread(copy_context().run, Item.objects.count)
        assert isinstance(helper.exception(30), LockBusy)
    assert (Item.objects.get(pk=pk).stock, terminated_sessions) == (1, [])


def run_with_assumed_role(function, *args, **kwargs):
    connection.settings_dict.update(
        USER="web", PASSWORD="web", OPTIONS={"assume_role": "table_owner"}
    )
    return function(*args, **kwargs)


@pytest.mark.postgres
def test_session_is_terminated_with_assume_role(spawn, pk, lock_redis):
    if is_behind_pooler():
        pytest.skip("the pooler has its own list of users")
    run_query("CREATE ROLE table_owner")
    run_query("CREATE ROLE web LOGIN PASSWORD 'web' IN ROLE table_owner")
    run_query("GRANT ALL ON ALL TABLES IN SCHEMA public TO table_owner")
    try:
        stale_holder = spawn(run_with_assumed_role, pause_in_first_transaction, pk)
        stale_holder.receive()
        lock_redis.flushall()
        assert spawn(run_with_assumed_role, increment_as_successor, pk, wait=1.5).result() == 1
    finally:
        run_query("DROP OWNED BY table_owner")
        run_query("DROP ROLE web, table_owner")


def test_failed_termination_logs_warning(spawn, pk, lock_redis, caplog, monkeypatch):
    def raise_database_error(other_connection, blocker):
        with other_connection.cursor() as cursor:
            cursor.execute("SELECT no_such_privilege()")

    monkeypatch.setattr(BACKENDS[connection.vendor], "terminate_session", raise_database_error)
    spawn(pause_in_first_transaction, pk).receive()
    lock_redis.flushall()
    with pytest.raises(LockBusy):
        increment_as_successor(pk, wait=1.5)
    wait_until(lambda: "could not be ended" in caplog.text)
