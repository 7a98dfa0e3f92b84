"""Sleep and wake-up primitives, the only difference between sync and async callers.

The lock's logic is written once, as coroutines that await a `Wakeup`. A `ThreadWakeup` blocks
instead of suspending, so `run_blocking` completes such a coroutine without an event loop.
"""

import asyncio
import os
import socket
import sys
import threading
from collections import deque
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import Context
from typing import Any, ClassVar, Protocol
from weakref import ref

from .clock import monotonic

MAX_WAIT = 60.0
#: Seconds. A `TaskWakeup` timeout is rounded up to a multiple of this value.
TIMER_RESOLUTION = 0.01


class Wakeup(Protocol):
    """An auto-reset event. Any thread may call `set()`, and `wait()` may return early."""

    blocking: ClassVar[bool]

    def set(self) -> None: ...

    async def wait(self, seconds: float) -> None: ...


def run_blocking[T](coroutine: Coroutine[Any, Any, T]) -> T:
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value  # type: ignore[no-any-return]
    raise RuntimeError(f"{coroutine!r} suspended inside run_blocking().")


class ThreadWakeup:
    blocking: ClassVar[bool] = True
    __slots__ = ("_mutex",)

    def __init__(self) -> None:
        self._mutex = threading.Lock()
        self._mutex.acquire()

    def set(self) -> None:
        try:
            if self._mutex.locked():
                self._mutex.release()
        except RuntimeError:  # another thread released `_mutex` after the check
            pass

    def sleep(self, seconds: float) -> None:
        self._mutex.acquire(True, min(max(seconds, 0), MAX_WAIT))

    async def wait(self, seconds: float) -> None:
        self.sleep(seconds)


class _SocketWakeup(ThreadWakeup):
    """Blocks on a socket, which adds no entry to CPython's table of threads waiting for a lock."""

    __slots__ = ("_receiver", "_sender")

    def __init__(self) -> None:
        self._receiver, self._sender = socket.socketpair()
        self._sender.setblocking(False)

    def set(self) -> None:
        with suppress(BlockingIOError):  # the buffer is full, so a wake-up is already pending
            self._sender.send(b".")

    def sleep(self, seconds: float) -> None:
        self._receiver.settimeout(max(seconds, 0))
        with suppress(TimeoutError, BlockingIOError):
            self._receiver.recv(4096)


def is_uwsgi_master() -> bool:
    """Return whether this process is a uWSGI master, which may fork without Python's hooks."""
    uwsgi = sys.modules.get("uwsgi")
    return bool(uwsgi and uwsgi.masterpid() == os.getpid())


def create_idle_wakeup() -> ThreadWakeup:
    """Return a wakeup for a background thread that may be asleep during a fork.

    A thread that waits for a `threading.Lock` is listed in a table that points into its stack.
    Without fork hooks, a uWSGI worker inherits the table, reuses the stack, and crashes.
    """
    return _SocketWakeup() if is_uwsgi_master() else ThreadWakeup()


class _LoopScheduler:
    """Batches a loop's cross-thread callbacks and timers, each costlier than a Redis request."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        # A weak reference, because under WSGI each async request creates a new loop.
        self.loop = ref(loop, _schedulers.pop)
        self.pending: deque[TaskWakeup] = deque()
        self.is_scheduled = False
        self.timers: dict[int, set[TaskWakeup]] = {}

    def wake_pending(self) -> None:
        self.is_scheduled = False
        while self.pending:
            self.pending.popleft().wake()

    def fire_timer(self, tick: int) -> None:
        for wakeup in self.timers.pop(tick):
            wakeup.wake()


_schedulers: dict[ref[asyncio.AbstractEventLoop], _LoopScheduler] = {}


class TaskWakeup:
    blocking: ClassVar[bool] = False
    __slots__ = ("_future", "_is_set", "_scheduler")

    def __init__(self) -> None:
        loop = asyncio.get_running_loop()
        if (scheduler := _schedulers.get(ref(loop))) is None:
            scheduler = _LoopScheduler(loop)
            _schedulers[scheduler.loop] = scheduler
        self._scheduler = scheduler
        self._future: asyncio.Future[None] | None = None
        self._is_set = False

    def set(self) -> None:
        scheduler = self._scheduler
        scheduler.pending.append(self)
        if not scheduler.is_scheduled and (loop := scheduler.loop()):
            scheduler.is_scheduled = True
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(scheduler.wake_pending)

    def wake(self) -> None:
        self._is_set = True
        if (future := self._future) and not future.done():
            future.set_result(None)

    async def wait(self, seconds: float) -> None:
        if not self._is_set:
            now, scheduler, loop = monotonic(), self._scheduler, asyncio.get_running_loop()
            tick = int((now + min(seconds, MAX_WAIT)) / TIMER_RESOLUTION) + 1
            if (timer := scheduler.timers.get(tick)) is None:
                timer = scheduler.timers[tick] = set()
                # The caller's context would keep its holds alive until the timer fires.
                loop.call_later(
                    tick * TIMER_RESOLUTION - now, scheduler.fire_timer, tick, context=Context()
                )
            timer.add(self)
            self._future = loop.create_future()
            try:
                await self._future
            finally:
                timer.discard(self)
                self._future = None
        self._is_set = False
