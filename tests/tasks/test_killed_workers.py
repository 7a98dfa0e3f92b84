"""django-tasks-db alone leaves the row of a killed worker RUNNING forever."""

import os
import signal
import sys
from contextlib import ExitStack

import pytest
from django_tasks_db.models import DBTaskResult

from distlock import LockError
from distlock._tasks.runs import MAX_LOSSES
from distlock.tasks import _database
from scripts.lib.child import Child
from tests.tasks import jobs
from tests.tasks.conftest import ENVIRONMENT, Job, start_db_worker, wait_for_result

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def recover_rows(monkeypatch):
    monkeypatch.setattr(_database, "RECOVERY_DELAY", 0)
    recovery = _database.Recovery("default")
    return lambda: [*recovery()]


def claim_row(result):
    (row := DBTaskResult.objects.get(pk=result.id)).claim("worker")
    return row


@pytest.mark.slow
def test_killed_run_is_repeated_and_slow_run_is_not(job, product):
    slow_job = Job()
    with ExitStack() as workers:
        for _ in range(3):
            workers.enter_context(start_db_worker())
        slow = jobs.exclusive.using(backend="database").enqueue(slow_job.key, is_gated=True)
        slow_job.wait_for_runs(1)
        killed = jobs.sell_once.using(backend="database").enqueue(
            job.key, product.pk, is_gated=True
        )
        job.wait_for_runs(1)
        waiting = [jobs.exclusive.using(backend="database").enqueue(job.key) for _ in range(5)]
        os.kill(job.read_list("pids")[0], signal.SIGKILL)
        assert all(wait_for_result(result).return_value for result in waiting)
        job.open_gate()
        assert wait_for_result(killed).status == "SUCCESSFUL"
        slow.refresh()
        assert slow.status == "RUNNING"
    product.refresh_from_db()
    assert (product.stock, job.runs, slow_job.runs) == (9, 7, 1)
    assert job.read_list("concurrency") == [1] + [2] * 6  # the killed run never decrements


def test_run_that_is_not_repeatable_is_marked_failed(job, recover_rows):
    claim_row(result := jobs.exclusive.using(backend="database").enqueue(job.key))
    recover_rows()
    result.refresh()
    assert result.errors[0].exception_class is LockError
    assert "acks_late=True" in result.errors[0].traceback


def test_task_that_always_kills_its_worker_fails(job, recover_rows):
    result, statuses = jobs.repeatable.using(backend="database").enqueue(job.key), []
    for _ in range(MAX_LOSSES + 1):
        claim_row(result)
        recover_rows()
        result.refresh()
        statuses.append(result.status)
    assert statuses == ["READY"] * MAX_LOSSES + ["FAILED"]


def test_live_runs_and_other_tasks_are_not_recovered(job, recover_rows):
    task = jobs.repeatable.using(backend="database")
    other = claim_row(task.enqueue(job.key))
    DBTaskResult.objects.filter(pk=other.pk).update(task_path="removed.task")
    with _database.track_run(claim_row(task.enqueue(job.key))):
        assert recover_rows() == []


def test_missing_heartbeat_is_tolerated_briefly(job):
    claim_row(jobs.repeatable.using(backend="database").enqueue(job.key))
    assert [*_database.Recovery("default")()] == []


@pytest.mark.slow
def test_idle_worker_recovers_row(job):
    claim_row(result := jobs.repeatable.using(backend="database").enqueue(job.key))
    script = (
        "import distlock.tasks; from django.core.management import call_command; "
        "call_command('db_worker', '--backend=database')"
    )
    with Child([sys.executable, "-m", "django", "shell", "-c", script], env=ENVIRONMENT):
        assert wait_for_result(result).return_value == 1
