"""Async callers share batches, and block neither their event loop nor sync callers."""

import asyncio
from functools import partial
from itertools import pairwise

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction

from distlock import Lock, batched, signals
from distlock._batching import async_calls, batched_call
from tests.batching.shop import batches, count_queued_calls, create_seller, get_buyers, sell_item
from tests.batching.tasks import await_condition, enqueue_tasks, run_async
from tests.support.databases import run_query
from tests.support.locks import get_queue_length, hold_in_thread, is_held
from tests.support.threads import start_thread

pytestmark = pytest.mark.django_db(transaction=True)


def test_tasks_and_threads_share_batch():
    async def main():
        thread = asyncio.to_thread(sell_item, 1, "b")
        tasks = await enqueue_tasks(sell_item.acall(1, "a"), thread, sell_item.acall(1, "c"))
        return await asyncio.gather(*tasks)

    assert run_async(main) == list("ABC")
    assert batches == [list("abc")]


def test_async_call_joins_caller_transaction():
    with pytest.raises(KeyError), transaction.atomic():
        assert async_to_sync(sell_item.acall)(1, "a") == "A"
        assert is_held("item:1")
        raise KeyError
    assert get_buyers() == "" and not is_held("item:1")


def acquire_plain_lock():
    with Lock("item:1", wait=30):
        return "B"


@pytest.mark.parametrize("has_receiver", [False, True])
@pytest.mark.parametrize(
    "sync_call",
    [partial(sell_item, 1, "b"), partial(create_seller(max_size=7), 1, "b"), acquire_plain_lock],
    ids=["same queue", "other queue", "plain lock"],
)
def test_sync_caller_on_leader_thread_does_not_deadlock(sync_call, has_receiver, monkeypatch):
    monkeypatch.setattr(batched_call, "THREAD_TIMEOUT", 0.02)

    def receive_signal(**kwargs):
        """Do nothing. A sync receiver makes the acquisition require the sync thread."""

    async def main():
        with hold_in_thread("item:1"):
            if has_receiver:
                signals.lock_acquired.connect(receive_signal)
            leader = asyncio.create_task(sell_item.acall(1, "a"))
            await await_condition(lambda: get_queue_length("item:1") == 1)
            other = asyncio.create_task(sync_to_async(sync_call)())
            await await_condition(lambda: 2 in (count_queued_calls(), get_queue_length("item:1")))
        return await asyncio.gather(leader, other)

    try:
        assert run_async(main) == ["A", "B"]
    finally:
        signals.lock_acquired.disconnect(receive_signal)
    assert get_buyers().count("a") == 1


@pytest.mark.postgres
def test_leader_runs_unbatched_after_session_change_during_wait():
    def get_session_tenant():
        return run_query("SELECT current_setting('app.tenant', true)")

    async def main():
        with hold_in_thread("item:1"):
            leader = asyncio.create_task(sell_item.acall(1, "a"))
            await await_condition(count_queued_calls)
            follower = start_thread(sell_item, 1, get_session_tenant)
            await await_condition(lambda: count_queued_calls() == 2)
            await sync_to_async(run_query)("SET app.tenant = 'x'")
        return await leader, await asyncio.wrap_future(follower)

    assert run_async(main) == ("A", None)


def test_concurrent_calls_start_in_order_across_loop_iterations(monkeypatch):
    items, started_counts, started = [], [0], []
    get_result = batched_call.BatchedCall.get_result
    monkeypatch.setattr(
        batched_call.BatchedCall, "get_result", lambda *args: started.append(1) or get_result(*args)
    )

    @batched(wait=30)
    def append_items(batch_items):
        items.extend(batch_items)
        return batch_items

    async def main():
        tasks = [asyncio.create_task(append_items.acall(index)) for index in range(100)]
        await asyncio.sleep(0)
        tasks.pop().cancel()
        while len(started) < len(tasks):
            started_counts.append(len(started))
            await asyncio.sleep(0)
        started_counts.append(len(started))
        return await asyncio.gather(*tasks)

    assert run_async(main) == items == list(range(99))
    increments = [after - before for before, after in pairwise(started_counts)]
    assert max(increments) <= async_calls.CALLS_PER_ITERATION
