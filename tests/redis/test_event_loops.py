"""An event loop reads Redis's replies itself. Each reply must reach the task that requested it."""

import asyncio
import gc
import socket
import time

import pytest
import uvloop

from distlock import Lock
from distlock._conf.process import get_process
from distlock._core.scripts import ACQUIRE
from distlock._redis.pipeline import BATCH_SIZE
from distlock._redis.server import TIMEOUT
from scripts.lib.waiting import wait_until
from tests.support.locks import count_script_calls, find_lock, hold_in_thread, is_held

pytestmark = pytest.mark.usefixtures("warm_proxy")


async def hold_lock(name):
    async with Lock(name, lease=600):
        await asyncio.sleep(30)


async def get_fence_if_free(name):
    if hold := await Lock(name).atry_acquire():
        assert [holder.fence for holder in find_lock(name).holders] == [hold.fence]
        await hold.arelease()
        return hold.fence
    return None


def test_cancellation_between_send_and_read_leaves_no_unread_reply(proxy):
    async def cancel_then_try_acquire():
        proxy.delay = 0.5
        task = asyncio.create_task(hold_lock("a"))
        # Wait on a thread, so that the loop keeps running.
        await asyncio.to_thread(wait_until, lambda: count_script_calls(proxy, ACQUIRE) >= 2)
        task.cancel()
        await asyncio.wait([task])
        proxy.delay = 0
        return await Lock("busy").atry_acquire()

    with hold_in_thread("busy"):
        # The unread reply was a grant, which must not answer this request.
        assert asyncio.run(cancel_then_try_acquire()) is None
    wait_until(lambda: not is_held("a"))


def test_connection_is_blocking_again_after_uvloop_use(proxy):
    async def acquire_lock():
        async with Lock("a"):
            pass

    uvloop.run(acquire_lock())
    proxy.delay = 0.05
    with Lock("a"):
        assert count_script_calls(proxy, ACQUIRE) == 2


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_cancelled_task_reply_is_not_delivered_to_another_task(run):
    async def run_three_tasks():
        coroutines = hold_lock("a"), Lock("busy").atry_acquire(), get_fence_if_free("b")
        cancelled, *others = map(asyncio.create_task, coroutines)
        await asyncio.sleep(0)
        cancelled.cancel()
        return await asyncio.gather(*others)

    with hold_in_thread("busy"):
        busy_result, fence = run(run_three_tasks())
    assert (busy_result, bool(fence)) == (None, True)
    wait_until(lambda: not is_held("a"))


def assert_all_granted_concurrently(names):
    async def acquire_all():
        return await asyncio.gather(*(Lock(name).atry_acquire() for name in names))

    for name, hold in zip(names, asyncio.run(acquire_all()), strict=True):
        assert [holder.fence for holder in find_lock(name).holders] == [hold.fence]
        hold.release()


def test_all_tasks_get_replies_after_connection_failure(proxy):
    proxy.drop_next_reply()
    assert_all_granted_concurrently([f"name {n}" for n in range(40)])
    assert proxy.dropped == 1


def test_burst_larger_than_socket_buffer_is_sent_completely():
    [connection] = idle = get_process().runtime.router.servers[0]._idle
    connection._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)
    assert_all_granted_concurrently([f"{n}" + "\N{LOCK}" * 4000 for n in range(16)])
    assert connection in idle


def test_blocked_event_loop_does_not_cause_redis_timeout(proxy):
    async def acquire_lock(name):
        async with Lock(name, wait=0):
            return name

    async def block_loop():
        wait_until(lambda: count_script_calls(proxy, ACQUIRE) > len(names) - BATCH_SIZE)
        time.sleep(TIMEOUT + 0.2)

    async def acquire_during_blocked_loop():
        return await asyncio.gather(*map(acquire_lock, names), block_loop())

    names = [str(n) for n in range(1200)]  # more replies than one `recv()` returns
    assert asyncio.run(acquire_during_blocked_loop())[:-1] == names


def test_closing_loop_with_pending_task_closes_its_connection(proxy):
    loop = asyncio.new_event_loop()
    loop.set_exception_handler(lambda loop, context: None)  # "Task was destroyed"
    # The warm-up may have opened a second connection, and the loop may borrow either.
    links = [link for link in proxy._links if not link.subscribed]
    task = loop.create_task(Lock("a", lease=600).aacquire())
    loop.stop()
    loop.run_forever()  # runs one iteration
    loop.close()
    del loop, task
    gc.collect()
    wait_until(lambda: any(link not in proxy._links for link in links))
    wait_until(lambda: not is_held("a"))
