"""Compares distlock's features with handwritten redis-py equivalents, at two input sizes."""

import asyncio
import itertools
import secrets
import statistics
from collections.abc import Callable, Iterable
from contextlib import AsyncExitStack
from contextvars import Context
from functools import partial
from time import monotonic, perf_counter
from typing import Any

import redis
from django.core.cache import cache
from django.db import transaction
from django.test import override_settings

from distlock import Lock, run_once
from distlock.cache import get_or_set

from .. import libraries
from ..definitions import RedisEndpoint, Sample
from ..store.models import LockableProduct, Product, RunResult

RESULTS = {"small": 7, "large": [{"id": n, "name": f"Item {n}", "paid": True} for n in range(5000)]}
ROW_COUNTS = {"small": 1, "large": 100}
READER_COUNTS = {"small": 0, "large": 1000}

_ADD_READER_SCRIPT = """
    if redis.call('EXISTS', KEYS[1] .. ':writer') == 1 then return 0 end
    local now = redis.call('TIME')[1]
    redis.call('ZREMRANGEBYSCORE', KEYS[1], 0, now)
    return redis.call('ZADD', KEYS[1], now + 30, ARGV[1])
"""


class DistlockFeatures:
    def __init__(self, endpoint: RedisEndpoint) -> None:
        self._run_once = run_once("{name}")(_update_product)

    def call_once(self, name: str, result: object) -> object:
        return self._run_once(name, result)

    def get_or_set(self, key: str, value: object) -> object:
        return get_or_set(key, value)

    async def lock_rows(self, pks: list[int]) -> None:
        async with LockableProduct.aget_many_locked(pks):
            pass

    def acquire_shared(self, name: str) -> Callable[[], object]:
        return Lock(name, shared=True).acquire().release


class HandwrittenFeatures:
    """distlock's features reimplemented on redis-py, with no wait queue, renewal or fencing."""

    def __init__(self, endpoint: RedisEndpoint) -> None:
        self._lock, self._alock = (
            libraries.configure_redis_py(endpoint),
            libraries.configure_redis_asyncio(endpoint),
        )
        self._redis = redis.Redis.from_url(endpoint.redis_url)
        self._add_reader = self._redis.register_script(_ADD_READER_SCRIPT)

    def call_once(self, name: str, result: object) -> object:
        with self._lock(name), transaction.atomic():
            record = RunResult.objects.filter(pk=name).first()
            return (
                record or RunResult.objects.create(pk=name, result=_update_product(name, result))
            ).result

    def get_or_set(self, key: str, value: object) -> object:
        if (cached_value := cache.get(key)) is not None:
            return cached_value
        with self._lock(f"lock:{key}"):
            return cache.get_or_set(key, value)

    async def lock_rows(self, pks: list[int]) -> None:
        async with AsyncExitStack() as stack:
            for pk in sorted(pks):
                await stack.enter_async_context(self._alock(f"product:{pk}"))
            await Product.objects.ain_bulk(pks)

    def acquire_shared(self, name: str) -> Callable[[], object]:
        token = secrets.token_hex()
        self._add_reader([name], [token])
        return partial(self._redis.zrem, name, token)


def _update_product(name: str, result: object) -> object:
    Product.objects.filter(pk=1).update(stock=0)
    return result


def measure_feature_costs(
    features_class: type[DistlockFeatures | HandwrittenFeatures],
    endpoint: RedisEndpoint,
    seconds: float,
) -> Sample:
    caches = {
        "default": {"BACKEND": "django_redis.cache.RedisCache", "LOCATION": endpoint.redis_url}
    }
    override_settings(CACHES=caches).enable()
    products = [Product(pk=pk, stock=0) for pk in range(1, ROW_COUNTS["large"] + 1)]
    Product.objects.bulk_create(products, ignore_conflicts=True)
    features, metrics = features_class(endpoint), {}
    names = (f"{prefix}:{n}" for prefix in [secrets.token_hex(4)] for n in itertools.count())
    with asyncio.Runner() as runner:
        for size, value in RESULTS.items():
            measure = partial(_measure_median, seconds)
            for key, feature in ("once", features.call_once), ("cached", features.get_or_set):
                metrics[f"{key}-first-{size}"] = measure(
                    partial(feature, name, value) for name in names
                )
                metrics[f"{key}-again-{size}"] = measure(_repeat_call(feature, next(names), value))
            pks = list(range(1, ROW_COUNTS[size] + 1))
            metrics[f"rows-{size}"] = measure(
                _repeat_call(lambda keys: runner.run(features.lock_rows(keys)), pks)
            )
            readers = [
                _call_in_task(runner, features.acquire_shared, size)
                for _ in range(READER_COUNTS[size])
            ]
            metrics[f"shared-{size}"] = measure(
                _repeat_call(lambda name: features.acquire_shared(name)(), size)
            )
            del readers
    return Sample(metrics)


def _call_in_task(runner: asyncio.Runner, function: Callable[[str], object], name: str) -> object:
    """Return a new task and its result of `function(name)`. The task, as owner, must stay alive."""

    async def call_function() -> object:
        return asyncio.current_task(), function(name)

    return runner.run(call_function(), context=Context())


def _repeat_call(function: Callable[..., object], *args: Any) -> Iterable[Callable[[], object]]:
    return itertools.repeat(partial(function, *args))


def _measure_median(seconds: float, calls: Iterable[Callable[[], object]]) -> float:
    """Return the median duration of `calls` in microseconds, excluding the first call."""
    durations, end = list[float](), monotonic() + seconds
    for call in calls:
        start = perf_counter()
        call()
        durations.append(perf_counter() - start)
        if monotonic() > end and len(durations) > 5:
            break
    return statistics.median(durations[1:]) * 1e6
