"""One call of a batched function, from joining the queue to its outcome, for threads and tasks."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import copy_context
from copy import copy
from functools import cache, partial
from typing import Any

from django.db.models import Model

from distlock._async import cancel_at_next_await, find_running_loop, run_in_thread
from distlock._conf.process import get_process
from distlock._conf.settings import apply_defaults
from distlock._core.attempts import HELD
from distlock._db import commits, pools
from distlock._events import Event, Source, emit
from distlock._holds import scope
from distlock._holds.state import HoldState
from distlock._interrupts import is_interrupt
from distlock._lock import (
    Lock,
    acquire_hold,
    copy_lock,
    exit_hold,
    get_lock_template,
    get_options,
    get_transaction_alias,
)
from distlock._logging import logger
from distlock._redis.clock import monotonic
from distlock._redis.commands import encode
from distlock._redis.wakeups import MAX_WAIT, ThreadWakeup, Wakeup, run_blocking
from distlock.exceptions import LockError, LockLost

from .async_calls import throttle_call, try_acquire_and_run
from .atomic_requests import report_atomic_request
from .batch import Batch, Outcome
from .context import BatchContext
from .queues import Caller, are_equal
from .threads import run_in_new_thread

#: Initial timeout, in seconds, for the `sync_to_async` thread to start a batch after the grant.
THREAD_TIMEOUT = 0.2


class BatchedCall:
    """One call of `function`, which takes the items and is bound to the other `arguments`."""

    # Set by `_prepare_call`.
    _lock: Lock
    _alias: str
    #: The lock's names after `KEY_FUNCTION`.
    _names: tuple[str, ...]
    #: `None` for an asyncio task, whose snapshot would become stale and slow garbage collection.
    _context: BatchContext | None = None

    # Set only for a leader.
    _batch: Batch | None = None
    _is_processing = False

    def __init__(
        self,
        function: Callable[[list[Any]], Any],
        arguments: object,
        instances: Sequence[Model],
        label: str,
        max_size: int,
        caller: Caller,
    ) -> None:
        self._function, self._arguments, self._instances = function, arguments, instances
        self._label, self._max_size, self._caller = label, max_size, caller
        self._wakeup_type: type[Wakeup] = type(caller.wakeup)
        self._thread_timeout = THREAD_TIMEOUT

    async def get_result(self, create_lock: Callable[[], Lock]) -> Any:
        caller = self._caller
        try:
            await run_in_thread(self._wakeup_type, self._prepare_call, create_lock)
            outcome = await self._wait_for_outcome()
        except GeneratorExit:  # the event loop has closed, so awaiting is impossible
            self._abandon_call()
            raise
        except BaseException as error:
            await self._wait_for_batch(error)
            is_cancelled = isinstance(error, asyncio.CancelledError) and find_running_loop()
            if not (is_cancelled and caller.outcome):
                raise
            outcome = caller.outcome
            cancel_at_next_await()
        return _unwrap_outcome(self._decode_outcome(outcome))

    def _decode_outcome(self, outcome: Outcome) -> Outcome:
        return outcome

    def _prepare_call(self, create_lock: Callable[[], Lock]) -> None:
        """Create the lock and `sharing_key`, on the thread that owns the caller's connections."""
        lock = self._lock = create_lock()
        context = BatchContext(lock)
        self._alias, self._names = get_transaction_alias(lock), context.names
        # Another caller's batch would not be fenced by this caller's locks.
        if not (any(hold.is_open for hold in scope.get_holds()) or lock.is_held()):
            self._caller.sharing_key = self._get_sharing_key(context)
            if not self._caller.sharing_key:
                report_atomic_request(self._label)
        if self._wakeup_type.blocking:
            self._context = context
        else:  # return connections now, since a sync caller may block this thread later
            run_blocking(return_pooled_connections())

    def _get_sharing_key(self, context: BatchContext) -> object | None:
        key = context.get_sharing_key()
        return key and (self._arguments, self._alias, key)

    async def _wait_for_outcome(self) -> Outcome:
        caller, process = self._caller, get_process()
        options = apply_defaults(get_options(self._lock), process.settings)
        if not caller.sharing_key:
            caller.create_private_queue()
        elif not caller.join_queue((process.runtime, self._names), options.max_waiters):
            self._lock = copy_lock(self._lock, wait=0.0)
            caller.create_private_queue()
        elif self._wakeup_type.blocking and not caller.is_leader():
            await return_pooled_connections()

        while not caller.outcome:
            if caller.is_leader():
                await self._lead_batch()
            elif (remaining := caller.called_at + options.wait - monotonic()) > 0:
                await caller.wakeup.wait(remaining)
            elif caller.leave_queue():
                # A separate attempt makes the error report a Redis outage or the current holder.
                caller.create_private_queue()
                if not self._wakeup_type.blocking and (delay := throttle_call()):
                    await delay
            elif not caller.outcome:
                await caller.wakeup.wait(MAX_WAIT)
        # `acquire_hold()` has already recorded the leader's wait.
        if (leader := caller.batch_leader) and leader is not caller:
            self._emit_wait(leader.batch_formed_at)
        return caller.outcome

    def _emit_wait(self, ended_at: float) -> None:
        lock, label = self._lock, encode(self._label)
        source = Source(get_process().runtime, self._names[0], get_lock_template(lock), label)
        source.given_name, source.has_waited = lock.names[0], True
        emit(Event("batched", source, waited=ended_at - self._caller.called_at))

    async def _lead_batch(self) -> None:
        caller, hold = self._caller, HoldState(get_options(self._lock))
        batch = self._batch = self._create_batch(hold)
        acquire = partial(acquire_hold, self._lock, hold, self._wakeup_type, caller.called_at)
        process = partial(self._process_batch, batch)

        def is_granted() -> bool:
            return sum(grant.phase is HELD for grant in hold.grants) == len(set(self._names))

        if self._wakeup_type.blocking:
            await acquire()
            process()
        elif not await try_acquire_and_run(acquire, is_granted, process, self._thread_timeout):
            self._thread_timeout *= 2  # eventually exceeds a busy thread's latency
            caller.promote_sync_caller()
        try:
            await exit_hold(hold, self._wakeup_type, batch.failure)
        except LockLost as loss:
            batch.record_loss(loss)
        except Exception as error:
            if is_interrupt(error):
                raise
            logger.exception("A callback failed after a batch of %s had committed.", self._label)
        self._finish_batch(batch)

    def _create_batch(self, hold: HoldState) -> Batch:
        return Batch(self._function, self._instances, self._label, hold)

    def _run_batch(self, batch: Batch, can_share: bool) -> None:
        """Process the leader's item in `batch`, with other callers' items if `can_share`."""
        items = self._caller.form_batch(self._max_size if can_share else 1)
        batch.process_items(items, self._alias)

    def _finish_batch(self, batch: Batch) -> None:
        self._caller.finish_batch(batch.outcomes)

    def _process_batch(self, batch: Batch) -> None:
        """Form and process `batch`, on the thread that owns the leader's connections.

        A task that is cancelled before this call therefore has no batch.
        """
        try:
            self._is_processing = True
            can_share = True
            if not (context := self._context):
                # Other tasks share this thread's connections, and may have changed their state.
                context = BatchContext(self._lock)
                can_share = are_equal(self._caller.sharing_key, self._get_sharing_key(context))
            if not self._try_isolated_batch(batch, context, can_share):
                self._run_batch(batch, can_share=False)
        finally:
            self._is_processing = False
            self._caller.wakeup.set()

    def _try_isolated_batch(self, batch: Batch, context: BatchContext, can_share: bool) -> bool:
        """Try to process `batch` outside the leader's context. Return whether `batch` ran."""
        if find_running_loop():  # Django must raise SynchronousOnlyOperation
            return False
        if context.database.has_execute_wrappers():
            _warn_of_context_dependency(self._label, "the connection has an execute wrapper")
            return False
        variables, is_isolated = copy_context(), False

        def process_items() -> None:
            nonlocal is_isolated
            with context.activate(batch.hold.owner, variables):
                if is_isolated := context.has_same_names():
                    self._run_batch(batch, can_share)

        run_in_new_thread(process_items, on_interrupt=batch.abort)
        if not is_isolated:
            _warn_of_context_dependency(self._label, "KEY_FUNCTION depends on that context")
        return is_isolated

    async def _wait_for_batch(self, error: BaseException) -> None:
        """Wait after `error` until the caller has an outcome, or its item cannot be processed."""
        caller = self._caller
        if not (self._wakeup_type.blocking or caller.leave_queue()):
            while self._is_processing:
                await self._wait_for_wakeup()
        self._abort_call(error)
        while not (caller.outcome or caller.leave_queue()):
            await self._wait_for_wakeup()

    def _abort_call(self, error: BaseException) -> None:
        self._caller.leave_queue()
        if batch := self._batch:
            try:
                batch.hold.abort()
            finally:
                batch.record_outcomes(error)
                self._finish_batch(batch)

    def _abandon_call(self) -> None:
        self._abort_call(GeneratorExit())

    async def _wait_for_wakeup(self) -> None:
        with suppress(asyncio.CancelledError):
            await self._caller.wakeup.wait(MAX_WAIT)


async def return_pooled_connections() -> None:
    await pools.get_connection_releaser(ThreadWakeup)()


@cache
def _warn_of_context_dependency(label: str, reason: str) -> None:
    logger.warning("%s runs one item at a time, in its caller's context: %s.", label, reason)


def _unwrap_outcome(outcome: Outcome) -> Any:
    result = outcome.result
    if outcome.has_committed_writes:
        commits.record_write(under_lock=True)
    if isinstance(result, LockError):
        original, result = result, copy(result)  # each request sets its own `after_commit`
        result.__cause__, result.__traceback__ = original.__cause__, original.__traceback__
        result.after_commit |= outcome.has_committed_writes
    if isinstance(result, BaseException):
        raise result
    return result
