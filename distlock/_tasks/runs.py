"""Runs a task under its lock, and decides whether a `LockError` defers, skips or fails the run."""

import pickle
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, Protocol

from django.db import DatabaseError

from distlock._core.attempts import TOO_LONG
from distlock._db import commits
from distlock._holds.state import HoldState
from distlock._holds.work_units import MAX_LABEL
from distlock._inspection.locks import describe_lock
from distlock._interrupts import is_interrupt
from distlock._lock import get_state
from distlock._logging import logger
from distlock._once.run_records import StoredRecord
from distlock._once.runs import DuplicateRunError, SingleRun
from distlock.exceptions import LockBusy, LockError, LockLost, LockUnavailable

from . import unique
from .delays import MAX_POLL_INTERVAL, compute_delay
from .policy import Policy

#: The header with the time of the first deferral, in milliseconds since the epoch.
DEFERRED_HEADER = "distlock_deferred"
#: The header that counts the runs of this attempt that have lost their lock.
LOST_HEADER = "distlock_lost"
#: The number of lock losses after which a task fails, since the task may block every renewal.
MAX_LOSSES = 10


class MessageIgnored(Exception):
    """The message has no result, because a deferred message or a copy has replaced the message."""


class RequeueError(Exception):
    """Every known route to the message's queue also reaches other queues."""


class TaskMessage(Protocol):
    """A delivered message. `TaskRun.requeue_message()` sends these values."""

    headers: dict[str, Any] | None
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None


class TaskRun(ABC):
    """One call of a task. An inline (direct or eager) call has no `message` and is not deferred."""

    #: Whether the task system may repeat a run that has started.
    is_idempotent = False
    #: Whether a callback or another task depends on this message, so a copy must not replace it.
    has_dependents = False

    def __init__(self, policy: Policy, task_id: str | None, message: TaskMessage | None) -> None:
        self.policy, self.task_id, self.message = policy, task_id, message
        self._label = f"{policy.name}[{task_id}]" if task_id else policy.name

    @abstractmethod
    def requeue_message(self, delay: float) -> None:
        """Requeue `message`, due in `delay` seconds. Return after the broker's acknowledgement."""

    def call_body(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return self.policy.body(*args, **kwargs)

    def execute(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Return the body's result, a recorded result, or `None` for a skipped run.

        Raises:
            MessageIgnored: The task has been deferred, or another copy of `message` ran first.
        """
        policy, message = self.policy, self.message
        self.lock, self._records = policy.create_lock(args, kwargs, self._label, not message)
        if message and not unique.mark_received(policy, message.headers, self.has_dependents):
            raise MessageIgnored("Another copy of this message has been delivered.")
        if stored := self._find_record(SingleRun.find_record):
            return self._records[0].replay(stored)
        try:
            return self._run_locked(args, kwargs)
        except DuplicateRunError:
            if not self._records:
                raise
            if stored := self._find_record(SingleRun.find_record):
                return self._records[0].replay(stored)
            return self._records[0].replay_duplicate()

    def _find_record(self, find: Callable[[SingleRun], StoredRecord | None]) -> StoredRecord | None:
        return next(filter(None, map(find, self._records)), None)

    def _run_locked(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if message := self.message:
            load_snapshot = _create_snapshot((args, kwargs, message.args, message.kwargs))
        while True:  # repeats only if the message cannot be requeued
            hold, has_started, writes = None, False, commits.Commits()
            headers = message.headers if message else None
            try:
                with (
                    commits.current.set(writes) if message else nullcontext(),
                    self.lock as handle,
                    unique.mark_started(
                        self.policy, headers, self.task_id, hold := get_state(handle)
                    ),
                ):
                    has_started = True
                    return self._run_body(hold, args, kwargs)
            except LockError as error:
                if message and self._should_defer(error, hold, has_started, writes.any):
                    if has_started:
                        args, kwargs, message.args, message.kwargs = load_snapshot()
                    self._defer_message(message, error)
                elif isinstance(error, LockBusy) and not hold and self.policy.on_busy == "skip":
                    logger.info("Task %s is skipped. %s", self._label, error)
                    return None
                else:
                    raise

    def _run_body(
        self, hold: HoldState, args: Sequence[object], kwargs: Mapping[str, object]
    ) -> object:
        if stored := self._find_record(lambda record: record.find_record_under_lock(hold)):
            return self._records[0].replay(stored)
        result = self.call_body(args, kwargs)
        for record in self._records:
            record.save_result(hold, result)
        return result

    def _should_defer(
        self, error: LockError, hold: HoldState | None, has_started: bool, has_committed: bool
    ) -> bool:
        """Return whether `error` defers the run. `hold` is `None` if the acquisition failed."""
        policy = self.policy
        if isinstance(error, LockLost) and hold:
            is_rolled_back = hold.options.atomic and not has_committed
            is_repeatable = self.is_idempotent or policy.once or is_rolled_back
            return is_repeatable and bool(losses := hold.losses) and TOO_LONG not in losses
        if not isinstance(error, LockBusy):
            return isinstance(error, LockUnavailable) and not has_started
        if hold:
            # The blocking transaction has lost the lock and may roll back, so "skip" also defers.
            return policy.on_busy != "raise" and _is_fence_busy(error, hold)
        return policy.on_busy == "defer" or _is_held_by(self._label, error)

    def _defer_message(self, message: TaskMessage, error: LockError) -> None:
        """Requeue `message` and raise `MessageIgnored`. If the requeue fails, sleep and return."""
        headers = message.headers = message.headers or {}
        if isinstance(error, LockLost):
            if headers.get(LOST_HEADER) == MAX_LOSSES:
                raise error
            headers[LOST_HEADER] = headers.get(LOST_HEADER, 0) + 1
        now = time.time()
        elapsed = max(0, now - headers.setdefault(DEFERRED_HEADER, int(now * 1000)) / 1000)
        if elapsed >= self.policy.max_defer:
            raise error
        delay = min(compute_delay(error, elapsed), self.policy.max_defer - elapsed)
        try:
            self.requeue_message(delay)
        except Exception as failure:
            if is_interrupt(failure):
                raise
            # If `message` is already acknowledged, this worker has the only copy.
            log = logger.debug if isinstance(failure, RequeueError) else logger.warning
            log(
                "Task %s waits in its worker, since it could not be sent back to its queue (%s).",
                self._label,
                type(failure).__name__,
            )
            time.sleep(min(max(delay, 0.5), MAX_POLL_INTERVAL))
            return
        log = logger.debug if isinstance(error, LockBusy) else logger.warning
        log("Task %s is deferred for %.2f s. %s", self._label, delay, error)
        raise MessageIgnored(f"Deferred. {error}") from None


def _create_snapshot[T](value: T) -> Callable[[], T]:
    """Return a function that restores a copy of `value`, which the task's body may mutate."""
    with suppress(pickle.PicklingError, TypeError, AttributeError):
        return partial(pickle.loads, pickle.dumps(value))
    return lambda: value


def _is_fence_busy(error: LockBusy, hold: HoldState) -> bool:
    """Return whether `error` means that a previous holder blocked the fence write of `hold`."""
    if error.after_commit or not isinstance(error.__cause__, DatabaseError):
        return False
    return hold.is_fence_pending(error.name)


def _is_held_by(label: str, error: LockBusy) -> bool:
    """Return whether the lock in `error` is held by `label`: a retried or killed earlier run."""
    label = label[:MAX_LABEL]
    if error.holder.startswith(label):
        return True
    try:  # `error.holder` describes only one holder
        return any(holder.label == label for holder in describe_lock(error.name).holders)
    except LockUnavailable:
        return True
