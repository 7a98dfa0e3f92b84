"""Measures an idle process that holds many locks."""

import threading
from contextlib import ExitStack
from time import process_time, sleep

from ..definitions import Library, RedisEndpoint, Sample


def measure_held_locks(
    lock_count: int, library: Library, endpoint: RedisEndpoint, seconds: float
) -> Sample:
    """Hold `lock_count` locks for `seconds`. A lock with an expired lease raises on release."""
    create_lock = library(endpoint)
    with ExitStack() as stack:
        stack.enter_context(create_lock("held:0"))
        baseline_thread_count = threading.active_count()
        for index in range(1, lock_count):
            stack.enter_context(create_lock(f"held:{index}"))
        cpu_start = process_time()
        sleep(seconds)
        metrics = {
            "threads": threading.active_count() - baseline_thread_count,
            "core": (process_time() - cpu_start) / seconds * 100,
        }
    return Sample(metrics)
