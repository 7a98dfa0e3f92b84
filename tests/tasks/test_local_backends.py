"""Definitions, direct calls, and backends that need no worker process."""

import asyncio
import pickle
from dataclasses import dataclass
from datetime import timedelta
from io import StringIO

import pytest
from django.core.management import call_command
from django.db import transaction
from django.tasks import Task, TaskContext, task_backends
from django.tasks.backends.dummy import DummyBackend
from django.tasks.exceptions import InvalidTask
from django.utils import timezone
from django_tasks_db.models import DBTaskResult

from distlock import LockBusy
from distlock._tasks.claims import list_claims
from distlock._tasks.outbox.broker import BrokerUnavailable
from distlock.models import OutboxMessage
from distlock.tasks import TaskDeferred, _workers, locked_task
from distlock.tasks._sending import BackendBroker
from distlock.testing import capture_locks
from scripts.lib.waiting import wait_until
from tests.support.locks import get_queue_length, hold_in_thread
from tests.tasks import jobs

pytestmark = pytest.mark.django_db(transaction=True)


def return_argument(order_id):
    return order_id


@pytest.fixture
def dummy():
    task_backends["dummy"].clear()
    return task_backends["dummy"]


def deliver_message(result):
    return result.task.call(TaskContext(task_result=result), *result.args, **result.kwargs)


@pytest.mark.parametrize(
    ("options", "error", "match"),
    [
        ({"lock": "{missing}"}, ValueError, "missing"),
        ({"lock_onec": True}, TypeError, "Did you mean 'lock_once'"),
        ({"lock_wait": 1}, TypeError, "lock_options"),
        ({"lock_unique": True}, ValueError, "until_started"),
        ({"takes_context": True}, InvalidTask, "context"),
        ({"priority": 1000}, InvalidTask, "priority"),
        ({"queue": "orders"}, TypeError, "queue"),
    ],
)
def test_invalid_option_raises_at_task_definition(options, error, match):
    with pytest.raises(error, match=match):
        locked_task(**options)(return_argument)


def test_positional_lock_name_is_rejected():
    with pytest.raises(TypeError, match="lock="):
        locked_task("order:{order_id}")


def test_task_survives_using_and_pickle():
    task = jobs.exclusive.using(queue_name="orders", priority=3)
    assert isinstance(task, Task)
    assert pickle.loads(pickle.dumps(task)) == task


def test_task_has_class_of_its_backend(monkeypatch):
    @dataclass(frozen=True, slots=True, kw_only=True)
    class CustomTask(Task):
        max_retries: int = 0

    monkeypatch.setattr(task_backends["default"], "task_class", CustomTask)
    task = locked_task(max_retries=3)(return_argument).using(priority=1)
    assert isinstance(task, CustomTask)
    assert (task.max_retries, task.enqueue(7).return_value) == (3, 7)


def test_default_lock_name_ignores_argument_syntax(job):
    with capture_locks() as acquired:
        jobs.default_name.enqueue(job.key, 7)
        jobs.default_name.call(number=7, key=job.key)
        jobs.default_name.enqueue(job.key, "7")
    assert acquired.count(acquired[0]) == 3


@pytest.mark.parametrize("method", ["enqueue", "call"])
def test_inline_call_waits_for_busy_lock(job, in_thread, method):
    with hold_in_thread(job.key):
        future = in_thread(getattr(jobs.exclusive, method), job.key)
        wait_until(lambda: get_queue_length(job.key))
        assert job.runs == 0
    future.result(30)
    assert job.runs == 1


def test_immediate_backend_reports_busy_lock(job):
    with hold_in_thread(job.key):
        assert jobs.raising.enqueue(job.key).errors[0].exception_class is LockBusy
        assert jobs.skipping.enqueue(job.key).return_value is None


def test_immediate_backend_applies_once_and_atomic(job, product):
    assert [jobs.sell_once.enqueue(job.key, product.pk).return_value for _ in range(2)] == [1, 1]
    assert jobs.sell_and_fail.enqueue(job.key, product.pk).status == "FAILED"
    product.refresh_from_db()
    assert product.stock == 9


def test_coroutine_runs_from_async_code(job, product):
    assert asyncio.run(jobs.count_products.aenqueue(job.key)).return_value == 1
    assert asyncio.run(jobs.count_products.acall(job.key)) == 1


def test_dummy_backend_stores_plain_arguments(job, dummy):
    result = jobs.exclusive.using(backend="dummy").enqueue(job.key, duration=0)
    assert (result.status, result.args, result.kwargs) == ("READY", [job.key], {"duration": 0})
    assert (len(dummy.results), job.runs) == (1, 0)


def test_claim_ends_with_direct_call_or_purged_message(job, dummy):
    task = jobs.until_finished.using(backend="dummy")
    first = task.enqueue(job.key)
    assert task.enqueue(key=job.key, duration=1).id == first.id
    dummy.clear()
    second = task.enqueue(job.key)
    assert [claim.task_id for claim in list_claims()] == [second.id] != [first.id]
    assert task.call(*second.args, **second.kwargs) == 1
    assert list_claims() == []


def test_duplicate_is_dropped_if_backend_stores_no_results(job, dummy, monkeypatch):
    monkeypatch.delattr(DummyBackend, "get_result")
    task = jobs.until_started.using(backend="dummy")
    assert task.enqueue(job.key).id == task.enqueue(job.key).id
    assert len(dummy.results) == 1


def test_deferral_enqueues_new_message_with_same_options(job, dummy):
    result = jobs.until_started.using(backend="dummy", queue_name="a", priority=2).enqueue(job.key)
    with hold_in_thread(job.key), pytest.raises(TaskDeferred):
        deliver_message(result)
    _, successor = dummy.results
    assert (successor.task.queue_name, successor.task.priority) == ("a", 2)
    assert [claim.task_id for claim in list_claims()] == [successor.id]
    assert deliver_message(successor) == 1


def test_task_waits_if_backend_cannot_defer(job, dummy, monkeypatch, in_thread, caplog):
    monkeypatch.setattr(DummyBackend, "supports_defer", False)
    caplog.set_level("DEBUG", "distlock")
    with hold_in_thread(job.key):
        future = in_thread(deliver_message, jobs.exclusive.using(backend="dummy").enqueue(job.key))
        wait_until(lambda: "waits in its worker" in caplog.text)
    assert future.result(30) == 1


@pytest.mark.parametrize("alias", ["default", "dummy"])
def test_enqueue_on_commit_stores_nothing_without_workers(job, dummy, alias):
    with transaction.atomic():
        jobs.exclusive.using(backend=alias).enqueue_on_commit(job.key)
        assert job.runs == len(dummy.results) == OutboxMessage.objects.count() == 0
    assert job.runs + len(dummy.results) == 1


def test_database_backend_enqueues_in_callers_transaction(job):
    with transaction.atomic():
        jobs.exclusive.using(backend="database").enqueue_on_commit(job.key)
        assert (DBTaskResult.objects.count(), OutboxMessage.objects.count()) == (1, 0)


def test_outbox_keeps_options_and_drops_duplicates(job):
    run_after = timezone.now() + timedelta(hours=1)
    task = jobs.until_started.using(
        backend="database", queue_name="a", priority=2, run_after=run_after
    )
    with transaction.atomic():
        task.enqueue_on_commit(job.key)
        task.enqueue_on_commit(job.key)
        with pytest.raises(TypeError, match="Unsupported type"):
            task.enqueue_on_commit(object())
        assert list_claims() == []
    assert DBTaskResult.objects.get().task == task


@pytest.mark.django_db(transaction=True, databases="__all__")
def test_dispatch_command_sends_stored_message(job, monkeypatch):
    def reject_message(*args):
        raise BrokerUnavailable

    with monkeypatch.context() as patches, transaction.atomic():
        patches.setattr(BackendBroker, "publish", reject_message)
        jobs.until_started.using(backend="database").enqueue_on_commit(job.key)
    OutboxMessage.objects.update(due_at=0)
    assert not DBTaskResult.objects.exists()
    call_command("distlock", "dispatch", stdout=StringIO())
    assert (DBTaskResult.objects.count(), OutboxMessage.objects.count()) == (1, 0)


def test_rolled_back_message_does_not_block_unique_task(job):
    task = jobs.until_started.using(backend="database")
    with transaction.atomic():
        task.enqueue(job.key)
        transaction.set_rollback(True)
    assert task.enqueue(job.key).id == str(DBTaskResult.objects.get().pk)


def test_process_that_is_no_worker_starts_no_poller(job):
    jobs.exclusive.enqueue(job.key)
    assert _workers._started_pid is None
