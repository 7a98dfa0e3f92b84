"""A busy task is deferred with all its options, unless `lock_on_busy` is "skip" or "raise"."""

from datetime import UTC, datetime, timedelta
from itertools import pairwise

import pytest
from celery import chain, chord, group
from django.db import transaction

from distlock import LockBusy, force_release
from distlock.models import Fence
from scripts.lib.proxy import FaultProxy
from scripts.lib.waiting import wait_until
from tests.celery import app as tasks
from tests.celery.conftest import start_worker
from tests.support.locks import find_lock, hold_in_thread
from tests.testapp.models import Item

pytestmark = pytest.mark.usefixtures("prefork_worker")


def test_deferral_preserves_message_options_and_retry_count(job):
    expires = datetime.now(UTC) + timedelta(hours=1)
    with hold_in_thread(job.key):
        result = tasks.describe_request.apply_async(
            (job.key,),
            queue="other",
            priority=3,
            time_limit=50,
            soft_time_limit=40,
            expires=expires,
            headers={"tenant": "acme"},
        )
        job.wait_for_messages(6)  # more than max_retries
    assert result.get(30) == {
        "id": result.id,
        "retries": 0,
        "queue": "other",
        "priority": 3,
        "timelimit": [50, 40],
        "expires": expires.isoformat(),
        "tenant": "acme",
    }


def test_deferral_preserves_masked_arguments_serializer_and_compression(job):
    options = {"argsrepr": "(key)", "kwargsrepr": "{***}", "serializer": "literal"}
    with hold_in_thread(job.key):
        result = tasks.get_masked_request.apply_async(
            (job.key,), {"password": {"hunter2"}}, compression="zlib", **options
        )
        job.wait_for_messages(3)
    assert result.get(30) == ["(key)", "{***}", None, "application/x-gzip", "{'hunter2'}"]


def test_locked_errback_runs(job):
    tasks.exclusive.apply_async((job.key,), {"fail": True}, link_error=tasks.record_error.s())
    assert wait_until(lambda: job.read_list("calls")) == ["ValueError"]


def test_deferred_tasks_use_no_worker_slot(job):
    with hold_in_thread(job.key):
        results = [tasks.exclusive.delay(job.key) for _ in range(12)]
        assert tasks.exclusive.delay(f"{job.key}:other", "ran").get(30) == "ran"
    for result in results:
        result.get(30)


def test_deferral_does_not_trigger_autoretry(job):
    with hold_in_thread(job.key):
        result = tasks.autoretry_all.delay(job.key, "done")
        job.wait_for_messages(3)
    assert result.get(30) == "done"


def test_skip_returns_none_and_chain_continues(job):
    steps = tasks.skipping.si(job.key, "ran") | tasks.record_call.s(key=job.key)
    with hold_in_thread(job.key):
        result = steps.delay()
        result.get(30)
    assert (result.parent.get(30), job.runs, job.read_list("calls")) == (None, 0, ["called"])


@pytest.mark.parametrize("task", [tasks.raising, tasks.short_max_defer], ids=lambda task: task.name)
def test_raise_and_max_defer_fail_with_lock_busy(job, task):
    with hold_in_thread(job.key), pytest.raises(LockBusy, match=job.key):
        task.delay(job.key).get(30)
    assert job.runs == 0
    assert (job.message_count > 1) == (task is tasks.short_max_defer)


def test_busy_inner_lock_fails_task(job):
    with hold_in_thread(f"{job.key}:inner"), pytest.raises(LockBusy, match="inner"):
        tasks.acquire_inner_lock.delay(job.key).get(30)
    assert job.runs == 1


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_fence_blocked_by_open_transaction_defers_task(job):
    item = Item.objects.create()
    tasks.increment_stock.delay(job.key, item.pk).get(30)
    with transaction.atomic():
        list(Fence.objects.select_for_update())
        result = tasks.increment_stock.delay(job.key, item.pk)
        job.wait_for_messages(3)
    result.get(30)
    assert Item.objects.get().stock == 2


def test_retry_blocked_by_own_run_is_not_skipped(job):
    assert tasks.skipping_retry.delay(job.key, hold_seconds=0.3).get(30) == "retried"
    assert job.max_concurrency == 1


def test_redelivery_blocked_by_killed_run_is_not_skipped(job):
    result = tasks.redelivered.delay(job.key, "done", gated=True)
    job.wait_for_runs(1)
    [killed_holder] = find_lock(job.key).holders
    job.kill_run()
    job.wait_for_messages(3)  # sent, redelivered, deferred
    force_release(job.key, killed_holder.fence)  # instead of waiting for the lease to expire
    job.wait_for_runs(2)
    job.open_gate()
    assert result.get(30) == "done"


def test_redis_outage_defers_task_with_skip_policy(job, redis_server):
    with FaultProxy(redis_server.port) as proxy:
        proxy_env = {"TEST_REDIS_URL": proxy.get_url(db=0).removesuffix("/0")}
        with start_worker("solo", job.key, env=proxy_env):
            with proxy.drop_traffic():
                result = tasks.skipping.apply_async((job.key, "done"), queue=job.key)
                job.wait_for_messages(2)
                assert job.runs == 0
            assert result.get(30) == "done"


def test_deferral_preserves_remaining_chain(job):
    with hold_in_thread(job.key):
        steps = chain(
            tasks.add_values.s(1, 2, job.key), *[tasks.add_values.s(10, job.key) for _ in range(3)]
        )
        results = [steps.clone().delay() for _ in range(3)]
        job.wait_for_messages(6)
    assert [result.get(30) for result in results] == [33] * 3
    assert (job.runs, job.max_concurrency) == (12, 1)


def test_contended_chord_preserves_result_order(job):
    with hold_in_thread(job.key):
        members = group(tasks.add_values.s(number, 0, job.key) for number in range(8))
        result = chord(members, tasks.add_values.s([99], job.key)).delay()
        job.wait_for_messages(16)
    assert result.get(30) == [*range(8), 99]
    assert job.max_concurrency == 1


def test_callbacks_and_errbacks_run_once_after_deferrals(job):
    callback = tasks.record_call.si(key=job.key)
    with hold_in_thread(job.key):
        tasks.exclusive.apply_async((job.key,), link=callback)
        tasks.exclusive.apply_async((job.key,), {"fail": True}, link_error=callback)
        job.wait_for_messages(6)
        assert job.read_list("calls") == []
    wait_until(lambda: len(job.read_list("calls")) >= 2)
    assert (job.runs, len(job.read_list("calls"))) == (2, 2)


@pytest.mark.timeout(300)
@pytest.mark.slow
def test_high_contention_bounds_message_count_and_idle_time(job):
    with hold_in_thread(job.key):
        for _ in range(500):
            tasks.record_run_times.delay(job.key, 0.005)
        job.wait_for_messages(501)
    for run_count in range(25, 501, 25):  # the timeout applies to each 25 runs
        job.wait_for_runs(run_count)
    wait_until(lambda: len(job.read_list("times")) == 500)

    times = [tuple(map(float, entry.split())) for entry in job.read_list("times")]
    max_gap = max(started_at - ended_at for (_, ended_at), (started_at, _) in pairwise(times))
    print(f"{job.message_count} messages, {times[-1][1] - times[0][0]:.1f} s, gap {max_gap:.2f} s")
    assert job.max_concurrency == 1
    assert job.message_count < 500 * 12
    assert max_gap < 5
