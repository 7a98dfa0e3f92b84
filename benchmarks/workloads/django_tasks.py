"""Measures a backlog of `django.tasks` tasks on one lock name, in `db_worker` processes."""

import os
from time import monotonic, sleep
from typing import Any

from django.conf import settings
from django.core.management import call_command
from django.db import connection, transaction
from django.tasks import task
from django.test import override_settings

from distlock.tasks import locked_task
from scripts.lib.waiting import wait_until

from ..definitions import RedisEndpoint, Sample
from ..processes import ForkedProcess, context

TASK_COUNT = 1000
TASK_SECONDS = 0.01

_finished_count, _overlap_count = context.Value("q"), context.Value("q")
_holder_pid = context.RawValue("q")


def _simulate_work() -> None:
    _holder_pid.value = os.getpid()
    sleep(TASK_SECONDS)
    with _finished_count.get_lock():
        _overlap_count.value += _holder_pid.value != os.getpid()
        _finished_count.value += 1


@task
def run_unlocked() -> None:
    _simulate_work()


@locked_task(lock="hot")
def run_locked() -> None:
    _simulate_work()


def measure_backlog(job: Any, worker_count: int, endpoint: RedisEndpoint, seconds: float) -> Sample:
    """Run `job` `TASK_COUNT` times in `worker_count` worker processes.

    One worker with `run_unlocked` measures the serial execution time.
    """
    override_settings(
        INSTALLED_APPS=[*settings.INSTALLED_APPS, "django_tasks_db"],
        TASKS={"default": {"BACKEND": "django_tasks_db.DatabaseBackend"}},
    ).enable()
    connection.settings_dict["CONN_MAX_AGE"] = None
    call_command("migrate", "django_tasks_database", verbosity=0)
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("TRUNCATE django_tasks_database_dbtaskresult")
        for _ in range(TASK_COUNT):
            job.enqueue()
    connection.close()
    _finished_count.value = _overlap_count.value = 0

    for index in range(worker_count):
        options = [f"--worker-id={index}", "--no-startup-delay", "--verbosity=0"]
        ForkedProcess(lambda: call_command("db_worker", *options))  # noqa: B023
    wait_until(lambda: _finished_count.value, description="a worker to start")
    start = monotonic()
    wait_until(
        lambda: _finished_count.value >= TASK_COUNT, seconds, description="every task to run"
    )
    return Sample({"rate": TASK_COUNT / (monotonic() - start)}, overlaps=_overlap_count.value)
