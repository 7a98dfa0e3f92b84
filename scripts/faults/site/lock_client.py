"""A process that holds one lock, or waits for it, with the default settings."""

import signal
import sys
import threading
import time

from distlock import Lock, list_locks
from scripts.faults.site.models import Counter

LOCK_NAME = "scenario"


def hold_lock() -> None:
    """Hold the lock until SIGUSR1. If the lease is lost, `LockLost` terminates the process."""
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR1})
    with Lock(LOCK_NAME) as hold:
        print("holding", flush=True)
        signal.sigwait({signal.SIGUSR1})
        hold.check()
        print("releasing at", time.monotonic(), flush=True)
    print("released without error", flush=True)


def start_waiters(thread_count: int, existing_waiter_count: int) -> None:
    def acquire_without_timeout() -> None:
        with Lock(LOCK_NAME, wait=None):
            print("granted at", time.monotonic(), flush=True)

    for _ in range(thread_count):
        threading.Thread(target=acquire_without_timeout).start()
    while list_locks()[0].waiters < existing_waiter_count + thread_count:
        time.sleep(0.01)
    print("queued", flush=True)


def acquire_lock() -> None:
    """Acquire the lock with the default `wait`. `LockBusy` terminates the process."""
    with Lock(LOCK_NAME):
        print("granted at", time.monotonic(), flush=True)


def write_counter(should_block: bool) -> None:
    with Lock(LOCK_NAME, atomic=True, wait=None):
        Counter.objects.update_or_create(pk=1, defaults={"value": 0})
        print("written at", time.monotonic(), flush=True)
        if should_block:
            signal.pause()


def main() -> None:
    if sys.argv[1] == "hold":
        hold_lock()
    elif sys.argv[1] == "acquire":
        acquire_lock()
    elif sys.argv[1] == "write":
        write_counter(should_block="block" in sys.argv)
    else:
        start_waiters(*map(int, sys.argv[2:]))
