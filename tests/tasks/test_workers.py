"""The policy, in real workers."""

import asyncio

import pytest
from django.db import transaction
from django.tasks import task_backends

from distlock import Lock, LockBusy, LockLost
from distlock._tasks.claims import list_claims
from distlock._tasks.outbox.broker import BrokerUnavailable
from distlock.models import OutboxMessage
from distlock.tasks._sending import BackendBroker
from scripts.lib.waiting import wait_until
from tests.support.locks import find_lock, hold_in_thread
from tests.tasks import jobs
from tests.tasks.conftest import wait_for_result

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture
def enqueue(backend, job):
    def enqueue_task(task, *args, **kwargs):
        return task.using(backend=backend).enqueue(job.key, *args, **kwargs)

    return enqueue_task


def wait_for_deferral(result):
    def is_deferred():
        stored = task_backends[result.backend].get_result(result.id)
        return stored.status == "FAILED" or stored.attempts > 1

    wait_until(is_deferred)


def get_error_class(result):
    return wait_for_result(result).errors[-1].exception_class


def test_runs_are_mutually_exclusive_and_none_is_lost(enqueue, job):
    results = [enqueue(jobs.exclusive, duration=0.02) for _ in range(10)]
    assert sorted(wait_for_result(result).return_value for result in results) == [*range(1, 11)]
    assert job.read_list("concurrency") == [1] * 10


def test_limit_admits_concurrent_runs(enqueue, job):
    results = [enqueue(jobs.limited, is_gated=True) for _ in range(3)]
    job.wait_for_runs(2)
    job.open_gate(3)
    assert all(wait_for_result(result).return_value for result in results)
    assert max(job.read_list("concurrency")) == 2


def test_deferred_result_is_unfinished_until_body_has_run(backend, job):
    task = jobs.exclusive.using(backend=backend, priority=7 if backend == "database" else 0)
    with hold_in_thread(job.key):
        wait_for_deferral(result := task.enqueue(job.key))
        result.refresh()
        assert not result.is_finished
        assert not task.get_result(result.id).is_finished
        assert task_backends[backend].get_result(result.id).status != "SUCCESSFUL"
    assert wait_for_result(result).return_value == job.runs == 1
    stored = asyncio.run(task.aget_result(result.id))
    assert (stored.id, stored.return_value, stored.errors) == (result.id, 1, [])
    assert stored.task.priority == task.priority


def test_deferred_tasks_use_no_worker(enqueue, backend, job):
    with hold_in_thread(job.key):
        results = [enqueue(jobs.exclusive) for _ in range(4)]
        assert wait_for_result(jobs.exclusive.using(backend=backend).enqueue("other")).return_value
    assert all(wait_for_result(result).return_value for result in results)


def test_busy_lock_skips_or_fails_task(enqueue, job):
    with hold_in_thread(job.key):
        assert wait_for_result(enqueue(jobs.skipping)).return_value is None
        assert get_error_class(enqueue(jobs.raising)) is LockBusy
        assert get_error_class(enqueue(jobs.time_limited)) is LockBusy
        assert job.runs == 0
        assert get_error_class(enqueue(jobs.acquire_inner_lock)) is LockBusy
    assert job.runs == 1


def test_min_hold_skips_subsequent_runs(enqueue):
    assert [wait_for_result(enqueue(jobs.periodic)).return_value for _ in range(2)] == [1, None]


def test_lock_once_returns_recorded_result(enqueue, product):
    results = [enqueue(jobs.sell_once, product.pk) for _ in range(4)]
    assert [wait_for_result(result).return_value for result in results] == [1] * 4
    product.refresh_from_db()
    assert product.stock == 9


def test_repeatable_run_is_deferred_with_original_arguments(enqueue):
    assert wait_for_result(enqueue(jobs.lose_first_lock, [])).return_value == [2]
    assert list_claims() == []


def test_lost_lock_fails_task(enqueue, job):
    assert get_error_class(enqueue(jobs.lose_lock)) is LockLost
    assert job.runs == 1


def test_context_and_coroutine_reach_body(enqueue, product):
    result = wait_for_result(enqueue(jobs.describe_context))
    assert result.return_value[0] == result.id
    assert wait_for_result(enqueue(jobs.count_products)).return_value == 1


def test_sends_during_run_cause_one_more_run(enqueue, job):
    first = enqueue(jobs.until_started, is_gated=True)
    job.wait_for_runs(1)
    results = [enqueue(jobs.until_started, is_gated=True) for _ in range(20)]
    job.open_gate(2)
    assert [wait_for_result(result).return_value for result in (first, *results)] == [1] + [2] * 20


def test_claim_lasts_through_deferral_and_run(enqueue, job, admin_client):
    with hold_in_thread(job.key):
        wait_for_deferral(first := enqueue(jobs.until_finished, is_gated=True))
        duplicates = [enqueue(jobs.until_finished)]
    job.wait_for_runs(1)
    duplicates.append(enqueue(jobs.until_finished))
    [claim], [holder] = list_claims(), find_lock(job.key).holders
    assert holder.label == f"tests.tasks.jobs.until_finished[{claim.task_id}]"
    assert claim.task_id in admin_client.get("/admin/distlock/lock/").text
    job.open_gate()
    assert [wait_for_result(result).return_value for result in (first, *duplicates)] == [1] * 3
    assert list_claims() == []


def test_enqueue_on_commit_follows_commit_and_release(backend, job):
    with transaction.atomic():
        for task in jobs.exclusive, jobs.until_started:
            task.using(backend=backend).enqueue_on_commit(job.key)
        transaction.set_rollback(True)
    with Lock(job.key, atomic=True):
        jobs.skipping.using(backend=backend).enqueue_on_commit(job.key)
        assert OutboxMessage.objects.count() == 1
    job.wait_for_runs(1)
    assert (job.runs, OutboxMessage.objects.count(), list_claims()) == (1, 0, [])


def test_worker_sends_message_that_caller_could_not(enqueue, backend, job, monkeypatch):
    def reject_message(*args):
        raise BrokerUnavailable

    wait_for_result(enqueue(jobs.default_name))
    monkeypatch.setattr(BackendBroker, "publish", reject_message)
    with transaction.atomic():
        jobs.until_started.using(backend=backend).enqueue_on_commit(job.key)
    job.wait_for_runs(2)
    wait_until(lambda: not OutboxMessage.objects.exists())
