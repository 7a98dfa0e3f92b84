"""Runs a batch on a new thread, which is the only way to exclude its caller's thread-locals.

A pooled thread would keep the thread-locals of an earlier batch. `threading.Thread` takes 2.5 times
as long to start as `_thread`, and tracing libraries patch it to propagate the caller's context.
"""

import _thread
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

from distlock._redis.wakeups import MAX_WAIT, ThreadWakeup


def run_in_new_thread(function: Callable[[], object], on_interrupt: Callable[[], object]) -> None:
    """Call `function` in a new thread with an empty context, and propagate its exception.

    Always wait for `function` to return, since `function` uses the calling thread's connections.
    """
    claim, wakeup = threading.Lock(), ThreadWakeup()
    outcomes: list[BaseException | None] = []

    def run_function() -> None:
        if not claim.acquire(blocking=False):
            return
        try:
            if trace := threading.gettrace():  # for coverage tools and debuggers
                sys.settrace(trace)
            function()
        except BaseException as error:
            outcomes.append(error)
        else:
            outcomes.append(None)
        wakeup.set()

    try:
        _thread.start_new_thread(run_function, ())
        while not outcomes:
            wakeup.sleep(MAX_WAIT)
    except BaseException:
        # Acquiring `claim` prevents a thread that has not started from calling `function`.
        while not (outcomes or claim.acquire(blocking=False)):
            with suppress(BaseException):  # the first interrupt is raised below
                on_interrupt()
                wakeup.sleep(MAX_WAIT)
        raise
    if (failure := outcomes.pop()) is not None:
        raise failure
