"""A database error caught inside a lock's own transaction never causes a silent rollback."""

from contextlib import nullcontext, suppress

import pytest
from django.db import DatabaseError, IntegrityError, connection, transaction
from django.db.transaction import TransactionManagementError
from django.http import HttpResponse
from django.test import RequestFactory

from distlock import Lock, LockBusy, LockLost, distributed_lock
from tests.support.databases import run_query
from tests.support.locks import is_held, revoke_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def run_in_block(run_body):
    with Lock("x", atomic=True):
        run_body()


def run_in_view(run_body):
    distributed_lock("x")(lambda request: run_body() or HttpResponse())(RequestFactory().post("/"))


def run_in_get_locked(run_body):
    with Item.get_locked(1):
        run_body()


@pytest.fixture(params=[run_in_block, run_in_view, run_in_get_locked])
def run_locked(request):
    Item.objects.create(pk=1)
    return request.param


def fail_to_save():
    with suppress(IntegrityError):
        Item.objects.create(pk=1)


def fail_without_savepoint():
    """Fail as `Model.delete()` does, without setting `connection.rollback_exc`."""
    with suppress(IntegrityError), transaction.atomic(savepoint=False):
        Item.objects.bulk_create([Item(pk=1)])


def fail_in_raw_sql():
    if connection.vendor != "postgresql":
        pytest.skip("only PostgreSQL aborts the transaction on a failed statement")
    with suppress(DatabaseError):
        run_query("SELECT 1 / 0")


parametrize_failure = pytest.mark.parametrize(
    "trigger_error", [fail_to_save, fail_without_savepoint, fail_in_raw_sql]
)


@parametrize_failure
@pytest.mark.parametrize("outer", [nullcontext, transaction.atomic])
def test_rolled_back_write_raises_with_hint(run_locked, trigger_error, outer):
    with outer(), pytest.raises(TransactionManagementError, match=r"atomic\(\).*atomic=False"):
        run_locked(lambda: Item.objects.update(stock=1) and trigger_error())
    assert Item.objects.get().stock == 0
    assert not is_held("x")


@parametrize_failure
def test_discarded_callback_raises(run_locked, trigger_error):
    with pytest.raises(TransactionManagementError):
        run_locked(lambda: transaction.on_commit(print) or trigger_error())


@parametrize_failure
def test_query_after_caught_error_raises_with_hint(run_locked, trigger_error):
    with pytest.raises(DatabaseError, match="atomic=False"):
        run_locked(lambda: trigger_error() or Item.objects.count())


@parametrize_failure
def test_caught_error_without_writes_does_not_raise(run_locked, trigger_error):
    with transaction.atomic():
        run_locked(trigger_error)
        Item.objects.update(stock=1)
    assert Item.objects.get().stock == 1


def test_error_caught_outside_savepoint_preserves_writes(run_locked):
    def run_body():
        Item.objects.update(stock=1)
        with suppress(IntegrityError), transaction.atomic():
            Item.objects.create(pk=1)

    run_locked(run_body)
    assert Item.objects.get().stock == 1


def test_explicit_rollback_does_not_raise(run_locked):
    run_locked(lambda: Item.objects.update(stock=1) and transaction.set_rollback(True))
    assert Item.objects.get().stock == 0


def test_durable_block_error_suggests_atomic_false(run_locked):
    with pytest.raises(RuntimeError, match="atomic=False"):
        run_locked(transaction.atomic(durable=True)(lambda: None))


def test_block_exception_propagates_unchanged(run_locked):
    class Unprintable:  # simulates a model whose __str__() queries in a broken transaction
        def __str__(self):
            raise AssertionError

    def run_body():
        raise ValueError(Unprintable())

    with pytest.raises(ValueError):
        run_locked(run_body)


def test_caught_inner_lock_lost_is_reraised():
    def run_body():
        Item.objects.update(stock=1)
        with suppress(LockLost), Lock("inner"):
            revoke_lock("inner")
            Item.objects.count()

    with pytest.raises(LockLost, match="inner"):
        run_in_block(run_body)


@pytest.mark.postgres
@pytest.mark.usefixtures("unterminable_sessions")
def test_busy_fence_in_savepoint_keeps_transaction_usable(lock_redis, in_thread):
    @transaction.atomic
    def write_around_busy_lock():
        Item.objects.create(stock=1)
        with pytest.raises(LockBusy), Lock("x", atomic=True, wait=0):
            Item.objects.count()
        Item.objects.create(stock=1)

    with Lock("x", atomic=True):
        Item.objects.count()
        lock_redis.flushdb()
        in_thread(write_around_busy_lock).result()
    assert Item.objects.count() == 2


def test_query_after_implicit_sqlite_rollback_raises():
    items = Item.objects.using("sqlite")
    with pytest.raises(TransactionManagementError), Lock("x", using="sqlite", atomic=True):
        items.create(pk=1)
        with suppress(IntegrityError), transaction.get_connection("sqlite").cursor() as cursor:
            cursor.execute("INSERT OR ROLLBACK INTO testapp_item (id, stock) VALUES (1, 0)")
        items.create(pk=2)
    assert not items.exists()
