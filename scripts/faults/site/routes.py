"""The code paths through which an application can increment a counter under the lock."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import redis_lock
from asgiref.sync import async_to_sync, sync_to_async
from celery import Celery
from django.core.cache import cache
from django.core.handlers.wsgi import WSGIHandler
from django.db import transaction
from django.http import HttpRequest, HttpResponse
from django.test import RequestFactory
from django.urls import path
from django_redis import get_redis_connection

from distlock import Lock, LockBusy, LockError, distributed_lock
from distlock.celery import LockedTask
from scripts.faults.cell import LEASE, WAIT
from scripts.faults.site.models import Counter, Increment
from scripts.faults.site.operation import Operation, current_operation

VARIANT = os.environ.get("CHAOS_VARIANT")
LOCK_NAME = "site.counter:{pk}"  # the name that LockableMixin derives for the row
LOCK_OPTIONS: Any = {"lease": LEASE, "wait": WAIT}
if VARIANT == "unfenced":
    LOCK_OPTIONS["using"] = None


@distributed_lock(LOCK_NAME, **LOCK_OPTIONS)
def handle_sync_request(request: HttpRequest, pk: int) -> HttpResponse:
    current_operation.get().increment_counter()
    return HttpResponse()


@distributed_lock(LOCK_NAME, **LOCK_OPTIONS)
async def handle_async_request(request: HttpRequest, pk: int) -> HttpResponse:
    await sync_to_async(current_operation.get().increment_counter)()
    return HttpResponse()


@distributed_lock(LOCK_NAME, **LOCK_OPTIONS)
async def handle_autocommit_request(request: HttpRequest, pk: int) -> HttpResponse:
    operation = current_operation.get()
    await sync_to_async(operation.write_in_autocommit)(
        await sync_to_async(operation.read_counter)()
    )
    return HttpResponse()


# lazy=False, because threads that race to evaluate a lazy task can see it partially bound.
@Celery().task(
    base=LockedTask, lock=LOCK_NAME, lock_options=LOCK_OPTIONS, lock_on_busy="raise", lazy=False
)
def run_increment_task(pk: int) -> None:
    current_operation.get().increment_counter()


urlpatterns = [
    path("sync/<int:pk>", handle_sync_request),
    path("async/<int:pk>", handle_async_request),
    path("autocommit/<int:pk>", handle_autocommit_request),
]
application = WSGIHandler()


def post_request(url: str) -> None:
    response = application.get_response(RequestFactory().post(url))
    if response.status_code in {409, 503}:
        raise LockError(response.status_code)
    if response.status_code != 200:
        raise RuntimeError(f"POST {url} returned status {response.status_code}")


def increment_in_view(operation: Operation) -> None:
    post_request(f"/sync/{operation.pk}")


def increment_in_async_view(operation: Operation) -> None:
    post_request(f"/async/{operation.pk}")


def increment_in_autocommit_view(operation: Operation) -> None:
    post_request(f"/autocommit/{operation.pk}")


def increment_in_task(operation: Operation) -> None:
    run_increment_task.apply((operation.pk,), throw=True)


def increment_with_mixin(operation: Operation) -> None:
    with Counter.get_locked(operation.pk, **LOCK_OPTIONS) as counter:
        operation.reach_checkpoint("granted")
        operation.write_counter(counter.value)


def increment_with_async_mixin(operation: Operation) -> None:
    async def increment_counter() -> None:
        async with Counter.aget_locked(operation.pk, **LOCK_OPTIONS) as counter:
            operation.reach_checkpoint("granted")
            await sync_to_async(operation.write_in_autocommit)(counter.value)

    async_to_sync(increment_counter)()


def create_lock(operation: Operation) -> Lock:
    return Lock(LOCK_NAME.format(pk=operation.pk), **LOCK_OPTIONS)


def increment_after_autocommit_read(operation: Operation) -> None:
    with create_lock(operation):
        operation.write_counter(operation.read_counter())


def increment_in_autocommit(operation: Operation) -> None:
    with create_lock(operation):
        operation.write_in_autocommit(operation.read_counter())


def increment_after_transaction_rollback(operation: Operation) -> None:
    with create_lock(operation):
        with suppress(ZeroDivisionError), transaction.atomic():
            value = operation.read_counter()
            raise ZeroDivisionError
        operation.write_in_autocommit(value)


def increment_in_outer_transaction(operation: Operation) -> None:
    with transaction.atomic(), create_lock(operation):
        operation.increment_counter()


def increment_after_savepoint_rollback(operation: Operation) -> None:
    with create_lock(operation), transaction.atomic():
        with suppress(ZeroDivisionError), transaction.atomic():
            value = operation.read_counter()
            operation.record_event("in transaction")
            raise ZeroDivisionError
        operation.write_counter(value)


def increment_preloaded_instance(operation: Operation) -> None:
    counter = Counter.objects.get(pk=operation.pk)
    with Lock(counter, **LOCK_OPTIONS):
        operation.reach_checkpoint("granted")
        operation.save_counter(counter)


def increment_without_lock(operation: Operation) -> None:
    """Increment `unlocked_value`, to check that `save()` writes only the changed field."""
    counter = Counter.objects.get(pk=operation.pk)
    counter.unlocked_value += 1
    with transaction.atomic():
        counter.save()
        Increment.objects.create(operation=operation.id)


def increment_with_cache_lock(operation: Operation) -> None:
    lock = cache.lock(  # type: ignore[attr-defined]
        str(operation.pk), timeout=LEASE, blocking_timeout=WAIT, sleep=0.01
    )
    increment_and_release(lock, lock.acquire(), operation)


def increment_with_python_redis_lock(operation: Operation) -> None:
    lock = redis_lock.Lock(get_redis_connection(), str(operation.pk), LEASE, auto_renewal=True)
    increment_and_release(lock, lock.acquire(timeout=WAIT), operation)


def increment_and_release(lock: Any, acquired: bool, operation: Operation) -> None:
    if not acquired:
        raise LockBusy(str(operation.pk))
    try:
        operation.increment_counter()
    finally:
        lock.release()


Route = Callable[[Operation], None]

COMMON_ROUTES: list[Route] = [
    increment_in_view,
    increment_in_async_view,
    increment_in_task,
    increment_with_mixin,
    increment_in_autocommit_view,
    increment_with_async_mixin,
    increment_in_autocommit,
    increment_after_autocommit_read,
    increment_after_transaction_rollback,
    increment_after_savepoint_rollback,
]
ROUTES: dict[str, list[Route]] = {
    # The additional routes require fencing: `using=None` would lose updates even without faults.
    "distlock": [
        *COMMON_ROUTES,
        increment_in_outer_transaction,
        increment_preloaded_instance,
        increment_without_lock,
    ],
    "unfenced": COMMON_ROUTES,
    "cache.lock": [increment_with_cache_lock],
    "python-redis-lock": [increment_with_python_redis_lock],
}
