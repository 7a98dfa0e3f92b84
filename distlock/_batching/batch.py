"""Runs one batch under its hold, and records the outcome of each item."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from copy import copy, deepcopy
from dataclasses import dataclass, field
from typing import Any

from django.db import DataError, IntegrityError, ProgrammingError
from django.db.models import Model

from distlock._db import commits
from distlock._db.atomic import LockAtomic
from distlock._holds.state import HoldState
from distlock._interrupts import is_interrupt
from distlock._redis.clock import monotonic
from distlock.exceptions import LockBusy, LockError, LockLost

#: Seconds. After a slower failure each item runs alone, since bisection repeats the failing item.
SLOW_FAILURE = 1.0


@dataclass(slots=True)
class Outcome:
    #: The item's return value, or an exception to raise in its caller.
    result: object
    has_committed_writes: bool


@dataclass(slots=True)
class _Attempt:
    """One transaction, for the items at `indexes`."""

    indexes: range
    atomic: LockAtomic
    committed_writes: commits.Commits = field(default_factory=commits.Commits)
    #: Whether an exception raised now comes from the batched function.
    is_running: bool = False
    #: The items' results, set when only the commit remains.
    results: list[Any] | None = None


class BatchConflictError(Exception):
    """Rolls back the current attempt without bisection, since no item is invalid."""


class _RollbackRequired(Exception):
    """The batched function has returned, but its transaction cannot commit."""


class _Aborted(BaseException):
    """Rolls back the current attempt after `Batch.abort()`."""


class Batch:
    """Runs `function` on a list of items. `instances` are the models in its other arguments.

    `store_results(indexes, results, can_commit)` runs last in each transaction, and returns the
    values for `outcomes`.
    """

    def __init__(
        self,
        function: Callable[[list[Any]], Any],
        instances: Sequence[Model],
        label: str,
        hold: HoldState,
        store_results: Callable[[range, list[Any], bool], list[Any]] | None = None,
    ) -> None:
        self._store_results = store_results
        self._function, self._instances, self._label, self.hold = function, instances, label, hold
        #: Outcomes by item index. An item with no outcome had no effect, and may be requeued.
        self.outcomes: dict[int, Outcome] = {}
        #: The exception that ended the latest attempt.
        self.failure: BaseException | None = None
        self._attempt: _Attempt | None = None
        self._is_aborted = False

    def process_items(self, items: list[Any], alias: str) -> None:
        pending = [range(len(items))] if items else []
        instances = self._instances if len(items) > 1 else ()
        while pending and not self._is_aborted:
            indexes, started_at = pending.pop(), monotonic()
            snapshots = [(instance, _copy_attributes(instance)) for instance in instances]
            self._attempt = attempt = _Attempt(indexes, LockAtomic(self.hold, alias))
            try:
                self._run_attempt(attempt, items[indexes.start : indexes.stop])
            except Exception as error:
                if is_interrupt(error):
                    raise
                self.hold.abort_atomics()  # if BEGIN failed
                if not self._is_item_error(attempt, error):
                    self.record_outcomes(error)
                    return
                # A rollback does not undo `self.balance -= amount`, which a retry would repeat.
                for instance, attributes in snapshots:
                    instance.__dict__ = attributes
                if len(indexes) == 1:
                    self.record_outcomes(error)
                else:
                    pending += reversed(_split_indexes(indexes, monotonic() - started_at))
            else:
                self.record_outcomes(None)

    def abort(self) -> None:
        """Make the batch's thread roll back when the function returns, and start no new attempt."""
        self._is_aborted = True

    def record_outcomes(self, error: BaseException | None) -> None:
        """Record the latest attempt's outcomes. An interrupt as `error` may leave no outcome."""
        if not (attempt := self._attempt) or attempt.indexes[-1] in self.outcomes:
            return
        self.failure = error
        if attempt.results is not None and (error is None or attempt.atomic.has_committed()):
            results = attempt.results
        elif error and not is_interrupt(error):
            results = [error] * len(attempt.indexes)
        elif attempt.results is not None or attempt.committed_writes.any:
            results = [self._create_unknown_outcome_error()] * len(attempt.indexes)
        else:
            return
        outcomes = [Outcome(result, attempt.committed_writes.any) for result in results]
        self.outcomes.update(zip(attempt.indexes, outcomes, strict=True))

    def record_loss(self, loss: LockLost) -> None:
        """Replace the latest results with `loss`, since no fenced commit confirms them."""
        for index in self._attempt.indexes if self._attempt else ():
            self.outcomes[index].result = loss

    def _run_attempt(self, attempt: _Attempt, items: list[Any]) -> None:
        self.hold.has_committed = self.hold.has_written = False
        token = commits.current.set(attempt.committed_writes)
        try:
            with attempt.atomic:
                attempt.is_running = True
                returned = self._function(items)
                results = list(returned) if _is_ordered(returned) else returned
                if self._is_aborted:
                    raise _Aborted
                if len(attempt.indexes) > 1 and attempt.atomic.cannot_commit():
                    raise _RollbackRequired(
                        f"{self._label} returned with its transaction marked for rollback."
                    )
                attempt.is_running = False
                self._validate_results(results, len(attempt.indexes))
                if self._store_results:
                    attempt.is_running = True  # one item's result may be unserializable
                    can_commit = not attempt.atomic.cannot_commit()
                    results = self._store_results(attempt.indexes, results, can_commit)
                    attempt.is_running = False
                # An exception in one item's callback must not skip others or hide the commit.
                attempt.atomic.log_callback_errors()
                attempt.results = results
        finally:
            commits.current.reset(token)

    def _validate_results(self, results: object, item_count: int) -> None:
        rule = f"{self._label} must return a list with one result for each item, in order"
        if not isinstance(results, list):
            raise TypeError(f"{rule}, not {type(results).__name__}. It has been rolled back.")
        if len(results) != item_count:
            raise ValueError(f"{rule}: {item_count}, not {len(results)}. It has been rolled back.")

    def _is_item_error(self, attempt: _Attempt, error: Exception) -> bool:
        """Return whether one item may have caused `error`, and the attempt has had no effect."""
        hold = self.hold
        # A write to another database has not been rolled back, and must not be repeated.
        if attempt.committed_writes.any or hold.losses or isinstance(error, BatchConflictError):
            return False
        if attempt.results is not None:
            return not attempt.atomic.has_committed() and _is_constraint_error(error)
        is_fence_busy = isinstance(error, LockBusy) and error.name in [g.name for g in hold.grants]
        return attempt.is_running and not is_fence_busy

    def _create_unknown_outcome_error(self) -> LockError:
        error = LockError(
            f"The leader of this batch of {self._label} was interrupted, possibly after a commit. "
            "Check whether the item was saved before you send it again."
        )
        error.after_commit = True
        return error


def _is_constraint_error(error: Exception) -> bool:
    """Return whether `error` is a deferred constraint or trigger failure, proving a rollback.

    Any other error during COMMIT may mean that only the database's reply was lost.
    """
    # psycopg2 reports PL/pgSQL's RAISE, SQLSTATE class P0, as InternalError.
    is_trigger_error = str(getattr(error.__cause__, "pgcode", "")).startswith("P0")
    return is_trigger_error or isinstance(error, IntegrityError | DataError | ProgrammingError)


def _copy_attributes(instance: Model) -> dict[str, Any]:
    attributes = vars(copy(instance))
    for model_field in instance._meta.concrete_fields:
        if isinstance(value := attributes.get(model_field.attname), dict | list):
            attributes[model_field.attname] = deepcopy(value)
    return attributes


def _is_ordered(results: object) -> bool:
    return isinstance(results, Iterable) and not isinstance(results, str | bytes | Mapping | Set)


def _split_indexes(indexes: range, failure_duration: float) -> list[range]:
    size = (len(indexes) + 1) // 2 if failure_duration < SLOW_FAILURE else 1
    return [indexes[start : start + size] for start in range(0, len(indexes), size)]
