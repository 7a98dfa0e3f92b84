"""Measures the overhead of `@batched` with a single caller and no contention."""

import statistics
from collections.abc import Callable
from time import monotonic, perf_counter

from distlock import distributed_lock

from ..definitions import RedisEndpoint, Sample
from ..store.models import Product
from ..store.views import sell_batch, sell_batched


def measure_single_caller(endpoint: RedisEndpoint, seconds: float) -> Sample:
    """Time `sell_batch` alternately under `@batched` and `@distributed_lock`."""
    Product.objects.filter(pk=1).update(stock=1_000_000)
    locked = distributed_lock("product:{pk}", atomic=True)(sell_batch)
    calls: list[Callable[[], object]] = [lambda: sell_batched(1, 1), lambda: locked(1, [1])]
    durations: list[list[float]] = [[], []]
    end = monotonic() + seconds
    while monotonic() < end:
        for call, call_durations in zip(calls, durations, strict=True):
            start = perf_counter()
            call()
            call_durations.append(perf_counter() - start)
    batched_median, locked_median = map(statistics.median, durations)
    return Sample({"ratio": batched_median / locked_median})
