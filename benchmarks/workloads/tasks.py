"""Measures empty Celery tasks, from the first `delay()` to the last completion in a worker."""

import os
import warnings
from collections.abc import Mapping
from time import monotonic, sleep
from typing import Any

from celery import Celery
from celery.exceptions import SecurityWarning

from scripts.lib.waiting import wait_until

from ..definitions import RedisEndpoint, Sample
from ..processes import ForkedProcess, context

WORKER_PROCESSES = 2
WARM_UP_TASKS = 20


def measure_empty_tasks(
    options: Mapping[str, Any], endpoint: RedisEndpoint, seconds: float
) -> Sample:
    """Run empty tasks with the lock `options`. Distinct task arguments prevent contention."""
    app = Celery(broker=endpoint.redis_url)
    app.conf.ONCE = {
        "backend": "celery_once.backends.Redis",
        "settings": {"url": endpoint.redis_url},
    }
    finished_count, last_finish = context.Value("q"), context.RawValue("d")
    holder_pid, overlaps = context.RawValue("q"), context.RawValue("q")

    @app.task(name="empty", **options)
    def record_completion(number: int) -> None:
        with finished_count.get_lock():
            finished_count.value += 1
            last_finish.value = monotonic()

    @app.task(name="probe", **options)
    def detect_overlap() -> None:
        holder_pid.value = os.getpid()
        sleep(0.05)
        if holder_pid.value != os.getpid():
            overlaps.value += 1

    ForkedProcess(lambda: _run_worker(app))
    for number in range(WARM_UP_TASKS):
        record_completion.delay(number)
    sent_count = WARM_UP_TASKS
    wait_until(lambda: finished_count.value >= sent_count, description="the worker to start")

    start = monotonic()
    while monotonic() < start + seconds:
        record_completion.delay(sent_count)
        sent_count += 1
    wait_until(lambda: finished_count.value >= sent_count, description="every task to run")
    rate = (sent_count - WARM_UP_TASKS) / (last_finish.value - start)

    if options:
        for _ in range(WORKER_PROCESSES):
            detect_overlap.delay()
        wait_until(lambda: holder_pid.value, description="the probe to run")
        sleep(0.1)
    return Sample({"rate": rate}, overlaps=overlaps.value + finished_count.value - sent_count)


def _run_worker(app: Celery) -> None:
    warnings.simplefilter("ignore", SecurityWarning)  # Celery warns about running as root
    app.worker_main(
        [
            "--quiet",
            "worker",
            f"--concurrency={WORKER_PROCESSES}",
            "--loglevel=ERROR",
            "--without-mingle",
            "--without-gossip",
        ]
    )
