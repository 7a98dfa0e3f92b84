"""A lock's transaction in async code: a `LockAtomic` on the thread that runs its queries."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from asgiref.sync import ThreadSensitiveContext, sync_to_async

from distlock._holds.state import HoldState
from distlock._redis.wakeups import run_blocking
from distlock.exceptions import LockError

from .atomic import LockAtomic
from .transaction_thread import TransactionThread

_ROLLED_BACK = "The lock's transaction was rolled back before its block ended."

_innermost: ContextVar[AsyncAtomic | None] = ContextVar("distlock_async_atomic", default=None)


def is_in_async_transaction() -> bool:
    return bool((atomic := _innermost.get()) and not atomic.thread.is_closed)


class AsyncAtomic:
    """Routes the `sync_to_async` calls of the current task and its subtasks to `thread`, until
    `end` or `abort`. The transaction is rolled back if the task ends first."""

    is_async = True
    #: `None` until `begin` has run on the transaction's thread.
    connection: Any = None
    thread: TransactionThread
    _atomic: LockAtomic | None = None

    def __init__(self, hold: HoldState) -> None:
        if (previous := _innermost.get()) and previous.thread.is_closed:
            previous._restore_context()  # another task has ended `previous`
        task = asyncio.current_task()
        assert task
        self._hold: HoldState | None = hold
        self._task: asyncio.Task[object] | None = task
        self.thread = TransactionThread(idle_timeout=hold.options.lease)
        hold.open_atomics += (self,)
        task.add_done_callback(self._abort_hold)
        self._token = _innermost.set(self)
        self._context = self._enter_context()
        # asgiref rejects the calls of a task that outlives its context. So tasks inherit this
        # second context, which never exits. Exiting `_context` restores the caller's context.
        self._enter_context()

    async def begin(self, hold: HoldState, get_alias: Callable[[], str]) -> None:
        def enter_atomic() -> None:
            self._atomic = atomic = LockAtomic(hold, get_alias())
            self.connection, self.thread.clean_up = atomic.connection, atomic.abort
            atomic.__enter__()

        await sync_to_async(enter_atomic)()

    async def end(self, error: BaseException | None) -> None:
        """Commit, or roll back if there is an `error`. The caller must defer cancellation."""
        try:
            if not self.thread.is_closed:
                await self.thread.run_last(partial(self._exit_atomic, error))
            elif error is None:
                raise LockError(_ROLLED_BACK)
        finally:
            self.abort()
            await asyncio.wait([self.thread.task])

    def abort(self) -> None:
        """Close `thread`, which rolls back an open transaction after its pending calls."""
        self.thread.close()
        self._restore_context()
        # Tasks that outlive the block reference this object, and must not keep the hold alive.
        task, self._task, self._hold = self._task, None, None
        self._atomic = None
        if task:
            task.remove_done_callback(self._abort_hold)

    def _exit_atomic(self, error: BaseException | None) -> None:
        if not (atomic := self._atomic):
            raise LockError(_ROLLED_BACK)
        try:
            atomic.__exit__(None, error, None)
        except Exception:
            self.thread.has_succeeded = atomic.has_committed()  # an on_commit callback raised
            raise
        self.thread.has_succeeded, self.thread.clean_up = error is None, None

    def _enter_context(self) -> Any:
        context: Any = ThreadSensitiveContext(executor=self.thread)
        return run_blocking(context.__aenter__())

    def _restore_context(self) -> None:
        # Both resets fail in another `contextvars` context, where `thread` forwards later calls.
        with suppress(ValueError, RuntimeError):
            _innermost.reset(self._token)
            run_blocking(self._context.__aexit__(None, None, None))

    def _abort_hold(self, task: object) -> None:
        if (hold := self._hold) and not self.thread.is_closed:
            hold.abort_reason = (
                f"The transaction of lock {hold.name!r} was rolled back, because the task that "
                "acquired it ended. With atomic=True, acquire and release in the same task."
            )
            hold.abort()
