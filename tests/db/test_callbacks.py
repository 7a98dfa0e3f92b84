"""A lock is held until its transaction's `on_commit` callbacks finish.

Only callbacks that were registered inside the lock's block are guarded.
"""

from contextlib import ExitStack, contextmanager, suppress
from functools import partial

import pytest
from django.db import connections, transaction
from django.db.models import F
from django.http import HttpResponse, StreamingHttpResponse
from rest_framework.response import Response

from distlock import Lock, LockLost, distributed_lock
from tests.support import views
from tests.support.databases import Router
from tests.support.locks import is_held
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.fixture
def on_commit(using):
    return partial(transaction.on_commit, using=using)


@contextmanager
def lock_around_transaction(using):
    with Lock("stock"), transaction.atomic(using):
        yield


@contextmanager
def lock_inside_transaction(using):
    with transaction.atomic(using), Lock("stock"):
        yield


@contextmanager
def lock_with_savepoint(using):
    with transaction.atomic(using), Lock("stock", atomic=True, using=using):
        yield


@contextmanager
def lock_around_inner_lock(using):
    with transaction.atomic(using), Lock("stock"), Lock("other"):
        yield


@pytest.fixture(
    params=[
        lock_around_transaction,
        lock_inside_transaction,
        lock_with_savepoint,
        lock_around_inner_lock,
    ]
)
def locked_block(request, using):
    return request.param(using)


@pytest.fixture
def stale_increment(items, supersede_holder):
    def increment_stock():
        stock = items.get().stock
        supersede_holder()
        items.update(stock=stock + 1)

    return increment_stock


def test_callback_write_after_successor_is_rejected(
    locked_block, on_commit, items, stale_increment
):
    with pytest.raises(LockLost) as raised, locked_block:
        items.create(stock=1)
        on_commit(stale_increment)
    assert raised.value.after_commit
    assert items.get().stock == 1


@pytest.mark.parametrize("using", ["default"])
@pytest.mark.parametrize(
    ("kind", "response"),
    [
        (views.create_function_view, HttpResponse),
        (views.create_function_view, StreamingHttpResponse),
        (views.create_drf_method_view, Response),  # the lock is held until the response is rendered
    ],
)
def test_view_callback_write_after_successor_is_rejected(
    client, serve, items, stale_increment, kind, response, atomic_requests
):
    def handle_request(request):
        items.create(stock=1)
        transaction.on_commit(stale_increment)
        return response()

    serve(kind(distributed_lock("stock"), handle_request))
    client.raise_request_exception = False
    assert client.post("/").status_code == 500
    assert items.get().stock == 1


@pytest.mark.parametrize("using", ["default"])
def test_callback_reads_from_primary(settings, locked_block, on_commit):
    settings.DATABASE_ROUTERS = [Router(reads="sqlite", writes="default")]
    row_counts = []
    with locked_block:
        Item.objects.create()
        on_commit(lambda: row_counts.append(Item.objects.count()))
    assert [*row_counts, Item.objects.count()] == [1, 0]


def test_lock_is_released_after_all_callbacks_write(
    using, locked_block, on_commit, items, supersede_holder
):
    def increment_stock():
        with transaction.atomic(using):
            items.update(stock=F("stock") + 1)
        with Lock("stock"):
            items.update(stock=F("stock") + 1)

    with locked_block:
        items.create(stock=0)
        on_commit(increment_stock)
        on_commit(increment_stock)
    assert not is_held("stock")
    supersede_holder()
    assert items.update(stock=F("stock") + 1) and items.get().stock == 5


def test_callbacks_registered_outside_block_are_not_guarded(
    using, on_commit, items, supersede_holder
):
    with transaction.atomic(using):
        with Lock("stock"):
            on_commit(supersede_holder)
        on_commit(items.create)
    assert items.count() == 1


def test_lock_on_another_database_does_not_guard_callback():
    row_counts = []
    with transaction.atomic(), Lock("other"), Lock("stock", using="sqlite"):
        transaction.on_commit(lambda: row_counts.append(Item.objects.using("sqlite").count()))
    assert row_counts == [0]


def test_callback_runs_immediately_without_transaction(on_commit, items):
    with Lock("stock"):
        on_commit(items.create)
        assert items.count() == 1


def test_lock_is_released_when_callback_raises(locked_block, on_commit):
    with pytest.raises(ZeroDivisionError), locked_block:
        on_commit(lambda: 1 / 0)
    assert not is_held("stock")


def test_log_names_robust_callback_that_raises(locked_block, on_commit, caplog):
    def send_receipt():
        raise ZeroDivisionError

    with locked_block:
        on_commit(send_receipt, robust=True)
    assert "send_receipt" in caplog.text


def test_rollback_discards_callback(using, on_commit, items):
    with transaction.atomic(using), Lock("stock"):
        with suppress(ZeroDivisionError), transaction.atomic(using):
            on_commit(partial(items.create, stock=1))
            raise ZeroDivisionError
        on_commit(partial(items.create, stock=2))
    assert items.get().stock == 2


def test_run_on_commit_entry_equals_registered_callback(using, locked_block, on_commit):
    def flush_buffer():
        pass

    with locked_block:
        on_commit(flush_buffer)
        assert [callback for _, callback, _ in connections[using].run_on_commit] == [flush_buffer]


def test_callback_runs_under_1000_nested_locks(using, on_commit, items):
    with transaction.atomic(using), ExitStack() as locks:
        for index in range(1000):
            locks.enter_context(Lock(f"item:{index}", shared=True))
        on_commit(items.count)
    assert not is_held("item:999")
