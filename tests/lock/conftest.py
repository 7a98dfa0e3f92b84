"""Runs each test through the sync and async interfaces, on one server and on a cluster."""

import asyncio
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import pytest

from distlock import LockError
from scripts.lib.cluster import Cluster
from scripts.lib.waiting import wait_until
from tests.support.locks import get_queue_length


class Owner:
    """Acquires locks on a dedicated thread or task. `start_*` methods return a `Future`."""

    def __init__(self):
        self.holds = []

    def acquire(self, lock):
        return self.start_acquiring(lock).result(30)

    def start_acquiring(self, lock):
        return self._track_hold(self.call_method(lock, "acquire"))

    def enqueue_waiter(self, lock, name=None):
        """Start acquiring `lock`, and return the `Future` once Redis has queued the waiter."""
        name = name or lock.names[0]
        initial_length = get_queue_length(name)
        future = self.start_acquiring(lock)
        wait_until(lambda: future.done() or get_queue_length(name) > initial_length)
        return future

    def try_acquire(self, lock):
        return self._track_hold(self.call_method(lock, "try_acquire")).result(30)

    def release(self, hold):
        self.call_method(hold, "release").result(30)

    def _track_hold(self, future):
        future.add_done_callback(lambda f: f.exception() or self.holds.append(f.result()))
        return future

    def close(self):
        for hold in filter(None, self.holds):
            with suppress(LockError):
                hold.release()


class ThreadOwner(Owner):
    def __init__(self, loop):
        super().__init__()
        self.executor = ThreadPoolExecutor(1)

    def call_method(self, target, method):
        return self.executor.submit(getattr(target, method))

    def run_locked(self, lock, block):
        def run_block():
            with lock as hold:
                return block(hold)

        return self.executor.submit(run_block).result(30)

    def close(self):
        super().close()
        self.executor.shutdown(wait=False)


class TaskOwner(Owner):
    def __init__(self, loop):
        super().__init__()
        self.loop, self.queue = loop, asyncio.Queue()
        self.task = asyncio.run_coroutine_threadsafe(self._process_queue(), loop)

    async def _process_queue(self):
        while True:
            operation, future = await self.queue.get()
            try:
                future.set_result(await operation())
            except Exception as error:
                future.set_exception(error)

    def _submit_operation(self, operation):
        future = Future()
        self.loop.call_soon_threadsafe(self.queue.put_nowait, (operation, future))
        return future

    def call_method(self, target, method):
        return self._submit_operation(getattr(target, f"a{method}"))

    def run_locked(self, lock, block):
        async def run_block():
            async with lock as hold:
                return await asyncio.to_thread(block, hold)

        return self._submit_operation(run_block).result(30)

    def close(self):
        super().close()
        self.task.cancel()


@pytest.fixture(scope="package")
def loop():
    started, stop = Future(), Future()

    async def main():
        started.set_result(asyncio.get_running_loop())
        await asyncio.wrap_future(stop)

    thread = threading.Thread(target=lambda: asyncio.run(main()), daemon=True)
    thread.start()
    yield started.result()
    stop.set_result(None)
    thread.join()


@pytest.fixture(scope="package")
def cluster():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture(params=["single", "cluster"])
def redis(request, settings, lock_redis):
    """Yield a client of the Redis server or cluster that stores the locks."""
    if request.param == "single":
        yield lock_redis
        return
    cluster = request.getfixturevalue("cluster")
    settings.DISTLOCK = cluster.get_settings()
    cluster.flush()
    with cluster.create_client() as client:
        yield client


@pytest.fixture(params=[ThreadOwner, TaskOwner], ids=["sync", "async"])
def create_owner(request, redis, loop):
    """Yield a factory that returns a new `Owner` for each call."""
    owners = []

    def create_owner():
        owners.append(request.param(loop))
        return owners[-1]

    yield create_owner
    for owner in owners:
        owner.close()
