"""Measures `run_once` with a small and a large table of run records."""

import itertools
import secrets
import statistics
from collections.abc import Callable
from time import monotonic, perf_counter

from django.db import connection
from django.test.utils import CaptureQueriesContext

from distlock import distributed_lock, run_once
from distlock.testing import capture_locks

from ..definitions import RedisEndpoint, Sample
from ..store.models import Product

SMALL_RECORD_COUNT, LARGE_RECORD_COUNT = 10_000, 1_000_000

_INSERT_RECORDS = """
    INSERT INTO distlock_runrecord (id, name, fingerprint, result, ran_at, ran_by)
    SELECT md5(n::text), 'old:' || n, '', 'null', now(), '' FROM generate_series(%s, %s) n
"""


def update_product(name: str) -> int:
    return Product.objects.filter(pk=1).update(stock=0)


def measure_run_once(endpoint: RedisEndpoint, seconds: float) -> Sample:
    once, locked = (
        run_once("{name}")(update_product),
        distributed_lock("{name}", atomic=True)(update_product),
    )
    names = (f"{prefix}:{n}" for prefix in [secrets.token_hex(4)] for n in itertools.count())

    def count_statements(function: Callable[[str], int], name: str) -> int:
        with CaptureQueriesContext(connection) as queries:
            function(name)
        return len(queries)

    def measure_durations(first_id: int, last_id: int) -> list[float]:
        """Return the median microseconds of a locked transaction, a first run and a duplicate."""
        with connection.cursor() as cursor:
            cursor.execute(_INSERT_RECORDS, [first_id, last_id])
            cursor.execute("VACUUM ANALYZE distlock_runrecord")
        durations: list[list[float]] = [[], [], []]
        end = monotonic() + seconds
        while monotonic() < end:
            name = next(names)
            calls = (locked, next(names)), (once, name), (once, name)
            for results, (function, argument) in zip(durations, calls, strict=True):
                start = perf_counter()
                function(argument)
                results.append(perf_counter() - start)
        return [statistics.median(results) * 1e6 for results in durations]

    small_medians, large_medians = (
        measure_durations(1, SMALL_RECORD_COUNT),
        measure_durations(SMALL_RECORD_COUNT + 1, LARGE_RECORD_COUNT),
    )
    extra_count = count_statements(once, name := next(names)) - count_statements(
        locked, next(names)
    )
    with capture_locks() as captured_locks:
        query_count = count_statements(once, name)
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE distlock_runrecord")
    # Normalize by the locked transaction's time, to cancel drift in machine speed.
    first_growth, repeat_growth = (
        (large_medians[i] / large_medians[0]) / (small_medians[i] / small_medians[0])
        for i in (1, 2)
    )
    metrics = {"queries": query_count, "locks": len(captured_locks), "extra": extra_count}
    medians = dict(zip(["locked", "first", "repeat"], large_medians, strict=True))
    return Sample(
        {**metrics, **medians, "first-growth": first_growth, "repeat-growth": repeat_growth}
    )
