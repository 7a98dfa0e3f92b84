"""Only the owner may re-enter: a false match breaks exclusion, and a missed match deadlocks."""

import asyncio
import contextvars
import gc
import os
import time
import warnings

import pytest
from asgiref.sync import async_to_sync, sync_to_async

from distlock import Lock, LockLost, list_locks
from distlock._holds import scope
from scripts.lib.waiting import wait_until
from tests.support.locks import find_lock, is_held
from tests.support.threads import start_thread

LOCK = Lock("a", using=None)


def can_enter():
    if hold := LOCK.try_acquire():
        hold.release()
    return bool(hold)


async def acan_enter():
    if hold := await LOCK.atry_acquire():
        await hold.arelease()
    return bool(hold)


async def can_enter_through_adapters():
    return await sync_to_async(async_to_sync(acan_enter))()


def test_thread_ownership_propagates_through_asgiref_adapters():
    async def can_enter_from_thread():
        return await sync_to_async(can_enter, thread_sensitive=False)()

    with LOCK:
        assert async_to_sync(acan_enter)()
        assert async_to_sync(can_enter_from_thread)()
        assert async_to_sync(can_enter_through_adapters)()


def test_task_ownership_propagates_through_asgiref_adapters():
    async def main():
        async with LOCK:
            return await sync_to_async(can_enter)(), await can_enter_through_adapters()

    assert asyncio.run(main()) == (True, True)


def test_spawned_thread_with_a_copied_context_is_another_owner():
    with LOCK:
        assert not start_thread(contextvars.copy_context().run, can_enter).result(30)


@pytest.mark.parametrize(
    "run_main", [lambda main: asyncio.run(main()), lambda m: async_to_sync(m)()]
)
def test_spawned_task_is_another_owner_through_asgiref_adapters(run_main):
    async def main():
        async with LOCK:
            return await asyncio.gather(
                acan_enter(), sync_to_async(can_enter)(), can_enter_through_adapters()
            )

    assert run_main(main) == [False, False, False]


def test_tasks_that_share_a_sync_thread_are_distinct_owners():
    async def main():
        hold = await asyncio.create_task(sync_to_async(LOCK.acquire)())
        try:
            return await sync_to_async(can_enter)()
        finally:
            await hold.arelease()

    assert not asyncio.run(main())


def test_shared_lock_object_releases_only_the_caller_hold():
    lock = Lock("a", shared=True)

    with lock as own_hold:
        other_hold = start_thread(lock.__enter__).result(30)
    assert [holder.fence for holder in find_lock("a").holders] == [other_hold.fence]
    assert own_hold.fence != other_hold.fence
    other_hold.release()


def test_early_inner_release_does_not_release_the_outer_hold():
    with LOCK:
        with LOCK as inner:
            inner.release()
        assert is_held("a")
    assert not is_held("a")


def test_unreferenced_hold_is_retained_while_its_thread_runs():
    def acquire_and_discard():
        LOCK.acquire()
        gc.collect()
        return is_held("a")

    assert start_thread(acquire_and_discard).result(30)
    wait_until(lambda: not list_locks(), timeout=10, description="the release at the thread's end")


def test_unreferenced_hold_is_released_when_its_task_ends():
    async def acquire_and_discard():
        await LOCK.aacquire()

    asyncio.run(acquire_and_discard())
    wait_until(lambda: (gc.collect(), not list_locks())[1], timeout=10)


def test_referenced_hold_outlives_its_owner():
    hold = start_thread(LOCK.acquire).result(30)
    gc.collect()
    assert is_held("a")
    hold.release()
    assert not is_held("a")


def test_holds_released_out_of_order_do_not_accumulate():
    previous = Lock("0").acquire()
    for index in range(1, 100):
        hold = Lock(str(index)).acquire()
        previous.release()
        previous = hold
    assert len(scope.get_holds()) < 20
    previous.release()


def _fork_inside_a_lock():
    with LOCK as hold:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child_pid = os.fork()
        if not child_pid:
            with pytest.raises(LockLost, match="parent process"):
                hold.check()
            with Lock("b", lease=0.6):  # exit raises `LockLost` unless the child has a renewer
                time.sleep(0.8)
            is_excluded = not can_enter()
        else:
            status = os.waitpid(child_pid, 0)[1]
            return status, is_held("a")
    os._exit(0 if is_excluded else 1)


def test_forked_child_neither_shares_nor_releases_the_parent_lock(spawn):
    assert spawn(_fork_inside_a_lock).result() == (0, True)
