"""asyncio utilities: calls that may block, and steps that a cancellation must not interrupt."""

import asyncio
import types
from collections.abc import Callable, Coroutine, Generator
from typing import Any

from asgiref.sync import sync_to_async

from ._redis.wakeups import Wakeup

find_running_loop = asyncio._get_running_loop  # as get_running_loop, but returns None


async def run_in_thread[**P, T](
    wakeup_type: type[Wakeup], function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
) -> T:
    """Call the blocking `function` directly if `wakeup_type.blocking`, else in `sync_to_async`."""
    if wakeup_type.blocking:
        return function(*args, **kwargs)
    return await sync_to_async(function)(*args, **kwargs)


@types.coroutine
def run_shielded[T](
    coroutine: Coroutine[Any, Any, T], on_cancel: Callable[[], object]
) -> Generator[Any, None, T]:
    """Await `coroutine` to completion, and call `on_cancel` for each cancellation meanwhile.

    `asyncio.shield` would run `coroutine` in a new task, which is another lock owner, and which
    `asyncio.run` also cancels at shutdown.
    """
    try:
        while True:
            try:
                future = coroutine.send(None)
            except StopIteration as finished:
                return finished.value  # type: ignore[no-any-return]
            while True:
                try:
                    # Unlike a direct await, wait() does not pass a cancellation on to `future`.
                    yield from (asyncio.wait([future]) if future else asyncio.sleep(0)).__await__()
                    break
                except asyncio.CancelledError:
                    on_cancel()
    finally:
        coroutine.close()


async def defer_cancellation[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Return the outcome of `coroutine`, and defer a cancellation to the caller's next await."""
    cancellations: list[None] = []
    try:
        return await run_shielded(coroutine, lambda: cancellations.append(None))
    finally:
        if cancellations:
            cancel_at_next_await()


def cancel_at_next_await() -> None:
    """Re-deliver a cancellation that the current task has caught, at the task's next await."""
    if task := asyncio.current_task():
        task.get_loop().call_soon(_repeat_cancellation, task)


def _repeat_cancellation(task: asyncio.Task[Any]) -> None:
    # An `asyncio.timeout` block that has since exited has called `uncancel()`.
    if task.cancelling() and not task.done():
        task.uncancel()
        task.cancel()
