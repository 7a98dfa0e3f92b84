"""The one thread on which an async transaction's `sync_to_async` calls run.

A new thread with its own connections is used if they are known to access the same data as the
caller's. Otherwise the transaction borrows the caller's sync thread, which blocks other tasks.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Never
from weakref import ref

from asgiref.sync import ThreadSensitiveContext, sync_to_async
from django.db import DEFAULT_DB_ALIAS, connections

from distlock._async import run_shielded
from distlock._holds.generators import find_async_generator
from distlock.exceptions import LockError

from . import pools
from .context import DatabaseContext
from .guard import is_in_transaction
from .typed import Connection, get_connections


class _Call(NamedTuple):
    future: Future[Any]
    function: Callable[[], object]


class TransactionThread(Executor):
    """Runs calls in order until `close()`. Later calls are forwarded to the caller's executor."""

    #: Called on the thread after the last call, to roll back a transaction that is still open.
    clean_up: Callable[[], None] | None = None
    #: Whether later calls may run. After a rollback, they would commit part of the failed work.
    has_succeeded = False
    is_closed = False
    _closes_on_submit = False
    _thread: threading.Thread | None = None

    def __init__(self, idle_timeout: float) -> None:
        self._idle_timeout = idle_timeout
        self._calls: SimpleQueue[_Call | None] = SimpleQueue()
        self._connections: Sequence[Connection] = []
        self._caller = ref(asyncio.current_task())
        self._caller_context = copy_context()
        self._generator = find_async_generator()
        #: Completes once the thread and its connections have been released.
        self.task = asyncio.create_task(self._run(), name="distlock-transaction")
        self.task.add_done_callback(self._fail_pending_calls)

    def submit[T](
        self, function: Callable[..., T], /, *args: object, **kwargs: object
    ) -> Future[T]:
        call = partial(function, *args, **kwargs)
        if self.is_closed:
            forwarded = self._forward(call, is_caller=asyncio.current_task() is self._caller())
            return self._caller_context.copy().run(
                asyncio.run_coroutine_threadsafe, forwarded, asyncio.get_running_loop()
            )
        if not self._closes_on_submit:
            self._reject_consumer()
        self._calls.put(_Call(future := Future[T](), call))
        if self._closes_on_submit:
            self.close()
        return future

    async def run_last(self, function: Callable[[], None]) -> None:
        """Run `function` after the pending calls, and close before any other call is queued."""
        async with ThreadSensitiveContext(executor=self):
            self._closes_on_submit = True
            await sync_to_async(function)()

    def close(self) -> None:
        """Stop after the pending calls. This is safe from any thread, and from a finaliser."""
        self.is_closed = True
        self._calls.put(None)

    def _reject_consumer(self) -> None:
        """Reject a call from a generator's consumer, whose `break` would roll back its writes."""
        if self._generator and not ((generator := self._generator()) and generator.ag_running):
            raise LockError(
                "An async generator has yielded inside a lock with atomic=True, so this call would "
                "run in its transaction. Yield after the block, or use asynccontextmanager."
            )

    async def _forward[T](self, call: Callable[[], T], is_caller: bool) -> T:
        if not self.task.done():
            await asyncio.wait([self.task])
        if not (self.has_succeeded or is_caller):
            raise LockError(
                "This task was started in a lock's transaction, which has been rolled back, so it "
                "cannot continue that work. Start an independent task outside the lock's block."
            )
        return await sync_to_async(call)()

    async def _run(self) -> None:
        await run_shielded(self._select_thread(), on_cancel=self.close)

    async def _select_thread(self) -> None:
        if session := await sync_to_async(_describe_session)():
            executor = ThreadPoolExecutor(1, "distlock-transaction")
            try:
                async with ThreadSensitiveContext(executor=executor):
                    if await sync_to_async(_copy_session)(session):
                        return await self._serve(owns_connections=True)
            finally:
                executor.shutdown(wait=False)
        return await self._serve(owns_connections=False)

    async def _serve(self, owns_connections: bool) -> None:
        while not await sync_to_async(self._run_calls)(owns_connections):
            pass

    def _run_calls(self, owns_connections: bool) -> bool:
        """Return `True` once closed, or `False` after `idle_timeout` without a call.

        The block may be awaiting a task that is queued for this thread. Returning lets that task
        run, and fail if it uses the database. Otherwise the block and the task would deadlock.
        """
        if self._thread is None:
            self._thread, self._connections = threading.current_thread(), get_connections()
            for connection in self._connections:
                connection._distlock_pin_count += 1
        elif self._thread is not threading.current_thread():
            raise LockError("The transaction that enclosed this lock's transaction has ended.")
        self._restore_connections()
        try:
            while call := self._calls.get(timeout=self._idle_timeout):
                _run_call(call)
                del call  # `call` references its task's context, and so that context's holds
        except Empty:
            for alias in connections:
                connections[alias] = _ReservedConnection()  # type: ignore[assignment]
            return False
        self._restore_connections()  # a nested transaction may have reserved the connections
        try:
            if self.clean_up:
                self.clean_up()
        finally:
            for connection in self._connections:
                connection._distlock_pin_count -= 1
            if owns_connections:
                connections.close_all()
        return True

    def _restore_connections(self) -> None:
        for connection in self._connections:
            connections[connection.alias] = connection

    def _fail_pending_calls(self, task: asyncio.Task[None]) -> None:
        self.close()
        self.clean_up, self._connections = None, []
        error = asyncio.CancelledError() if task.cancelled() else task.exception()
        with suppress(Empty):
            while True:
                if (call := self._calls.get_nowait()) and not call.future.cancelled():
                    call.future.set_exception(error or LockError("The transaction has ended."))


def _run_call(call: _Call) -> None:
    if call.future.set_running_or_notify_cancel():
        try:
            call.future.set_result(call.function())
        except BaseException as error:
            call.future.set_exception(error)
            del call  # the traceback references this frame


class _ReservedConnection:
    """Replaces a borrowed connection while other tasks use its thread."""

    def __getattr__(self, name: str) -> Never:
        raise LockError(
            "This database connection is in another task's transaction, which a lock opened with "
            "atomic=True, and which has been idle for the lock's lease. If that block awaits this "
            "task, await it before the block, or start it inside the block."
        )


class _Session(NamedTuple):
    sharing_key: object
    #: The arguments of django-tenants' `set_tenant`, by database alias.
    tenants: dict[str, tuple[object, bool]]


def _describe_session() -> _Session | None:
    """Return this thread's `_Session`, or `None` if the thread's connections are irreplaceable."""
    current: Sequence[Any] = get_connections()
    if is_in_transaction() or any(map(_is_irreplaceable, current)):
        return None
    if (key := _get_sharing_key()) is None:
        return None
    # If every request kept one pooled connection and waited for another, the pool would deadlock.
    pools.release_connections()
    tenants = {
        connection.alias: (connection.tenant, connection.include_public_schema)
        for connection in current
        if hasattr(connection, "include_public_schema")
    }
    return _Session(key, tenants)


def _is_irreplaceable(connection: Any) -> bool:
    return bool(
        (connection.vendor == "sqlite" and connection.is_in_memory_db())
        or not connection.settings_dict["AUTOCOMMIT"]  # only the caller commits
        or connection.force_debug_cursor  # assertNumQueries() is counting
    )


def _copy_session(session: _Session) -> bool:
    """Apply `session` to the new thread, and return whether the sharing keys then match."""
    for alias, arguments in session.tenants.items():
        connections[alias].set_tenant(*arguments)  # type: ignore[attr-defined]
    if _get_sharing_key() == session.sharing_key:
        return True
    connections.close_all()
    return False


def _get_sharing_key() -> object | None:
    """Return a key that is equal on threads that access the same data, or `None` if unknown."""
    try:
        return DatabaseContext(DEFAULT_DB_ALIAS).get_sharing_key()
    except Exception:  # a router or a tenant getter needs another thread's thread-locals
        return None
