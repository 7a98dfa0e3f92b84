"""One database transaction, and the holds that it retains.

- Before each query, the holds in scope are checked and fenced.
- A hold whose block ends in the transaction is retained until the `on_commit` callbacks have run.
- The transaction never commits once a loss has been detected.

The cost of each step is independent of the number of holds already retained.
"""

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING
from weakref import ref

from django.db import Error
from django.db.transaction import TransactionManagementError

from distlock._core.attempts import Attempt
from distlock._holds import scope
from distlock._holds.state import HoldState, release_holds
from distlock._redis.clock import monotonic
from distlock._redis.wakeups import ThreadWakeup, run_blocking
from distlock.exceptions import LockError, LockLost, LockUnavailable

from . import commits, fence, orm_caches
from .backends.base import fetch_rows
from .checkpoints import Checkpoints
from .fence import ensure_fenced
from .statements import DML, Kind, Statement

if TYPE_CHECKING:
    from .guard import Guard

#: Minimum age in seconds at which a successor may terminate a transaction.
MIN_TERMINATION_AGE = fence.MIN_WAIT / 2


class Transaction:
    #: Whether a raw BEGIN opened the transaction in autocommit.
    is_begun_by_sql = False
    #: Whether the project has called `set_rollback(True)`.
    is_rollback_requested = False
    #: The `LockLost` that prevents the commit.
    loss: LockLost | None = None
    #: The error that prevents further queries, until a rollback to a savepoint.
    failure: Exception | None = None
    has_ended = has_committed = False
    # No hold is lost while `_loss_count == Attempt.losses` and `_safe_until` has not passed.
    _loss_count, _safe_until = -1, 0.0

    def __init__(self, guard: Guard) -> None:
        self._guard, self.connection, self._backend = guard, guard.connection, guard.backend
        self._began_at = monotonic()
        # Nothing commits under TestCase, where a fence row would stay locked until the test ends.
        self._is_in_test = guard.is_in_test()
        #: Whether the transaction has run a query, and so may have a snapshot.
        self._has_queried = guard.idle_query_count > 0 and not self._is_in_test
        #: The number of statements that may have written, excluding rolled-back statements.
        self.write_count = 0 if self._is_in_test else guard.idle_write_count
        self.fences = fence.Fences(self.connection)
        self.checkpoints = Checkpoints()
        self.holds: list[HoldState] = []
        # Ordered sets of the holds that need a fence, and of the holds that have guarded a query.
        self._unfenced: dict[HoldState, None] = {}
        self._used: dict[HoldState, None] = {}
        #: The scopes whose holds are all retained already, keyed by `id()`.
        self._known_scopes: dict[int, scope.Scope] = {}
        #: Maps a savepoint's name to `len(fences.steps)` and `write_count` at its creation.
        self._savepoints: dict[str, tuple[int, int]] = {}

    def retain_hold(self, hold: HoldState) -> None:
        if self not in hold.retainers:
            self.holds.append(hold)
            self._unfenced[hold] = None
            hold.retainers.add(self)  # last, so that an interrupted call is repeated

    def is_active(self) -> bool:
        return self is self._guard.current or self in self._guard.callback_transactions

    def detach_block(self, hold: HoldState, has_failed: bool) -> None:
        """Record that the block of `hold` has ended, with an exception if `has_failed`."""
        if has_failed and hold not in self._used:
            self._unfenced.pop(hold, None)  # later queries need not wait for a busy fence again
        if hold.exited_by:
            self._known_scopes = {}  # so that `is_guarding` detects a cancelled task's thread

    def mark_for_rollback(self, loss: LockLost) -> None:
        if not self.has_ended:
            self.loss = loss
            if self.connection.in_atomic_block:
                self.connection.needs_rollback = True

    def prepare_statement(self, statement: Statement) -> bool:
        """Check and fence the holds. Return whether `statement` was sent with the fences."""
        if self.holds or scope.get_innermost():
            if self.prepare_query(statement):
                self._has_queried = True
                return True
            if statement.may_write:
                self.fences.reject_borrowed_write()
            if statement.kind is Kind.MAY_COMMIT and self._backend.has_implicit_commits:
                fence.reject_under_fence(
                    self.connection,
                    "a procedure or DDL can commit the open transaction, and would then not be "
                    "fenced. Run it outside a transaction (atomic=False) or, if it never commits, "
                    "inside `with hold.unguarded():`.",
                )
        self._has_queried = True
        return False

    def record_statement(self, statement: Statement) -> None:
        self.write_count += statement.may_write
        if statement.kind not in DML and self._backend.has_implicit_commits:
            self.forget_fences()

    def prepare_query(self, statement: Statement | None = None) -> bool:
        innermost = scope.get_innermost()
        if not (self.holds or innermost):
            return False
        is_known = id(innermost) in self._known_scopes
        if is_known and not (self._unfenced or self.failure or self.loss) and self._is_current():
            return False
        try:
            self._check_holds()
            return not self.connection.needs_rollback and self._fence_holds(statement)
        except LockLost as loss:
            self.mark_for_rollback(loss)
            raise
        except LockError as error:
            self.failure = error
            raise

    def handle_error(self, error: Exception) -> None:
        """Handle a query's `error`. Raise `LockLost` if a successor terminated the session."""
        connection, cause = self.connection, error.__cause__
        if cause and connection.connection and self._backend.is_disconnected(connection, cause):
            for grant in [grant for hold in self.holds for grant in hold.exclusive_grants]:
                try:
                    grant.runtime.renew(grant)
                except LockUnavailable:
                    break
                if grant.is_lost():
                    self.mark_for_rollback(loss := LockLost(grant.name, grant.loss or ""))
                    raise loss from error
        if self.holds and self._backend.has_rolled_back(connection, cause):
            # Later statements would run in a new transaction, with no fence.
            self.failure = TransactionManagementError(
                "The database has rolled this transaction back, after an error that was caught. "
                "Let that error out of the transaction, and try all of it again."
            )
            self.failure.__cause__ = error

    def execute_savepoint(self, kind: Kind, name: str, send: Callable[[], object]) -> object:
        if kind is Kind.SAVEPOINT:
            # Write the fences before the savepoint. If its rollback undid them, a stale holder
            # could commit between this transaction's reads and its writes.
            try:
                self.prepare_query()
            except LockError:
                orm_caches.unwind_failed_entry(self.connection)
                raise
            self._savepoints[name] = len(self.fences.steps), self.write_count
            self.checkpoints.add_savepoint(name)
        elif kind is Kind.RELEASE:
            self._savepoints.pop(name, None)
        else:
            self.checkpoints.roll_back(name)
            step_count, self.write_count = self._savepoints.get(name, (0, self.write_count))
            self._mark_rolled_back_holds(step_count)
            self.forget_fences(step_count)
        result = send()
        if kind is Kind.ROLLBACK_TO:
            self.failure, self.is_rollback_requested = None, False
        return result

    def forget_fences(self, start_index: int = 0) -> None:
        self._unfenced.update(dict.fromkeys(self.fences.undo_steps(start_index)))

    def prepare_commit(self) -> None:
        if error := self.loss or self.failure:
            raise error
        self._retain_scope()
        if not self.holds:
            return
        connection, fences = self.connection, self.fences
        for hold in _get_guarded(self.holds):
            # Skip a hold that is fenced and whose block has ended: a later loss is harmless.
            if hold.is_open or not (fences.covered.issuperset(hold.grants) or self._is_in_test):
                hold.check()
        # Queries sent directly on the driver's connection bypass the guard, so fence them now.
        if self._unfenced and connection.connection and self._backend.has_begun(connection):
            self._fence_holds(None)
        for hold in _get_guarded(self._used):
            if not (self._is_in_test and hold.exclusive_grants):
                has_table = hold in fences.fenced_holds
                fence.verify_unfenced_grants(connection, hold, has_table, self.write_count > 0)
        is_old = fences.steps and monotonic() - self._began_at > MIN_TERMINATION_AGE
        if is_old and self._backend.has_sessions and not self._guard.has_failed():
            # Probe the session first: a COMMIT on a terminated session has an unknown outcome.
            try:
                with connection.wrap_database_errors:
                    fetch_rows(connection, "SELECT 1")
            except Error as error:
                self.handle_error(error)
                raise

    def end(self, is_committed: bool) -> None:
        self.has_ended, self.has_committed = True, is_committed
        self.checkpoints.end(is_committed)
        if self.fences.written:
            self.fences.withdraw()
            if not is_committed:
                self._mark_rolled_back_holds(0)
        has_written = is_committed and self.write_count > 0
        for hold in self._used:
            hold.has_committed = is_committed
            hold.has_written |= has_written
        if has_written:
            commits.record_write(under_lock=bool(self.holds or scope.get_innermost()))
        for grant in self.fences.written if is_committed else ():
            grant.committed_aliases.add(self.connection.alias)

    def release_holds(self) -> None:
        """Stop retaining `holds`, and release those that have no other retainer."""
        try:
            for hold in self.holds:
                hold.retainers.discard(self)
            if unretained := [hold for hold in self.holds if not hold.retainers]:
                run_blocking(release_holds(unretained, ThreadWakeup))
        except BaseException:
            for hold in self.holds:
                if not hold.is_retained():
                    hold.release_in_background()
            raise

    def _is_current(self) -> bool:
        return self._loss_count == Attempt.losses and monotonic() < self._safe_until

    def _check_holds(self) -> None:
        if error := self.loss or self.failure:
            raise error
        self._retain_scope()
        loss_count, is_current = Attempt.losses, self._is_current()
        safe_until = self._safe_until if is_current else math.inf
        for hold in _get_guarded(self._unfenced if is_current else self.holds):
            hold.check()
            safe_until = min(safe_until, hold.safe_until)
        if not scope.has_unguarded_grants():
            self._loss_count, self._safe_until = loss_count, safe_until

    def _retain_scope(self) -> None:
        node, new_nodes = scope.get_innermost(), []
        while node and id(node) not in self._known_scopes:
            new_nodes.append(node)
            node = node[1]
        for node in reversed(new_nodes):
            if scope.is_guarding(node[0], self.connection.alias):
                self.retain_hold(node[0])
            if not scope.has_unguarded_grants():
                self._known_scopes[id(node)] = node

    def _fence_holds(self, statement: Statement | None) -> bool:
        connection, holds, is_sent = self.connection, _get_guarded(self._unfenced), False
        if self._has_queried or len(holds) > 1:
            statement = None
        for hold in holds:
            if not self._is_in_test:
                # A `with` block always ends before the atomic() in which it began.
                is_nested = hold.handle is None and self._guard.is_begun_by_atomic
                if not is_nested and _may_outlast_transaction(hold):
                    # Commit the fences of `hold` separately, if BEGIN has not been sent yet.
                    with self._backend.suspend_transaction(connection) as is_suspended:
                        if is_suspended:
                            ensure_fenced(connection, [hold])
                has_snapshot = self._has_queried and hold not in self._used
                is_sent = ensure_fenced(connection, [hold], self.fences, statement, has_snapshot)
            self._used[hold] = None
            del self._unfenced[hold]
        return is_sent

    def _mark_rolled_back_holds(self, start_index: int) -> None:
        """Mark the holds that continue although a rollback undoes their only fence write."""
        alias = self.connection.alias
        for hold, grants in self.fences.steps[start_index:]:
            written = grants & self.fences.written
            if _may_outlast_transaction(hold) and any(
                alias not in grant.committed_aliases for grant in written
            ):
                fence.rolled_back_holds.add(ref(hold, fence.rolled_back_holds.discard))


def _may_outlast_transaction(hold: HoldState) -> bool:
    return hold.is_open and not hold.ends_with_transaction


def _get_guarded(holds: Iterable[HoldState]) -> list[HoldState]:
    if not scope.has_unguarded_grants():
        return list(holds)
    return [hold for hold in holds if not scope.is_unguarded(hold)]
