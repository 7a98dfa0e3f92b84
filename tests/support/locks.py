"""Helpers that inspect and manipulate locks as another owner, through the public API."""

import asyncio
import threading
import time
from contextlib import contextmanager

from django.db import connections

from distlock import Lock, LockDeadlock, force_release, list_locks
from distlock.signals import lock_lost
from scripts.lib.waiting import wait_until
from tests.support.threads import start_thread


def acquire_once(name, **options):
    """Acquire and release the lock `name`, and return its fence."""
    with Lock(name, using=None, **options) as hold:
        return hold.fence


def acquire_once_in_task(name, **options):
    async def acquire_lock():
        async with Lock(name, using=None, **options) as hold:
            return hold.fence

    return asyncio.run(acquire_lock())


def is_held(name):
    """Return whether `try_acquire()` on `name` fails in another thread."""

    def probe_lock():
        if hold := Lock(name, using=None).try_acquire():
            hold.release()
        return hold is None

    return start_thread(probe_lock).result(30)


def find_lock(name):
    return next((lock for lock in list_locks() if lock.name == name), None)


def get_queue_length(name):
    lock = find_lock(name)
    return lock.waiters if lock else 0


@contextmanager
def hold_in_thread(*names):
    acquired, release_requested = threading.Event(), threading.Event()

    def hold_locks():
        with Lock(*names, using=None):
            acquired.set()
            release_requested.wait()

    holder = start_thread(hold_locks)
    try:
        wait_until(lambda: acquired.is_set() or holder.done())
        yield
    finally:
        release_requested.set()
        holder.result(30)


def revoke_lock(name):
    """Force-release this process's hold on `name`, and wait for the `lock_lost` signal."""
    signal_received = threading.Event()

    def record_signal(**kwargs):
        signal_received.set()

    lock_lost.connect(record_signal)
    try:
        [holder] = find_lock(name).holders
        assert force_release(name, holder.fence)
        assert signal_received.wait(30)
    finally:
        lock_lost.disconnect(record_signal)


def is_blocked_in_postgres():
    """Return whether any PostgreSQL session is waiting for a database lock."""
    with connections["default"].cursor() as cursor:
        cursor.execute("SELECT EXISTS (SELECT FROM pg_locks WHERE NOT granted)")
        return cursor.fetchone()[0]


def wait_until_blocked(process, name, using):
    """Wait until `process` has finished, or holds `name` and is blocked in database `using`."""

    def is_lock_holder():
        lock = find_lock(name)
        return lock and process.pid in [holder.pid for holder in lock.holders]

    wait_until(lambda: process.finished or is_lock_holder())
    if connections[using].vendor == "postgresql":
        # Poll from another thread, so that no extra query runs in the caller's transaction.
        start_thread(wait_until, lambda: process.finished or is_blocked_in_postgres()).result()
    else:
        # SQLite does not expose its waiters. Too short a sleep weakens a test but cannot fail it.
        time.sleep(0.2)


def count_script_calls(proxy, script):
    """Return the number of calls to `script` that the `FaultProxy` has recorded."""
    return sum(request[1:2] == [script.sha] for request in proxy.requests)


def create_deadlock(name, other_name):
    """Acquire both names in opposite orders in two threads, and return the `LockDeadlock` count."""
    barrier = threading.Barrier(2, timeout=30)

    def acquire_in_order(first, second):
        with Lock(first, using=None):
            barrier.wait()
            acquire_once(second, wait=30)

    futures = [
        start_thread(acquire_in_order, name, other_name),
        start_thread(acquire_in_order, other_name, name),
    ]
    errors = [future.exception(60) for future in futures]
    assert all(error is None or isinstance(error, LockDeadlock) for error in errors)
    return sum(map(bool, errors))
