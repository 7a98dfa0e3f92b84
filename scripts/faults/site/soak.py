"""Acquires many locks, and prints the resource usage of the process, Redis and the fence table."""

import asyncio
import json
import os
import resource
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from django.conf import settings
from django.db import connection
from redis import Redis

from distlock import Lock
from distlock._db import tables
from distlock.models import Fence

THREAD_COUNT = 3
TASK_COUNT = 10
STAGE_COUNT = 10
#: Acquisitions per query. Coprime with `name_count`, so that every name gets a fence row.
QUERY_INTERVAL = 7


def acquire_locks(indexes: range, name_count: int) -> None:
    for index in indexes:
        with Lock(f"soak:{index % name_count}", wait=60):
            if index % QUERY_INTERVAL == 0:
                execute_query()


def execute_query() -> None:
    with connection.cursor() as cursor:
        cursor.execute("SELECT 1")


async def acquire_locks_in_tasks(indexes: range, name_count: int) -> None:
    async def acquire_partition(partition: range) -> None:
        for index in partition:
            async with Lock(f"soak:{index % name_count}", wait=60):
                await asyncio.sleep(0)

    await asyncio.gather(*(acquire_partition(indexes[n::TASK_COUNT]) for n in range(TASK_COUNT)))


def count_keys(redis: Redis) -> int:
    """Return the key count of `redis`, excluding activity statistics, which expire after a week."""
    return redis.dbsize() - len(redis.keys("*:{activity}:*"))


def report_metrics(redis: Redis, stage: str) -> dict[str, int]:
    peak_memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    metrics = {
        "Peak memory, KiB": peak_memory // 1024 if sys.platform == "darwin" else peak_memory,
        "Threads": threading.active_count(),
        "Open files and sockets": len(os.listdir("/dev/fd")),
        "Redis connections": redis.info("clients")["connected_clients"] - 1,
        "Redis keys": count_keys(redis),
        "Redis memory, KiB": redis.info("memory")["used_memory"] // 1024,
        "Fence rows": Fence.objects.count(),
    }
    print(json.dumps([stage, metrics]), flush=True)
    return metrics


def main() -> None:
    acquisition_count, name_count, retention = map(int, sys.argv[1:])
    tables.RETENTION = retention
    tables.PRUNE_INTERVAL = min(tables.PRUNE_INTERVAL, retention)
    redis = Redis.from_url(settings.DISTLOCK["URL"])
    with ThreadPoolExecutor(THREAD_COUNT) as pool:
        for stage in range(STAGE_COUNT):
            start, end = (acquisition_count * n // STAGE_COUNT for n in (stage, stage + 1))
            # The last stages use asyncio tasks, after the threads have written every name's fence.
            if stage < QUERY_INTERVAL:
                partitions = [range(start + n, end, THREAD_COUNT) for n in range(THREAD_COUNT)]
                list(pool.map(acquire_locks, partitions, [name_count] * THREAD_COUNT))
            else:
                asyncio.run(acquire_locks_in_tasks(range(start, end), name_count))
            report_metrics(redis, f"{end:,} acquisitions")

        # Only lock holders prune expired fence rows, so keep acquiring one name.
        idle_since = time.monotonic()
        deadline = idle_since + retention + 180
        while (Fence.objects.count() > 1 or count_keys(redis) > 1) and time.monotonic() < deadline:
            with Lock("still in use"):
                execute_query()
            time.sleep(0.5)
        report_metrics(redis, f"{time.monotonic() - idle_since:.0f} s later")
