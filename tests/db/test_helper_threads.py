"""A thread that inherits the holder's context is fenced, but never waits for that holder."""

from contextlib import closing
from contextvars import copy_context

import pytest
from django.db import connection, transaction

from distlock import Lock, LockError, LockLost
from distlock._db.backends.base import create_second_connection, fetch_rows
from scripts.lib.waiting import wait_until
from tests.support.threads import start_thread
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

_BLOCKED_SESSIONS_SQL = "SELECT 1 FROM pg_locks WHERE pg_backend_pid() = ANY(pg_blocking_pids(pid))"


def call_in_helper(function, *args, **kwargs):
    """Call `function` in a thread with a copy of the context, as `asyncio.to_thread` does.

    With `wait=0`, blocking on the fence row raises `LockBusy`.
    """
    return start_thread(copy_context().run, function, *args, **kwargs).result(30)


@pytest.fixture
def database_server():
    if connection.vendor == "sqlite":
        pytest.skip("SQLite has one writer at a time")


@pytest.mark.parametrize(
    "is_fence_committed", [False, True], ids=["first transaction", "later transaction"]
)
def test_helper_read_does_not_block(items, using, is_fence_committed):
    with Lock("stock", wait=0):
        is_fence_committed and items.count()
        with transaction.atomic(using):
            items.create()
            assert call_in_helper(items.count) == 0


@pytest.mark.parametrize("decorator", [lambda write: write, transaction.atomic], ids=["", "atomic"])
def test_helper_can_write_after_fence_is_committed(database_server, decorator):
    with Lock("stock", wait=0), transaction.atomic():
        Item.objects.count()
        call_in_helper(decorator(lambda: Item.objects.create()))
        assert Item.objects.count() == 1


@pytest.mark.parametrize("atomic", [False, True])
def test_helper_is_read_only_while_fence_is_uncommitted(items, using, atomic):
    """A helper's COMMIT would be unfenced if the holder's session terminated just before it."""

    def run_in_helper(function):
        return call_in_helper(transaction.atomic(using)(function) if atomic else function)

    with Lock("stock", using=using, atomic=True):
        items.count()
        assert run_in_helper(lambda: list(items.iterator())) == []
        with pytest.raises(LockError, match=r"atomic=False.*unguarded"):
            run_in_helper(lambda: items.create())
    assert not items.exists()


def test_holder_does_not_wait_for_helper_transaction(database_server):
    @transaction.atomic
    def write_in_two_threads():
        Item.objects.create()
        call_in_helper(transaction.atomic(lambda: Item.objects.create()))

    with Lock("stock", wait=0):
        call_in_helper(write_in_two_threads)
    assert Item.objects.count() == 2


@pytest.mark.postgres
@pytest.mark.parametrize("decorator", [lambda write: write, transaction.atomic], ids=["", "atomic"])
def test_holder_does_not_wait_for_helper_first_statement(decorator):
    pk = Item.objects.create().pk
    with closing(create_second_connection(connection)) as other_connection, Lock("stock", wait=0):
        other_connection.ensure_connection()
        fetch_rows(other_connection, "BEGIN")
        fetch_rows(other_connection, "SELECT FROM testapp_item FOR UPDATE")
        write = decorator(lambda: Item.objects.filter(pk=pk).update(stock=1))
        helper = start_thread(copy_context().run, write)
        wait_until(lambda: fetch_rows(other_connection, _BLOCKED_SESSIONS_SQL))
        assert Item.objects.count() == 1
        fetch_rows(other_connection, "ROLLBACK")
        assert helper.result(30) == 1


def test_second_alias_of_database_does_not_block(database_server):
    insert = "INSERT INTO testapp_item (stock) VALUES (1)"
    with connection.copy("twin").temporary_connection() as cursor:
        with Lock("stock", wait=0), transaction.atomic():
            Item.objects.count()
            cursor.execute(insert)
        with Lock("stock", wait=0, atomic=True) as hold:
            Item.objects.count()
            with pytest.raises(LockError, match="another connection"):
                cursor.execute(insert)
            with hold.unguarded():
                cursor.execute(insert)
    assert Item.objects.count() == 2


def test_stale_holder_helper_write_is_rejected(items, supersede_holder):
    with pytest.raises(LockLost), Lock("stock"):
        items.count()
        supersede_holder()
        call_in_helper(items.create)
    assert not items.exists()
