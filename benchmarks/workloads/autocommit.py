"""Measures the ratio of fenced to unfenced statement time in autocommit mode."""

import random
import statistics
from collections.abc import Callable
from time import monotonic, perf_counter

from django.db import connection

from distlock import Lock

from ..definitions import RedisEndpoint, Sample
from ..store.models import Product

STATEMENTS_PER_HOLD = 10


def measure_fence_overhead(endpoint: RedisEndpoint, seconds: float) -> Sample:
    product = Product.objects.get(pk=1)

    def read_product() -> None:
        Product.objects.get(pk=1)

    def execute_raw_update() -> None:
        with connection.cursor() as cursor:
            cursor.execute("UPDATE store_product SET stock = %s WHERE id = %s", [0, 1])

    seconds_per_case = seconds / 4
    return Sample(
        {
            "write": _measure_fenced_ratio(
                product.save, read_product, STATEMENTS_PER_HOLD, seconds_per_case
            ),
            "first": _measure_fenced_ratio(product.save, lambda: None, 1, seconds_per_case),
            "raw": _measure_fenced_ratio(
                execute_raw_update, read_product, STATEMENTS_PER_HOLD, seconds_per_case
            ),
            "read": _measure_fenced_ratio(
                read_product, read_product, STATEMENTS_PER_HOLD, seconds_per_case
            ),
        }
    )


def _measure_fenced_ratio(
    statement: Callable[[], object],
    setup: Callable[[], object],
    statement_count: int,
    seconds: float,
) -> float:
    """Return the time ratio of `statement` under a fenced and an unfenced lock, without `setup`."""
    durations: dict[Lock, list[float]] = {Lock("product"): [], Lock("product", using=None): []}
    end = monotonic() + seconds
    while monotonic() < end:
        for lock in random.sample([*durations], 2):
            with lock:
                setup()
                start = perf_counter()
                for _ in range(statement_count):
                    statement()
                durations[lock].append(perf_counter() - start)
    fenced, unfenced = map(statistics.median, durations.values())
    return fenced / unfenced
