"""Runs under one lock are mutually exclusive, for every send method and worker pool."""

from contextlib import ExitStack

import pytest
from celery.exceptions import SoftTimeLimitExceeded

from distlock import LockLost, force_release, list_locks
from scripts.lib.waiting import wait_until
from tests.celery import app as tasks
from tests.celery.conftest import start_worker
from tests.support.locks import find_lock, hold_in_thread

pytestmark = pytest.mark.usefixtures("prefork_worker")


@pytest.mark.parametrize("pool", ["prefork", "threads", "solo", "gevent"])
def test_runs_are_mutually_exclusive_in_every_pool(job, pool):
    # The solo worker shares the prefork worker's queue, so that the two contend for the lock.
    queue = {"prefork": "celery", "solo": "other"}.get(pool, pool)
    with ExitStack() as stack:
        worker = pool != "prefork" and stack.enter_context(start_worker(pool, queue, 8))
        results = [
            task.apply_async((job.key, number, 0.01), queue=queue)
            for number in range(15)
            for task in (tasks.exclusive, tasks.until_finished)
        ]
        assert [result.get(30) for result in results] == sorted([*range(15)] * 2)
        assert not worker or str(worker.pid) in job.read_list("pids")
    assert (job.runs, job.max_concurrency) == (30, 1)


def test_send_task_runs_under_lock(job):
    results = [tasks.app.send_task("until_started", (job.key, 1, 0.02)) for _ in range(6)]
    assert [result.get(30) for result in results] == [1] * 6
    assert job.max_concurrency == 1


def test_messages_with_same_task_id_are_mutually_exclusive(job):
    for _ in range(2):
        tasks.skipping.apply_async((job.key,), {"gated": True}, task_id=job.key)
    job.wait_for_runs(1)
    job.wait_for_messages(3)
    assert job.runs == 1
    job.open_gate(2)
    job.wait_for_runs(2)
    wait_until(lambda: not find_lock(job.key))
    assert job.max_concurrency == 1


def test_default_lock_name_ignores_argument_syntax(job):
    first = tasks.by_arguments.delay(job.key, {"a": 1, "b": (2,)}, 0, True)
    job.wait_for_runs(1)
    duplicate = tasks.by_arguments.delay(gated=True, value={"b": [2], "a": 1}, key=job.key)
    job.wait_for_messages(3)
    assert job.runs == 1
    assert tasks.by_arguments.delay(job.key, "other").get(30) == "other"
    job.open_gate(2)
    assert first.get(30) == duplicate.get(30)


def test_holder_label_contains_task_name_and_id(job):
    result = tasks.exclusive.delay(job.key, gated=True)
    job.wait_for_runs(1)
    assert [holder.label for holder in find_lock(job.key).holders] == [f"exclusive[{result.id}]"]
    job.open_gate()
    result.get(30)
    assert list_locks(job.key) == []


def test_shared_tasks_run_concurrently_and_exclude_writer(job):
    readers = [tasks.reader.delay(job.key, gated=True) for _ in range(2)]
    job.wait_for_runs(2)
    writer = tasks.exclusive.delay(job.key)
    job.wait_for_messages(4)
    assert job.runs == 2
    job.open_gate(2)
    for result in (*readers, writer):
        result.get(30)
    assert job.read_list("concurrency")[-1] == "1"


def test_limit_bounds_concurrent_runs(job):
    results = [tasks.limit_two.delay(job.key, gated=True) for _ in range(5)]
    job.wait_for_runs(2)
    job.wait_for_messages(8)
    job.open_gate(5)
    for result in results:
        result.get(30)
    assert job.max_concurrency == 2


def test_min_hold_skips_subsequent_runs(job):
    assert tasks.with_min_hold.delay(job.key, "ran").get(30) == "ran"
    assert tasks.with_min_hold.delay(job.key, "ran").get(30) is None
    assert job.runs == 1


@pytest.mark.parametrize("task", [tasks.project_first, tasks.lock_first], ids=lambda t: t.name)
def test_custom_base_class_is_supported_in_either_order(job, task):
    with hold_in_thread(job.key):
        result = task.delay(job.key, "done")
        job.wait_for_messages(2)
        assert job.runs == 0
    assert result.get(30) == "done"
    assert "project" in job.read_list("calls")


def test_soft_time_limit_releases_lock(job):
    result = tasks.exclusive.apply_async((job.key,), {"seconds": 30}, soft_time_limit=0.5)
    with pytest.raises(SoftTimeLimitExceeded):
        result.get(30)
    wait_until(lambda: not find_lock(job.key), timeout=10)


def force_release_first_run(job):
    job.wait_for_runs(1)
    assert force_release(job.key, find_lock(job.key).holders[0].fence)


def test_lost_lock_fails_task(job):
    result = tasks.exclusive.delay(job.key, gated=True)
    force_release_first_run(job)
    job.open_gate()
    with pytest.raises(LockLost):
        result.get(30)


def test_autoretry_catches_lock_lost_from_release(job):
    result = tasks.lost_autoretry.delay(job.key, "done", gated=True)
    force_release_first_run(job)
    job.open_gate(2)
    assert result.get(30) == "done"
    assert job.runs == 2
