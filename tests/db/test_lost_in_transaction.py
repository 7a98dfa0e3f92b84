"""Whether a holder receives `LockLost` must be consistent with what the database committed."""

import asyncio
import threading
import time
from concurrent.futures import Future
from contextlib import nullcontext, suppress

import pytest
from asgiref.sync import sync_to_async
from django.db import connections, transaction

from distlock import Lock, LockLost
from distlock._core.renewer import Renewer
from distlock.signals import lock_lost
from scripts.lib.waiting import wait_until
from tests.support.locks import revoke_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.fixture
def items(using):
    return Item.objects.using(using)


def test_next_query_raises_and_rolls_back_transaction(using, items):
    with pytest.raises(LockLost), Lock("stock", using=using, atomic=True):
        items.create()
        revoke_lock("stock")
        items.count()
        pytest.fail("The query ran.")
    assert not items.exists()


def test_autocommit_write_is_rejected(using, items):
    with pytest.raises(LockLost), Lock("stock", using=using):
        revoke_lock("stock")
        items.create()
    assert not items.exists()


def test_expired_max_hold_rejects_next_query(using, items):
    with pytest.raises(LockLost), Lock("stock", using=using, atomic=True, max_hold=0.1) as hold:
        items.create()
        wait_until(lambda: hold.lost)
        items.create()
    assert not items.exists()


def test_expired_lease_rejects_next_query_without_renewer(using, items, monkeypatch):
    with pytest.raises(LockLost), Lock("stock", using=using, atomic=True, lease=1):
        items.create()
        monkeypatch.setattr(Renewer, "_send_renewal", lambda *args: None)
        time.sleep(1.1)
        try:
            items.count()
        finally:
            monkeypatch.undo()
        pytest.fail("The query ran.")


def test_suppressed_lock_lost_still_rolls_back(using, items):
    with pytest.raises(LockLost), Lock("stock", using=using, atomic=True):
        items.create()
        revoke_lock("stock")
        with suppress(LockLost):
            items.count()
    assert not items.exists()


def test_lock_lost_suppressed_outside_savepoint_still_rolls_back(using, items):
    with pytest.raises(LockLost), Lock("stock", using=using, atomic=True):
        items.create()
        with suppress(LockLost), transaction.atomic(using):
            revoke_lock("stock")
            items.count()
    assert not items.exists()


def test_lock_lost_suppressed_outside_block_still_rolls_back(using, items):
    with transaction.atomic(using), suppress(LockLost), Lock("stock", using=using):
        items.create()
        revoke_lock("stock")
        items.count()
    assert not items.exists()


def test_failed_block_rolls_back_to_savepoint_and_preserves_exception(using, items):
    with (
        suppress(LockLost),
        Lock("stock", using=using, atomic=True),
        pytest.raises(ZeroDivisionError),
        transaction.atomic(using),
    ):
        items.create()
        revoke_lock("stock")
        raise ZeroDivisionError
    assert not items.exists()


def test_savepoint_release_does_not_raise_lock_lost(using, items):
    reached = []
    with pytest.raises(ZeroDivisionError), Lock("stock", using=using, atomic=True):
        with transaction.atomic(using):
            items.create()
            revoke_lock("stock")
        reached.append(True)
        raise ZeroDivisionError
    assert reached
    assert not items.exists()


@pytest.mark.parametrize("nesting", ["atomic=True", "transaction inside", "transaction outside"])
def test_loss_before_commit_raises_only_if_rolled_back(using, items, nesting):
    lock, atomic = Lock("stock", using=using), transaction.atomic(using)
    outer, inner = {
        "atomic=True": (Lock("stock", using=using, atomic=True), nullcontext()),
        "transaction inside": (lock, atomic),
        "transaction outside": (atomic, lock),
    }[nesting]
    reported_success = False
    with suppress(LockLost):
        with outer, inner:
            items.create()
            revoke_lock("stock")
        reported_success = True

    assert connections[using].get_autocommit()
    assert items.exists() == reported_success


def test_committed_transaction_is_not_reported_as_failed(using, items, caplog):
    with Lock("stock", using=using) as hold:
        with transaction.atomic(using):
            items.create()
        # revoke_lock() also waits for the lock_lost signal.
        revoke_lock("stock")
        assert hold.lost
    assert items.exists()
    assert any("stock" in message for message in caplog.messages)


def test_loss_detected_at_release_sends_signal(using, items, lock_redis):
    signalled = threading.Event()

    def record_signal(**kwargs):
        signalled.set()

    lock_lost.connect(record_signal)
    with Lock("stock", using=using, atomic=True):
        items.create()
        lock_redis.flushdb()
    assert items.exists()
    assert signalled.wait(30)


@pytest.mark.parametrize("last_operation", ["none", "a read", "rejected", "rolled back"])
def test_exit_raises_unless_last_operation_was_fenced_commit(using, items, last_operation):
    with pytest.raises(LockLost), Lock("stock", using=using):
        if last_operation == "a read":
            items.count()
        elif last_operation != "none":
            with transaction.atomic(using):
                items.create()
        if last_operation == "rolled back":
            with transaction.atomic(using):
                items.update(stock=1)
                transaction.set_rollback(True, using)
        revoke_lock("stock")
        if last_operation == "rejected":
            with suppress(LockLost):
                items.update(stock=1)


def test_fenced_autocommit_write_is_not_reported_as_failed(using, items):
    with Lock("stock", using=using):
        items.create()
        items.count()
        revoke_lock("stock")
    assert items.exists()


def test_unguarded_query_succeeds_after_loss(using, items):
    with pytest.raises(LockLost), Lock("stock", using=using) as hold:
        revoke_lock("stock")
        with hold.unguarded():
            items.create(stock=1)
        items.create(stock=2)
    assert items.get().stock == 1


def test_queries_after_block_are_not_guarded(using, items):
    with pytest.raises(LockLost), Lock("stock", using=using):
        revoke_lock("stock")
    items.create()
    assert items.exists()


def test_queries_in_other_threads_are_not_guarded(using, items, in_thread):
    with pytest.raises(LockLost), Lock("stock", using=using):
        revoke_lock("stock")
        in_thread(items.create).result()
    assert items.exists()


@pytest.mark.parametrize("guarded_alias", [None, "sqlite"])
def test_only_using_database_is_guarded(guarded_alias):
    with pytest.raises(LockLost), Lock("stock", using=guarded_alias):
        revoke_lock("stock")
        Item.objects.create()
    assert Item.objects.exists()


@pytest.mark.parametrize("in_transaction", [False, True])
def test_thread_of_cancelled_task_cannot_write(using, items, in_transaction):
    started, cancelled = threading.Event(), threading.Event()
    write_result = Future()

    def write_after_cancellation():
        try:
            with transaction.atomic(using) if in_transaction else nullcontext():
                items.count()
                started.set()
                cancelled.wait(30)
                write_result.set_result(items.create())
        except LockLost as error:
            write_result.set_exception(error)
        finally:
            connections.close_all()

    async def hold_lock():
        async with Lock("stock", using=using):
            await sync_to_async(write_after_cancellation, thread_sensitive=False)()

    async def cancel_holder():
        task = asyncio.create_task(hold_lock())
        await asyncio.to_thread(started.wait, 30)
        task.cancel()
        await asyncio.wait([task], timeout=2)
        has_exited_block = task.done()
        cancelled.set()
        await asyncio.wait([task])
        return has_exited_block

    assert asyncio.run(cancel_holder())
    assert isinstance(write_result.exception(30), LockLost)
    assert not items.exists()
