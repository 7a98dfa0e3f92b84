"""Measures each adapter's overhead over handwritten code with the same lock and queries."""

from collections.abc import Callable
from time import process_time

from celery import Celery
from django.http import HttpRequest, HttpResponse
from django.test import RequestFactory

from distlock import Lock, distributed_lock
from distlock.celery import LockedTask

from ..definitions import RedisEndpoint, Sample
from ..meters import measure_medians
from ..store.models import LockableProduct, Product

#: A call through an adapter, and its handwritten equivalent.
Pair = tuple[Callable[[], object], Callable[[], object]]


def measure_adapter_overhead(endpoint: RedisEndpoint, seconds: float) -> Sample:
    pairs = {
        "function": _create_function_pair(),
        "view": _create_view_pair(),
        "mixin": _create_mixin_pair(),
        "task": _create_task_pair(),
    }
    return Sample(
        {key: _measure_overhead(pair, seconds / len(pairs)) for key, pair in pairs.items()}
    )


def _measure_overhead(pair: Pair, seconds: float) -> float:
    """Return the additional CPU time per call of the adapter in `pair`, in microseconds."""
    adapter_time, handwritten_time = measure_medians(pair, seconds, process_time)
    return (adapter_time - handwritten_time) * 1e6


def _do_nothing(pk: int) -> None:
    pass


def _call_with_lock(function: Callable[[int], object], pk: int) -> None:
    with Lock(f"product:{pk}"):
        function(pk)


def _create_function_pair() -> Pair:
    decorated = distributed_lock("product:{pk}")(_do_nothing)
    return lambda: decorated(1), lambda: _call_with_lock(_do_nothing, 1)


def _create_view_pair() -> Pair:
    def handle_request(request: HttpRequest, pk: int) -> HttpResponse:
        return HttpResponse()

    def handle_with_lock(request: HttpRequest, pk: int) -> HttpResponse:
        with Lock(f"product:{pk}", atomic=True):
            return handle_request(request, pk)

    decorated, request = (
        distributed_lock("product:{pk}")(handle_request),
        RequestFactory().post("/"),
    )
    return lambda: decorated(request, pk=1), lambda: handle_with_lock(request, pk=1)


def _create_mixin_pair() -> Pair:
    def load_with_mixin() -> Product:
        with LockableProduct.get_locked(1) as product:
            return product

    def load_with_lock() -> Product:
        with Lock("store.product:1", atomic=True):
            return LockableProduct.objects.select_for_update(no_key=True).get(pk=1)

    return load_with_mixin, load_with_lock


def _create_task_pair() -> Pair:
    app = Celery()
    locked = app.task(name="locked", base=LockedTask, lock="product:{pk}")(_do_nothing)
    plain = app.task(name="plain")(_do_nothing)
    return lambda: locked(1), lambda: _call_with_lock(plain, 1)
