"""`Lock` and `Hold`. Every entry point calls `acquire_hold()`, and then `exit_hold()`.

`HoldState` describes the states between the two calls.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from typing import Unpack
from weakref import ref

from django.db import DEFAULT_DB_ALIAS, router
from django.db.models import Model

from ._async import defer_cancellation, find_running_loop, run_in_thread
from ._conf.names import MAX_LENGTH, Name, clean_names, get_template
from ._conf.options import (
    ALL_DATABASES,
    DEFAULT_OPTIONS,
    LockOptions,
    Options,
    parse_options,
    replace_options,
)
from ._conf.process import detect_fork, get_process
from ._core.attempts import EXCLUSIVE
from ._db import pools
from ._db.async_atomic import AsyncAtomic, is_in_async_transaction
from ._db.atomic import LockAtomic
from ._db.guard import get_open_transactions
from ._dispatch import LockSignal, send_pending_signals
from ._events import has_subscribers
from ._holds import scope
from ._holds.blocks import pop_bound_exit, watch_enter, watch_exit
from ._holds.grant import Grant, owned_grants
from ._holds.state import BLOCK, NO_INSTANCES, OPEN, RESPONSE, HoldState, release_holds
from ._holds.work_units import MAX_LABEL, labels
from ._inspection.locks import describe_locks, get_full_name
from ._instances import blocks
from ._redis.clock import monotonic
from ._redis.commands import encode
from ._redis.router import REQUEST_TIMEOUT
from ._redis.wakeups import TaskWakeup, ThreadWakeup, Wakeup, run_blocking
from .exceptions import LockBusy, LockError, LockLost, LockUnavailable


class Hold:
    """An acquired lock, as returned by `with Lock(...)` and `Lock.acquire()`.

    Queries under the hold are fenced automatically. For other effects, use `fence` and `check`.
    """

    __slots__ = ("__weakref__", "_state")

    def __init__(self, state: HoldState) -> None:
        self._state = state

    def __repr__(self) -> str:
        return f"<Hold {self.fences}>"

    @property
    def fence(self) -> int:
        """The fencing token, which increases with each grant. With several names, the highest."""
        return max(grant.fence for grant in self._state.grants)

    @property
    def fences(self) -> dict[str, int]:
        """The fencing token of each lock name."""
        return {grant.name: grant.fence for grant in self._state.grants}

    @property
    def lost(self) -> bool:
        """Whether the lock is known to be lost. This sends no request to Redis."""
        return bool(self._state.losses)

    def check(self) -> None:
        """Verify that the lock is still held. Call this before a side effect outside the database.

        If Redis has sent nothing for two seconds, block until Redis replies or the lease expires.

        Raises:
            LockLost: The lock has been lost or released.
            LockUnavailable: The call has blocked an event loop for a second. Use `acheck` there.
        """
        detect_fork()
        deadline = monotonic() + REQUEST_TIMEOUT if find_running_loop() else math.inf
        run_blocking(self._state.verify_lease(ThreadWakeup, deadline))

    async def acheck(self) -> None:
        """As `check`, but wait for Redis without blocking the event loop."""
        detect_fork()
        await self._state.verify_lease(TaskWakeup, math.inf)

    def unguarded(self) -> AbstractContextManager[None]:
        """Return a `with` block whose queries are not fenced, and run even if this lock is lost."""
        return scope.suspend_guard(self._state.grants)

    def release(self) -> None:
        """Release the lock. In a transaction, defer the release until the transaction ends.

        With `atomic=True`, commit first. A second call does nothing.

        Raises:
            LockLost: The lock was lost before the guarded work had committed.
        """
        run_blocking(exit_hold(self._state, ThreadWakeup, None))

    async def arelease(self) -> None:
        """As `release`, for async code. With `atomic=True`, a cancellation waits for the commit."""
        await exit_hold(self._state, TaskWakeup, None)


class Block[T]:
    """The `with` and `async with` protocol of `Lock`, and of the mixin's blocks."""

    __slots__ = ("_entered", "_options")
    _options: Options
    #: The entered holds, for an `__exit__` that is unbound and may run in another context.
    _entered: list[Hold]

    def _acquire(
        self, handle: Hold, wakeup_type: type[Wakeup]
    ) -> Coroutine[object, None, T | None]:
        """Call `acquire_hold`. Return the target of `as`, or `None` to use `handle`."""
        raise NotImplementedError

    @watch_enter
    def __enter__(self) -> T:
        return run_blocking(self._enter(ThreadWakeup))

    @watch_enter
    def __aenter__(self) -> Coroutine[object, None, T]:
        return self._enter(TaskWakeup)

    @watch_exit
    def __exit__(
        self,
        kind: object,
        error: BaseException | None,
        traceback: object,
        _hold: HoldState | None = None,
    ) -> None:
        run_blocking(exit_hold(_hold or self._pop_entered(), ThreadWakeup, error))

    @watch_exit
    def __aexit__(
        self,
        kind: object,
        error: BaseException | None,
        traceback: object,
        _hold: HoldState | None = None,
    ) -> Coroutine[object, None, None]:
        return exit_hold(_hold or self._pop_entered(), TaskWakeup, error)

    async def _enter(self, wakeup_type: type[Wakeup]) -> T:
        handle, is_bound = self._bind_exit(HoldState(self._options))
        result = await self._acquire(handle, wakeup_type)
        if not is_bound:
            self._entered.append(handle)
        return handle if result is None else result  # type: ignore[return-value]

    def _bind_exit(self, hold: HoldState) -> tuple[Hold, bool]:
        """Bind the caller's `__exit__` to `hold`, in a frame that no traceback keeps alive."""
        bound_exit, is_statement = pop_bound_exit(self)
        if not bound_exit:
            return create_handle(hold), False
        bound_exit.keywords["_hold"] = hold
        if is_statement:
            hold.exit_watcher = ref(bound_exit, hold.abort)
            return Hold(hold), True
        # Keep `handle` referenced, since an unreferenced `Hold` is aborted when its request ends.
        handle = vars(bound_exit)["handle"] = create_handle(hold)
        return handle, True

    def _pop_entered(self) -> HoldState:
        entered, owner = self._entered, scope.get_current_owner()
        for handle in entered[::-1]:
            if len(entered) == 1 or handle._state.owner == owner:
                entered.remove(handle)
                return handle._state
        raise RuntimeError(f"{self!r} was not entered by this thread or task.")


class Lock(Block[Hold]):
    """A lock on one or more names. `with` and `async with` acquire it and return a `Hold`.

    Waiters are served in arrival order. In a transaction, the lock is held until the transaction
    ends, and the database rejects a former holder's queries. The lock is re-entrant for its thread
    or task. A `Lock` object only describes what to acquire, so threads may share an instance.

    Args:
        *names: Strings or saved model instances, acquired all or none under one timeout.
            An exclusive lock refreshes a `LockableMixin` instance, and keeps its unsaved changes.
        wait: The acquisition timeout. `0` tries once, and `None` waits indefinitely. By default
            `DISTLOCK["WAIT"]`, or 5. Every duration is seconds or a `timedelta`.
        lease: How long a frozen or unreachable holder keeps the lock. The lease is renewed in the
            background. By default `DISTLOCK["LEASE"]`, or 30.
        max_waiters: Raise `LockBusy` immediately if this many waiters are already queued.
        max_hold: The maximum hold time, after which even a live holder loses the lock.
        min_hold: The minimum hold time, which also applies after an exception or a crash.
        shared: Admit other shared holders.
        limit: The maximum number of concurrent holders.
        atomic: Run the block in a transaction, opened once the lock is held.
        using: The database alias to guard, or `None` to guard no database. By default all
            databases are guarded, unless `limit` is set.

    Raises:
        TypeError, ValueError: A name or an option is not valid.
        LockBusy: On entry, if `wait` has elapsed or the queue is full.
        LockUnavailable: On entry, if Redis cannot grant the lock.
        LockLost: From a query or on exit, if the holder has lost the lock.
    """

    __slots__ = ("_before_waiting", "_database", "_instances", "_label", "_names", "_template")

    def __init__(self, *names: Name, **options: Unpack[LockOptions]) -> None:
        self._names: tuple[str, ...]
        #: The template that produced the names. `_instances` has the model instances in `names`.
        self._template: str | None = None
        self._instances: Sequence[Model] = ()
        if len(names) == 1 and type(name := names[0]) is str and name and len(name) <= MAX_LENGTH:
            self._names = (name,)
        else:
            self._names, self._template = clean_names(names), get_template(names)
            self._instances = [name for name in names if isinstance(name, Model)]
        self._options = parse_options(options) if options else DEFAULT_OPTIONS
        self._entered = []
        #: The view or task that requests the lock.
        self._label = ""
        #: The alias of the transaction for `atomic=True`, unless `using` is set.
        self._database: str | None = None
        self._before_waiting: Callable[[], Awaitable[None]] | None = None

    @property
    def names(self) -> tuple[str, ...]:
        """The lock names as sorted strings, before `KEY_FUNCTION` is applied."""
        return self._names

    def __repr__(self) -> str:
        return f"Lock({', '.join(map(repr, self._names))})"

    def acquire(self) -> Hold:
        """Wait for the lock, and return a `Hold` that you must release. Prefer `with`.

        Raises:
            LockBusy: The wait has timed out, or the queue is full.
            LockUnavailable: Redis cannot grant the lock.
        """
        hold = HoldState(self._options)
        try:
            run_blocking(self._acquire(handle := create_handle(hold), ThreadWakeup))
            return handle
        except BaseException:
            hold.abort()  # an interrupt may be raised after `acquire_hold` has returned
            raise

    async def aacquire(self) -> Hold:
        """As `acquire`, for async code. The call may be cancelled at any point."""
        await self._acquire(handle := create_handle(HoldState(self._options)), TaskWakeup)
        return handle

    def try_acquire(self) -> Hold | None:
        """Return a `Hold` that you must release, or `None` without waiting if the lock is busy.

        Raises:
            LockUnavailable: Redis cannot grant the lock.
        """
        try:
            return copy_lock(self, wait=0.0).acquire()
        except LockBusy:
            return None

    async def atry_acquire(self) -> Hold | None:
        """As `try_acquire`, for async code."""
        try:
            return await copy_lock(self, wait=0.0).aacquire()
        except LockBusy:
            return None

    def is_held(self) -> bool:
        """Return whether this thread or task holds all the names. This sends nothing to Redis."""
        runtime, owner = get_process().runtime, scope.get_current_owner()
        grants = (owned_grants.get((runtime, owner, get_full_name(name))) for name in self._names)
        return all(grant and grant.is_referenced() and not grant.is_lost() for grant in grants)

    def is_locked(self) -> bool:
        """Return whether any of the names has a holder. The result may be stale immediately.

        Raises:
            LockUnavailable: Redis cannot be reached.
        """
        return bool(describe_locks(map(get_full_name, self._names)))

    def _acquire(self, handle: Hold, wakeup_type: type[Wakeup]) -> Coroutine[object, None, None]:
        return acquire_hold(self, handle._state, wakeup_type)


LockSignal.sender = Lock


def get_state(handle: Hold) -> HoldState:
    return handle._state


def get_options(lock: Lock) -> Options:
    return lock._options


def get_lock_template(lock: Lock) -> str | None:
    return lock._template


def get_transaction_alias(lock: Lock) -> str:
    using, database = lock._options.using, lock._database
    if using and using != ALL_DATABASES:
        return using
    if not database and (instances := lock._instances):
        return router.db_for_write(instances[0].__class__, instance=instances[0])
    return database or DEFAULT_DB_ALIAS


def create_lock_for(
    names: Sequence[Name],
    options: Options,
    template: str | None,
    label: str = "",
    before_waiting: Callable[[], Awaitable[None]] | None = None,
    instances: Sequence[Model] = (),
    database: str | None = None,
) -> Lock:
    """Return a `Lock` with parsed `options`, and with the attributes that users cannot set."""
    lock = Lock(*names)
    lock._options, lock._template, lock._label = options, template or lock._template, label
    lock._instances, lock._database = instances or lock._instances, database
    lock._before_waiting = before_waiting
    return lock


def copy_lock(lock: Lock, **changes: object) -> Lock:
    """Return `lock` with `changes` to its options, and without `before_waiting`."""
    options = replace_options(lock._options, **changes)
    return create_lock_for(
        lock._names, options, lock._template, lock._label, None, lock._instances, lock._database
    )


def create_handle(hold: HoldState) -> Hold:
    """Return a `Hold` for `hold` that needs an explicit release, and may outlast a transaction."""
    handle = Hold(hold)
    hold.handle, hold.handle_created_at = ref(handle), monotonic()
    return handle


async def run_locked[T](
    lock: Lock, body: Callable[[HoldState], Awaitable[T]], wakeup_type: type[Wakeup]
) -> T:
    """Await `body` under `lock`, as `async with` does, in code that serves threads and tasks."""
    hold = HoldState(lock._options)
    try:
        await acquire_hold(lock, hold, wakeup_type)
        try:
            result = await body(hold)
        except BaseException as error:
            await exit_hold(hold, wakeup_type, error)
            raise
        await exit_hold(hold, wakeup_type, None)
        return result
    except BaseException:
        hold.abort()  # an interrupt may have prevented the exit
        raise


async def acquire_hold(
    lock: Lock, hold: HoldState, wakeup_type: type[Wakeup], started_at: float | None = None
) -> None:
    """Acquire the names of `lock`, then open its transaction. `wait` counts from `started_at`."""
    options, names = hold.options, lock._names
    if options.wait == math.inf and _is_in_transaction(options):
        raise LockError(
            "wait=None is refused inside a transaction: its holder may be waiting for this "
            "transaction's rows, and the database cannot see that deadlock. Give a wait."
        )
    given_names = None
    if hold.key_function:
        given_names = {hold.key_function(name): name for name in names}
        names = clean_names(list(given_names))
    before_waiting = lock._before_waiting
    if options.atomic and not wakeup_type.blocking:
        # The holder's transaction needs a pooled connection, so waiters must release connections.
        before_waiting = before_waiting or pools.get_connection_releaser(wakeup_type)
    if label := lock._label:
        hold.label = encode(label[:MAX_LABEL])
    elif (outer := scope.get_innermost()) and outer[0].status is OPEN and outer[0].label:
        hold.label = outer[0].label
    elif label := labels.get()[-1]:
        hold.label = encode(label[:MAX_LABEL])

    runtime, started_at = hold.runtime, started_at or monotonic()
    deadline = started_at + options.wait
    try:
        for count, name in enumerate(names, 1):
            if grant := owned_grants.get(identity := (runtime, hold.owner, name)):
                if grant.is_referenced():
                    grant.reenter(options)
                    hold.add_grant(grant)
                    continue
                grant.release_if_unreferenced()  # an interrupt has leaked `grant`
            hold.add_grant(grant := Grant(identity, options, lock._template, hold.label))
            if given_names:
                grant.given_name = given_names.get(name, name)
            if count > 1:
                started_at = monotonic()  # the earlier waits were for other names
            if count < len(names):
                grant.next_names = partial(islice, names, count, None)
            try:
                await runtime.acquire(grant, wakeup_type, deadline, before_waiting)
            except LockError as error:
                hold.grants.pop().holds.clear()
                if isinstance(error, LockBusy):
                    grant.emit_attempt(started_at, error)
                    await send_pending_signals(grant, wakeup_type)
                raise
            owned_grants[identity] = grant
            if grant.was_queued or has_subscribers("acquired"):
                grant.emit_attempt(started_at)
                if grant.pending_signals:
                    await send_pending_signals(grant, wakeup_type)
                    grant.check()
        if len(names) > 1:  # an earlier name may have been lost during a later name's wait
            await hold.verify_lease(wakeup_type, monotonic() + REQUEST_TIMEOUT)
        if options.atomic and wakeup_type.blocking:
            hold.atomic = atomic = LockAtomic(hold, get_transaction_alias(lock))
            atomic.__enter__()
        elif options.atomic:
            hold.atomic = async_atomic = AsyncAtomic(hold)
            await async_atomic.begin(hold, partial(get_transaction_alias, lock))
        for grant in hold.grants:
            grant.used = True
        scope.add_hold(hold)
        if lock._instances and options.using and options.limit == EXCLUSIVE:
            await run_in_thread(wakeup_type, blocks.enter_instances, hold, lock._instances)
    except BaseException as error:
        try:
            hold.abort_atomics()
            can_wait = isinstance(error, Exception) and not isinstance(error, LockUnavailable)
            if can_wait and not hold.get_transactions():
                await release_holds([hold], wakeup_type)
        finally:
            hold.abort()
        raise


def _is_in_transaction(options: Options) -> bool:
    using = options.using
    return bool(get_open_transactions(using) or (using and is_in_async_transaction()))


async def exit_hold(
    hold: HoldState,
    wakeup_type: type[Wakeup],
    error: BaseException | None,
    is_shielded: bool = False,
) -> None:
    """End the block or response of `hold`, and release `hold` unless it has another retainer.

    `error` is the block's exception. If `error` is `None`, a loss raises `LockLost`.
    """
    detect_fork()
    if hold.status is not OPEN:
        hold.exit_watcher = None
        if hold.abort_reason and error is None:
            raise LockError(hold.abort_reason)
        return None
    if hold.atomic and hold.atomic.is_async and not is_shielded:
        if wakeup_type.blocking:
            raise TypeError("A lock from async code with atomic=True needs `await arelease()`.")
        # A cancellation cannot stop a COMMIT, so the caller must get the outcome first.
        return await defer_cancellation(exit_hold(hold, wakeup_type, error, is_shielded=True))
    has_pending_response = RESPONSE in hold.retainers and BLOCK in hold.retainers and error is None
    try:
        if hold.instances or hold.atomic:
            await _finish_block(hold, wakeup_type, error)
        if has_pending_response and not hold.has_committed:
            hold.check()
    except BaseException as failure:
        hold.instances = NO_INSTANCES
        await exit_hold(hold, wakeup_type, failure)
        raise
    if hold.open_atomics:
        hold.abort_atomics()
    if has_pending_response:
        return hold.retainers.remove(BLOCK)
    if isinstance(error, LockError) and hold.has_written:
        error.after_commit = True
    try:
        # Retain before `close`, or another thread's transaction could end and release `hold`.
        for transaction in (
            get_open_transactions(hold.options.using) if wakeup_type.blocking else ()
        ):
            transaction.retain_hold(hold)
        hold.close()
        if scope.remove_hold(hold) and not wakeup_type.blocking:
            hold.exited_by = ref(asyncio.current_task())
        if hold.retainers and hold.is_retained():
            _defer_release(hold, error)
        else:
            await release_holds([hold], wakeup_type)
            for grant in hold.grants:
                if grant.loss and error is None and not hold.has_committed:
                    grant.check()
    except LockLost as loss:
        loss.after_commit = hold.has_written
        raise
    except BaseException:
        hold.abort()
        raise
    finally:
        hold.exit_watcher = None


async def _finish_block(
    hold: HoldState, wakeup_type: type[Wakeup], error: BaseException | None
) -> None:
    """Update the model instances of `hold`, then commit, or roll back if `error` is set."""
    if hold.instances:
        if error is None and (copies := blocks.find_enclosing_copies(hold)):
            await run_in_thread(wakeup_type, blocks.refresh_copies, copies)
        blocks.record_exit(hold, has_failed=error is not None)
    if hold.atomic:
        try:
            await hold.atomic.end(error)
        finally:
            hold.atomic = None


def _defer_release(hold: HoldState, error: BaseException | None) -> None:
    """Leave the release of `hold` to its transactions, and mark them for rollback on a loss."""
    transactions = hold.get_transactions()
    for transaction in transactions:
        transaction.detach_block(hold, has_failed=error is not None)
    try:
        for grant in hold.grants if error is None else ():
            grant.check()
    except LockLost as loss:
        for transaction in transactions:
            transaction.mark_for_rollback(loss)
        raise
