"""After Redis grants a lock to a successor, the database fence rejects the stale holder.

`flushdb()` simulates any lock loss that the holder has not yet detected.
"""

import time
from contextlib import nullcontext, suppress

import pytest
from django.conf import settings
from django.db import connections, transaction
from django.test import override_settings

from distlock import Lock, LockBusy, LockLost, force_release
from scripts.lib.waiting import wait_until
from tests.support.locks import find_lock, is_held, wait_until_blocked
from tests.support.processes import parent
from tests.support.threads import start_thread
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.fixture(autouse=True)
def _create_item(using):
    Item.objects.using(using).create(stock=0)


def read_stock(using):
    return Item.objects.using(using).get().stock


def write_stock(using, stock):
    Item.objects.using(using).update(stock=stock)


def increment_stock(using, name="stock", **options):
    if connections[using].vendor == "sqlite" and "wait" in options:
        connections[using].settings_dict["OPTIONS"] = {"timeout": options["wait"]}
    with Lock(name, using=using, atomic=True, **options):
        write_stock(using, read_stock(using) + 1)


def read_in_autocommit_then_increment(using):
    with Lock("stock", using=using):
        stock = read_stock(using)
        parent.send()
        parent.receive()
        with transaction.atomic(using):
            write_stock(using, stock + 1)


@pytest.fixture
def start_successor(spawn, lock_redis, using):
    """Return a function that flushes Redis and spawns a process to acquire the test's lock."""

    def start_successor(function=increment_stock, **options):
        lock_redis.flushdb()
        return spawn(function, using, **options)

    return start_successor


@pytest.mark.usefixtures("unterminable_sessions")
def test_successor_waits_for_open_transaction(using, start_successor):
    with Lock("stock", using=using, atomic=True):
        stock = read_stock(using)
        successor = start_successor()
        wait_until_blocked(successor, "stock", using)
        write_stock(using, stock + 1)
    successor.result()
    assert read_stock(using) == 2


@pytest.mark.usefixtures("unterminable_sessions")
def test_successor_autocommit_read_waits_for_open_transaction(using, start_successor):
    with Lock("stock", using=using, atomic=True):
        write_stock(using, read_stock(using) + 1)
        successor = start_successor(read_in_autocommit_then_increment)
        wait_until_blocked(successor, "stock", using)
    successor.send()
    successor.result()
    assert read_stock(using) == 2


def test_successor_autocommit_read_fences_stale_holder(using, start_successor):
    with pytest.raises(LockLost), Lock("stock", using=using):
        read_stock(using)
        successor = start_successor(read_in_autocommit_then_increment)
        successor.receive()
        with transaction.atomic(using):
            write_stock(using, 100)
    assert read_stock(using) == 0
    successor.send()
    successor.result()
    assert read_stock(using) == 1


def test_first_query_after_successor_is_rejected(using, start_successor):
    with pytest.raises(LockLost), Lock("stock", using=using, atomic=True):
        start_successor().result()
        write_stock(using, 100)
    assert read_stock(using) == 1


@pytest.mark.parametrize("first_is_rolled_back", [False, True])
def test_every_transaction_of_hold_is_fenced(using, start_successor, first_is_rolled_back):
    with pytest.raises(LockLost), Lock("stock", using=using):
        with transaction.atomic(using):
            read_stock(using)
            transaction.set_rollback(first_is_rolled_back, using)
        start_successor().result()
        with transaction.atomic(using):
            write_stock(using, 100)
    assert read_stock(using) == 1


def test_transaction_on_new_connection_is_fenced(using, start_successor):
    with pytest.raises(LockLost), Lock("stock", using=using):
        read_stock(using)
        connections[using].close()
        start_successor().result()
        with transaction.atomic(using):
            write_stock(using, 100)
    assert read_stock(using) == 1


def test_executemany_is_fenced(using, start_successor):
    with pytest.raises(LockLost), Lock("stock", using=using, atomic=True):
        start_successor().result()
        with connections[using].cursor() as cursor:
            cursor.executemany("UPDATE testapp_item SET stock = %s", [(100,)])
    assert read_stock(using) == 1


@pytest.mark.usefixtures("unterminable_sessions")
def test_transaction_stays_fenced_after_block_exits(using, start_successor):
    with transaction.atomic(using):
        with Lock("stock", using=using):
            write_stock(using, read_stock(using) + 1)
        with pytest.raises(LockBusy):
            start_successor(wait=0.1).result()
    assert read_stock(using) == 1


@pytest.mark.parametrize("contended_name", ["a", "b"])
@pytest.mark.parametrize("nested", [False, True])
def test_every_lock_name_is_fenced(using, start_successor, contended_name, nested):
    outer = Lock("a", using=using) if nested else nullcontext()
    inner = Lock(*["b"] if nested else ["a", "b"], using=using, atomic=True)
    with pytest.raises(LockLost), outer, inner:
        start_successor(name=contended_name).result()
        write_stock(using, 100)
    assert read_stock(using) == 1


@pytest.mark.usefixtures("unterminable_sessions")
def test_fence_row_is_relocked_after_savepoint_rollback(using, start_successor):
    with Lock("stock", using=using) as hold, transaction.atomic(using):
        with hold.unguarded():
            savepoint = connections[using].savepoint()
        read_stock(using)
        transaction.savepoint_rollback(savepoint, using)
        stock = read_stock(using)
        with pytest.raises(LockBusy):
            start_successor(wait=0.1).result()
        write_stock(using, stock + 1)
    assert read_stock(using) == 1


@pytest.mark.usefixtures("unterminable_sessions")
def test_wait_for_predecessor_transaction_times_out(using, start_successor):
    with Lock("stock", using=using, atomic=True):
        read_stock(using)
        with pytest.raises(LockBusy):
            start_successor(wait=0.1).result()
        assert not is_held("stock")
    assert read_stock(using) == 0


@pytest.mark.usefixtures("unterminable_sessions")
def test_lock_lost_during_fence_wait_executes_no_query(using, start_successor):
    with Lock("stock", using=using, atomic=True):
        read_stock(using)
        successor = start_successor(write_and_report_loss)
        wait_until_blocked(successor, "stock", using)
        assert force_release("stock", find_lock("stock").holders[0].fence)
        successor.receive()
    with pytest.raises(LockLost):
        successor.result()
    assert read_stock(using) == 0


def write_and_report_loss(using):
    with Lock("stock", using=using, wait=30) as hold:
        reporter = start_thread(lambda: parent.send(wait_until(lambda: hold.lost)))
        try:
            write_stock(using, 1)
        finally:
            reporter.result(30)  # write_stock() raises immediately if the lock is already lost


@pytest.mark.parametrize(
    "name", ["nul\0byte", pytest.param("x" * 4096, id="long"), "ключ 🔑", "%s ' --"]
)
def test_any_name_is_fenced(using, start_successor, name):
    with pytest.raises(LockLost), Lock(name, using=using, atomic=True):
        start_successor(name=name).result()
        write_stock(using, 100)
    assert read_stock(using) == 1


@pytest.mark.parametrize("other_name", ["STOCK", "stock ", "stock\0"])
def test_similar_names_have_separate_fences(using, spawn, other_name):
    with Lock("stock", using=using):
        read_stock(using)
        spawn(increment_stock, using, other_name).result()
        with transaction.atomic(using):
            write_stock(using, read_stock(using) + 1)
    assert read_stock(using) == 2


def increment_with_other_prefix(using):
    with override_settings(DISTLOCK={**settings.DISTLOCK, "PREFIX": "other"}):
        increment_stock(using)


def test_prefixes_have_separate_fences(using, spawn):
    with Lock("stock", using=using):
        read_stock(using)
        spawn(increment_with_other_prefix, using).result()
        with transaction.atomic(using):
            write_stock(using, read_stock(using) + 1)
    assert read_stock(using) == 2


def increment_ignoring_lock_lost(using, attempt_count):
    """Return the number of increments that did not raise `LockLost`."""
    success_count = 0
    for _ in range(attempt_count):
        with suppress(LockLost):
            increment_stock(using, wait=30)
            success_count += 1
    return success_count


def test_repeated_redis_flushes_lose_no_reported_update(using, spawn, lock_redis):
    workers = [spawn(increment_ignoring_lock_lost, using, 25) for _ in range(3)]
    while not all(worker.finished for worker in workers):
        lock_redis.flushdb()
        time.sleep(0.005)
    assert read_stock(using) == sum(worker.result() for worker in workers) > 0


@pytest.mark.postgres
@pytest.mark.parametrize("using", ["default"])
def test_copy_is_fenced_despite_bypassing_execute_wrappers(using, start_successor):
    with pytest.raises(LockLost), Lock("stock", atomic=True):
        start_successor().result()
        with (
            connections[using].cursor() as cursor,
            cursor.copy("COPY testapp_item (stock) FROM STDIN") as copy,
        ):
            copy.write_row([100])
    assert read_stock(using) == 1
