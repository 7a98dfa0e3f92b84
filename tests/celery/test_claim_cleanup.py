"""A claim ends with its task. A stale claim would suppress new sends."""

import time

import pytest
from celery import chain, chord, group
from celery.exceptions import TaskRevokedError, TimeLimitExceeded, WorkerLostError

from distlock._core.presence import GRACE_PERIOD
from distlock._tasks.claims import list_claims
from scripts.lib.waiting import wait_until
from tests.celery import app as tasks
from tests.celery.conftest import start_worker
from tests.support.locks import find_lock, hold_in_thread

pytestmark = pytest.mark.usefixtures("prefork_worker")


def get_claim_state(result):
    return next((claim.state for claim in list_claims(result.id)), None)


def wait_until_cleared(result):
    # `timeout` is below the default lease, at which a running claim would expire anyway.
    wait_until(lambda: not get_claim_state(result), timeout=10)


def test_fifty_sends_during_run_cause_one_more_run(job):
    first = tasks.until_started.delay(job.key, gated=True)
    job.wait_for_runs(1)
    results = []
    for _ in range(50):
        results.append(tasks.until_started.delay(job.key, gated=True))
        time.sleep(0.005)  # the sends span several deferrals
    assert len({result.id for result in results} - {first.id}) == 1
    assert first not in results
    job.open_gate(2)
    results[-1].get(30)
    assert (job.runs, job.max_concurrency, list_claims()) == (2, 1, [])


@pytest.mark.parametrize("fail", [False, True])
def test_claim_lasts_for_run_and_is_cleared_before_result(job, fail):
    first = tasks.until_finished.delay(job.key, gated=True, fail=fail)
    job.wait_for_runs(1)
    assert get_claim_state(first) == "running"
    assert tasks.until_finished.delay(job.key, gated=True, fail=fail).id == first.id
    job.open_gate()
    first.get(30, propagate=False)
    assert (first.failed(), list_claims(), job.message_count) == (fail, [], 1)


def test_skipped_task_clears_claim(job):
    with hold_in_thread(job.key):
        assert tasks.unique_skipping.delay(job.key, "ran").get(30) is None
    assert list_claims() == []


def test_failure_in_before_start_clears_claim(job):
    result = tasks.failing_before_start.delay(job.key)
    with pytest.raises(ValueError, match="injected failure"):
        result.get(30)
    wait_until_cleared(result)


def test_recursive_direct_call_keeps_claim(job):
    result = tasks.call_recursively.delay(job.key, 1)
    job.wait_for_runs(1)
    assert get_claim_state(result) == "running"
    job.open_gate()
    result.get(30)


def test_send_after_revocation_is_not_duplicate(job):
    first = tasks.until_finished.apply_async((job.key, "done"), countdown=600, queue="unconsumed")
    tasks.app.control.revoke(first.id, destination=["no such worker"])
    assert tasks.until_finished.delay(job.key, "done").get(30) == "done"


def test_broadcast_revocation_clears_queued_claim(job):
    result = tasks.until_finished.apply_async((job.key,), countdown=600)
    assert get_claim_state(result) == "queued"
    tasks.app.control.broadcast("revoke", arguments={"task_id": result.id})
    wait_until_cleared(result)


def test_discarded_message_clears_claim(job):
    signature = tasks.until_finished.s(job.key)
    signature.stamp(batch=job.key)
    with hold_in_thread(job.key):
        result = signature.delay()
        tasks.app.control.revoke_by_stamped_headers({"batch": job.key})
        with pytest.raises(TaskRevokedError):
            result.get(30)
    wait_until_cleared(result)
    assert job.runs == 0


def test_running_task_keeps_claim_until_terminated(job):
    result = tasks.until_finished.delay(job.key, gated=True)
    job.wait_for_runs(1)
    result.revoke()
    assert tasks.until_finished.delay(job.key, gated=True).id == result.id
    result.revoke(terminate=True, signal="SIGKILL")
    wait_until_cleared(result)


def test_claim_expires_with_undelivered_message(job):
    result = tasks.until_finished.apply_async((job.key,), expires=0.3, queue="unconsumed")
    wait_until_cleared(result)


def test_killed_child_process_clears_claim(job):
    result = tasks.until_finished.delay(job.key, gated=True)
    job.wait_for_runs(1)
    job.kill_run()
    with pytest.raises(WorkerLostError):
        result.get(30)
    wait_until_cleared(result)


def test_hard_time_limit_clears_claim_but_not_lock(job):
    result = tasks.ignore_sigterm.apply_async((job.key,), time_limit=2)
    with pytest.raises(TimeLimitExceeded):
        result.get(30)
    wait_until_cleared(result)
    assert find_lock(job.key).holders


def test_running_claim_is_renewed_until_worker_is_killed(job):
    with start_worker("prefork", job.key, concurrency=1) as worker:
        first = tasks.unique_short_lease.apply_async((job.key,), {"gated": True}, queue=job.key)
        job.wait_for_runs(1)
        time.sleep(tasks.SHORT_LEASE["lease"] * 1.2)
        assert get_claim_state(first) == "running"
        worker.kill()
    wait_until_cleared(first)
    second = tasks.unique_short_lease.delay(job.key, gated=True)
    job.wait_for_runs(2)
    job.open_gate()
    second.get(30)


def test_running_claim_survives_worker_pause_but_not_kill(job):
    def send_task(queue):
        return tasks.until_finished.apply_async((job.key,), {"gated": True}, queue=queue)

    with start_worker("solo", job.key) as worker:
        first = send_task(job.key)
        job.wait_for_runs(1)
        worker.pause()
        time.sleep(GRACE_PERIOD + 0.5)
        assert send_task("unconsumed").id == first.id
        worker.kill()
    wait_until(
        lambda: send_task("unconsumed").id != first.id, timeout=10
    )  # far below the claim's lease


@pytest.mark.parametrize("options", [{}, {"headers": {"custom": 1}}, {"kwargs": {}}])
def test_retry_keeps_claim(job, options):
    arguments = {"countdown": 600, "options": options}
    first = tasks.finished_retry.delay(job.key, **arguments)
    wait_until(lambda: first.state == "RETRY")
    assert get_claim_state(first) == "queued"
    assert tasks.finished_retry.delay(job.key, **arguments).id == first.id


def test_claim_survives_autoretry_until_final_failure(job):
    first = tasks.fail_with_autoretry.delay(job.key)
    job.open_gate()
    job.wait_for_runs(2)
    assert tasks.fail_with_autoretry.delay(job.key).id == first.id
    job.open_gate()
    with pytest.raises(ValueError, match="injected failure"):
        first.get(30)
    assert list_claims() == []


def test_retry_is_sent_without_replacing_newer_claim(job):
    first = tasks.started_retry.delay(job.key, gated=True)
    job.wait_for_runs(1)
    newer = tasks.started_retry.apply_async((job.key,), {"gated": True}, queue="unconsumed")
    job.open_gate(2)
    assert first.get(30) == "retried"
    assert get_claim_state(newer) == "queued"


@pytest.mark.parametrize("task", [tasks.until_started, tasks.until_finished], ids=lambda t: t.name)
def test_canvases_of_duplicate_tasks_complete(job, task):
    task.apply_async((job.key, 2), queue="unconsumed")
    duplicate = task.si(job.key, 2)
    assert group(duplicate.clone() for _ in range(3)).delay().get(30) == [2, 2, 2]
    assert chord([duplicate.clone() for _ in range(3)], tasks.sum_values.s()).delay().get(30) == 6
    assert chain(duplicate.clone(), duplicate.clone()).delay().get(30) == 2
    task.apply_async((job.key, 2), link=tasks.record_call.si(key=job.key))
    wait_until(lambda: job.read_list("calls"))
    assert (job.runs, job.max_concurrency, len(list_claims())) == (9, 1, 1)
