"""Values read in a rolled-back transaction may still be used, so the fence must persist."""

from contextlib import contextmanager, nullcontext, suppress

import pytest
from django.db import DataError, connection, transaction

from distlock import Lock, LockError, LockLost
from distlock._db.transaction import Transaction
from tests.support.databases import run_query
from tests.support.processes import parent
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)


def increment_on_message():
    with Lock("stock", lease=600):
        stock = Item.objects.get().stock
        parent.send()
        parent.receive()
        Item.objects.update(stock=stock + 1)


@contextmanager
def roll_back_atomic():
    with suppress(ZeroDivisionError), transaction.atomic():
        yield
        raise ZeroDivisionError


@contextmanager
def roll_back_with_sql():
    with connection.cursor() as cursor:
        cursor.execute("BEGIN")
        yield
        cursor.execute("ROLLBACK")


@contextmanager
def roll_back_other_lock():
    with suppress(ZeroDivisionError), Lock("other", atomic=True):
        yield
        raise ZeroDivisionError


@pytest.mark.parametrize(
    "rollback_block", [roll_back_atomic, roll_back_with_sql, roll_back_other_lock]
)
def test_stale_holder_cannot_write_immediately_after_rollback(
    spawn, lock_redis, monkeypatch, rollback_block
):
    Item.objects.create(stock=0)
    stale_holder = spawn(increment_on_message)
    stale_holder.receive()
    lock_redis.flushall()
    end = Transaction.end

    def end_and_resume_stale_holder(self, committed):
        monkeypatch.undo()
        end(self, committed)
        stale_holder.send()
        with pytest.raises(LockLost):
            stale_holder.result()

    with Lock("stock"):
        with rollback_block():
            stock = Item.objects.get().stock
            monkeypatch.setattr(Transaction, "end", end_and_resume_stale_holder)
        Item.objects.update(stock=stock + 1)
    assert stale_holder.finished and Item.objects.get().stock == 1


@contextmanager
def disable_autocommit():
    transaction.set_autocommit(False)
    try:
        yield
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)


@pytest.mark.postgres
@pytest.mark.parametrize("rollback_block", [roll_back_atomic, disable_autocommit])
def test_lock_acquired_before_first_query_fences_stale_holder_after_error(
    spawn, lock_redis, rollback_block
):
    Item.objects.create(stock=0)
    stale_holder = spawn(increment_on_message)
    stale_holder.receive()
    lock_redis.flushall()

    with rollback_block():
        hold = Lock("stock").acquire()
        stock = Item.objects.get().stock
        with pytest.raises(DataError):
            run_query("SELECT 1 / 0")  # PostgreSQL releases row locks here, before ROLLBACK
        stale_holder.send()
        with pytest.raises(LockLost):
            stale_holder.result()
    Item.objects.update(stock=stock + 1)
    hold.release()
    assert Item.objects.get().stock == 1


@pytest.mark.postgres
def test_block_spans_multiple_manual_transactions(monkeypatch):
    monkeypatch.setattr("distlock._db.tables._tables", {})  # simulates a new process
    with disable_autocommit(), Lock("stock"):
        Item.objects.create(stock=Item.objects.count())
        transaction.rollback()
        Item.objects.create(stock=5)
        transaction.commit()
    assert Item.objects.get().stock == 5


@pytest.mark.parametrize(
    ("outer", "rollback_block"),
    [
        (nullcontext, roll_back_atomic),
        (nullcontext, roll_back_with_sql),
        (nullcontext, disable_autocommit),
        (transaction.atomic, roll_back_atomic),
    ],
    ids=["atomic", "sql", "autocommit off", "savepoint"],
)
def test_lock_acquired_mid_transaction_rejects_queries_after_rollback(outer, rollback_block):
    Item.objects.create(stock=0)
    with outer():
        with rollback_block():
            Item.objects.count()
            hold = Lock("stock").acquire()
            stock = Item.objects.get().stock
        with pytest.raises(LockError, match="before the transaction"):
            Item.objects.get()  # a new read would not refresh `stock`
        with pytest.raises(LockError, match="before the transaction"), transaction.atomic():
            Item.objects.update(stock=stock + 100)
        with hold.unguarded():
            Item.objects.update(stock=1)
        hold.release()
        with Lock("stock"):
            Item.objects.update(stock=Item.objects.get().stock + 1)
    assert Item.objects.get().stock == 2


def test_rollback_without_stale_reads_rejects_no_query():
    with roll_back_atomic():
        Item.objects.create()
        unused = Lock("a").acquire()
    Item.objects.create()
    with roll_back_atomic():
        Item.objects.count()  # the fence of "a" has been committed by now
        released = Lock("b").acquire()
        Item.objects.count()
    released.release()
    Item.objects.create()
    unused.release()
    assert Item.objects.count() == 2
