"""A lock acquired in a transaction is held until that transaction commits, aborts or closes."""

from contextlib import suppress

import pytest
from django.contrib.auth.models import User
from django.db import IntegrityError, connections, transaction

from distlock import Lock, LockBusy, LockError, LockLost
from tests.support.locks import hold_in_thread, is_held, revoke_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.fixture
def lock(using):
    return Lock("stock", using=using, wait=0)


@pytest.fixture
def items(using):
    return Item.objects.using(using)


@pytest.mark.parametrize("rollback", [False, True])
@pytest.mark.parametrize("query_count", [0, 1])
def test_lock_is_held_until_transaction_ends(using, lock, items, rollback, query_count):
    with transaction.atomic(using):
        with lock:
            if query_count:
                items.create()
        assert is_held("stock")
        transaction.set_rollback(rollback, using)
    assert not is_held("stock")


def test_explicit_release_is_deferred_until_commit(using, lock):
    with transaction.atomic(using):
        lock.acquire().release()
        assert is_held("stock")
    assert not is_held("stock")


def test_release_of_lock_acquired_before_transaction_is_deferred(using, lock, items):
    hold = lock.acquire()
    with transaction.atomic(using):
        items.create()
        hold.release()
        assert is_held("stock")
    assert not is_held("stock")


def test_commit_does_not_release_active_hold(using, lock):
    with transaction.atomic(using):
        hold = lock.acquire()
    assert is_held("stock")
    hold.release()
    assert not is_held("stock")


def test_savepoint_release_does_not_release_lock(using, lock, items):
    with transaction.atomic(using):
        with transaction.atomic(using), lock:
            items.create()
        assert is_held("stock")
    assert not is_held("stock")


def test_lock_is_released_after_savepoint_rollback(using, lock, items):
    with transaction.atomic(using), suppress(ZeroDivisionError), transaction.atomic(using), lock:
        items.create()
        raise ZeroDivisionError
    assert not is_held("stock")


def test_lock_is_released_when_earlier_callback_raises(using, lock):
    with pytest.raises(ZeroDivisionError), transaction.atomic(using):
        transaction.on_commit(lambda: 1 / 0, using)
        with lock:
            pass
    assert not is_held("stock")


def test_lock_is_released_when_commit_fails(using, lock):
    with pytest.raises(IntegrityError), transaction.atomic(using), lock:
        # Foreign key constraints are deferred until COMMIT.
        User.groups.through.objects.using(using).create(user_id=-1, group_id=-1)
    assert not is_held("stock")


def test_lock_is_released_when_connection_closes(using, lock, items):
    with transaction.atomic(using):
        with lock:
            items.create()
        connections[using].close()
    assert not is_held("stock")
    assert not items.exists()


@pytest.mark.parametrize("end_transaction", [transaction.commit, transaction.rollback])
def test_lock_is_held_until_manual_transaction_ends(using, lock, items, end_transaction):
    transaction.set_autocommit(False, using)
    try:
        with lock:
            items.create()
        assert is_held("stock")
        end_transaction(using)
        assert not is_held("stock")
    finally:
        transaction.rollback(using)
        transaction.set_autocommit(True, using)


def test_reacquisition_in_same_transaction_does_not_block(using, lock, items):
    with transaction.atomic(using):
        with lock as first:
            items.create()
        with lock as second:
            items.create()
        assert first.fence == second.fence
        assert is_held("stock")
    assert not is_held("stock")


def test_callbacks_run_before_release(using, lock):
    held = []
    with transaction.atomic(using):
        transaction.on_commit(lambda: held.append(is_held("stock")), using)
        with lock:
            transaction.on_commit(lambda: held.append(is_held("stock")), using)
    assert held == [True, True]
    assert not is_held("stock")


def test_callbacks_run_before_release_with_atomic(using, items):
    held = []
    with Lock("stock", using=using, atomic=True):
        transaction.on_commit(lambda: held.append((is_held("stock"), items.count())), using)
        items.create()
    assert held == [(True, 1)]
    assert not is_held("stock")


def test_callback_can_reenter_lock(using, lock, items):
    fences = []

    def reenter_lock():
        with lock as hold:
            items.create()
            fences.append(hold.fence)

    with Lock("stock", using=using, atomic=True) as first:
        transaction.on_commit(reenter_lock, using)
    assert fences == [first.fence]
    assert not is_held("stock")


def test_atomic_rolls_back_and_releases_on_exception(using, items):
    with pytest.raises(ZeroDivisionError), Lock("stock", using=using, atomic=True):
        items.create()
        raise ZeroDivisionError
    assert not items.exists()
    assert not is_held("stock")


def test_atomic_inside_transaction_creates_savepoint(using, items):
    with transaction.atomic(using):
        items.create(stock=1)
        with suppress(ZeroDivisionError), Lock("stock", using=using, atomic=True):
            items.create(stock=2)
            raise ZeroDivisionError
    assert items.get().stock == 1


def test_lock_busy_keeps_transaction_usable(using, lock, items):
    with hold_in_thread("stock"), transaction.atomic(using):
        with pytest.raises(LockBusy), lock:
            pass
        items.create()
    assert items.exists()


def test_no_transaction_is_opened_by_default(using, lock):
    with lock:
        assert not connections[using].in_atomic_block


@pytest.mark.parametrize("guarded_alias", [None, "sqlite"])
def test_transaction_on_another_database_does_not_defer_release(guarded_alias):
    with transaction.atomic():
        with Lock("stock", using=guarded_alias):
            Item.objects.create()
        assert not is_held("stock")


def test_using_none_adds_no_query(django_assert_num_queries):
    with django_assert_num_queries(1), Lock("stock", using=None):
        Item.objects.count()


def test_block_without_queries_does_not_connect(using, in_thread):
    def is_connected_after_hold():
        with Lock("stock", using=using):
            pass
        return connections[using].connection is not None

    assert not in_thread(is_connected_after_hold).result()


def test_unbounded_wait_is_rejected_in_transaction(using):
    with transaction.atomic(using), pytest.raises(LockError, match=r"wait.*transaction"):
        Lock("stock", using=using, wait=None).acquire()
    assert not is_held("stock")


def test_execute_wrapper_is_removed_without_removing_guard(using, in_thread):
    statements = []

    def record_statement(execute, sql, *args):
        statements.append(sql)
        return execute(sql, *args)

    def query_on_new_connection():
        items = Item.objects.using(using)
        # execute_wrapper() pops the last entry of `execute_wrappers`, regardless of who added it.
        with connections[using].execute_wrapper(record_statement), Lock("stock", using=using):
            items.count()
        statements.clear()
        with pytest.raises(LockLost), Lock("stock", using=using):
            revoke_lock("stock")
            items.create()
        return items.count()

    assert in_thread(query_on_new_connection).result() == 0
    assert not statements
