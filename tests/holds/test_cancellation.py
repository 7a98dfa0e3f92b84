"""Cancellation of a task at any `await` must undo its Redis requests."""

import asyncio
import gc
import itertools
import threading
import weakref
from functools import partial

import pytest

from distlock import Lock, list_locks, signals
from distlock._conf.process import get_process
from scripts.lib.waiting import wait_until
from tests.support.locks import get_queue_length


class CancellingAwaitable:
    """Awaits `coroutine`, and cancels the task at suspension number `suspension_index`."""

    def __init__(self, coroutine, suspension_index, cancel_after_reply):
        self.coroutine, self.suspension_index, self.cancel_after_reply = (
            coroutine,
            suspension_index,
            cancel_after_reply,
        )

    def __await__(self):
        iterator, task = self.coroutine.__await__(), asyncio.current_task()
        resume = iterator.__next__
        for index in itertools.count():
            try:
                awaited = resume()
            except StopIteration:
                return False
            except asyncio.CancelledError:
                task.uncancel()
                return True
            if index == self.suspension_index:
                if self.cancel_after_reply and awaited:
                    awaited.add_done_callback(lambda _: task.cancel())
                else:
                    task.cancel()
            try:
                yield awaited
                resume = iterator.__next__
            except asyncio.CancelledError as error:
                resume = partial(iterator.throw, error)


@pytest.fixture(params=[False, True], ids=["", "receivers"])
def receivers(request):
    """Connect async receivers, which add suspension points."""

    async def receive_signal(**kwargs):
        await asyncio.sleep(0)

    connected_signals = [signals.lock_acquired, signals.lock_released] if request.param else []
    for signal in connected_signals:
        signal.connect(receive_signal)
    yield
    for signal in connected_signals:
        signal.disconnect(receive_signal)


@pytest.mark.parametrize(
    "cancel_after_reply", [False, True], ids=["before_the_reply", "after_the_reply"]
)
@pytest.mark.parametrize("is_contended", [False, True], ids=["free", "contended"])
def test_cancellation_at_any_suspension_leaks_no_lock(cancel_after_reply, is_contended, receivers):
    attempts = get_process().runtime.renewer.attempts
    initial_attempts = set(attempts)

    async def hold_lock():
        async with Lock("a", "b", wait=30, lease=600):
            await asyncio.sleep(0)

    async def release_when_contended(hold, finished):
        while not finished.is_set() and not await asyncio.to_thread(get_queue_length, "b"):
            pass
        await hold.arelease()

    async def run_with_cancellation(suspension_index):
        finished = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            if is_contended:
                hold = await group.create_task(Lock("b").aacquire())
                group.create_task(release_when_contended(hold, finished))
            cancelled = await CancellingAwaitable(hold_lock(), suspension_index, cancel_after_reply)
            finished.set()
        return cancelled

    for suspension_index in itertools.count():
        cancelled = asyncio.run(run_with_cancellation(suspension_index))
        wait_until(
            lambda: set(attempts) <= initial_attempts,
            timeout=10,
            description="the end of all renewals",
        )
        assert list_locks() == []
        if not cancelled:
            break
    assert suspension_index >= 1


def test_async_waiters_use_no_thread_and_do_not_block_the_loop():
    async def acquire_and_record(order, index):
        async with Lock("a", wait=60):
            order.append(index)

    async def main():
        order = []
        async with asyncio.TaskGroup() as group, Lock("a"):
            thread_count = threading.active_count()
            for index in range(300):
                group.create_task(acquire_and_record(order, index))
            async with asyncio.timeout(30):
                while get_queue_length("a") < 300:
                    await asyncio.sleep(0.001)
            assert threading.active_count() <= thread_count
        return order

    assert asyncio.run(main()) == list(range(300))


def test_closed_event_loops_are_garbage_collected():
    async def hold_lock():
        async with Lock("a"):
            return weakref.ref(asyncio.get_running_loop())

    loops = [asyncio.run(hold_lock()) for _ in range(20)]
    wait_until(lambda: (gc.collect(), not any(loop() for loop in loops))[1], timeout=10)
