"""Keeps async callers from blocking their event loop, and from deadlocking with sync callers."""

import asyncio
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from contextvars import Context
from weakref import WeakKeyDictionary

from asgiref.sync import sync_to_async

#: Limits event loop latency: each call runs for about 0.1 ms before its first suspension.
CALLS_PER_ITERATION = 16

#: The futures of throttled calls, for each event loop on which `_resume_calls` is scheduled.
_throttled: WeakKeyDictionary[asyncio.AbstractEventLoop, deque[asyncio.Future[None]]] = (
    WeakKeyDictionary()
)


def throttle_call() -> asyncio.Future[None] | None:
    """Return a future that delays the call in FIFO order, or `None` if no other call is recent."""
    loop = asyncio.get_running_loop()
    if (futures := _throttled.get(loop)) is None:
        futures = _throttled[loop] = deque()
        loop.call_soon(_resume_calls, loop, futures, context=Context())
        return None
    futures.append(future := loop.create_future())
    return future


def _resume_calls(loop: asyncio.AbstractEventLoop, futures: deque[asyncio.Future[None]]) -> None:
    if not futures:
        del _throttled[loop]
        return
    for _ in range(min(len(futures), CALLS_PER_ITERATION)):
        if not (future := futures.popleft()).cancelled():
            future.set_result(None)
    loop.call_soon(_resume_calls, loop, futures)


async def try_acquire_and_run(
    acquire: Callable[[], Awaitable[None]],
    is_granted: Callable[[], bool],
    function: Callable[[], None],
    thread_timeout: float,
) -> bool:
    """Await `acquire`, then call `function` through `sync_to_async`. Return whether it ran.

    The thread of `sync_to_async` may be blocked on the same lock. So the attempt is cancelled if
    `function` has not started within one to two times `thread_timeout` of the grant. `is_granted`
    is polled because `acquire` itself may need that thread after the grant.
    """
    loop, claim, has_expired = asyncio.get_running_loop(), threading.Lock(), False
    timer: asyncio.TimerHandle

    def run_function() -> None:
        if claim.acquire(blocking=False):
            function()

    def check_progress(was_granted: bool) -> None:
        nonlocal timer, has_expired
        if not was_granted:
            timer = loop.call_later(thread_timeout, check_progress, is_granted())
        elif claim.acquire(blocking=False):
            has_expired = True
            timeout.reschedule(loop.time())

    timer = loop.call_later(thread_timeout, check_progress, False)
    try:
        async with asyncio.timeout(None) as timeout:
            await acquire()
            await sync_to_async(run_function)()
    except TimeoutError:
        if not has_expired:
            raise
    finally:
        timer.cancel()
    return not has_expired
