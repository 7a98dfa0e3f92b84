"""Maintains the fence table, which stores the highest fence of each lock name in one row.

- A holder *writes* its fence to the row before its first query. The write waits for the previous
  holder's transaction. Once committed, the fence excludes earlier holders permanently.
- Each later transaction *checks* that the row still has the holder's fence, and locks the row
  against a successor's write until the transaction ends.
- A holder's second connection must not wait for the first connection's uncommitted fence. It
  *borrows* that fence, for reads only, since no successor would wait for its commit.

`ensure_fenced` selects one of these three operations for each statement.
"""

import math
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from hashlib import blake2b
from weakref import ref

from django.db import DatabaseError

from distlock._core.attempts import NEVER
from distlock._holds import scope
from distlock._holds.grant import Grant
from distlock._holds.state import HoldState
from distlock._redis.clock import monotonic
from distlock._redis.wakeups import ThreadWakeup, run_blocking
from distlock.exceptions import LockBusy, LockError, LockUnavailable

from . import tables
from .backends.base import NotSentError, Row, TransactionId
from .former_holders import MAX_GRACE_PERIOD, SessionTerminator
from .statements import Statement
from .typed import Connection

#: Minimum fence wait in seconds, so that even `wait=0` allows a predecessor's commit to finish.
MIN_WAIT = 1.0
#: The database does not report lock waits, so only statements slower than this (seconds) count.
MIN_REPORTED_WAIT = 0.02
#: The `holder` text of a database wait event, by the event's `where` value.
HOLDERS = {
    "fence": "another transaction that is still open",
    "row": "a transaction that has locked its row",
}

#: The open holds whose only fence write was rolled back. Weak references do not delay a release.
rolled_back_holds: set[ref[HoldState]] = set()


class Fences:
    """The fence rows that one transaction has locked."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.covered: set[Grant] = set()
        self.written: set[Grant] = set()
        self.borrowed: set[Grant] = set()
        #: Each fenced hold, in order, with the grants that it added to `covered`.
        self.steps: list[tuple[HoldState, set[Grant]]] = []
        #: The holds that have been fenced at any time, even before a rollback to a savepoint.
        self.fenced_holds: set[HoldState] = set()
        # Grants reference `token`, not `self`, so that a dead thread's holds can be collected.
        self.token = object()

    def add_hold(self, hold: HoldState) -> None:
        self.steps.append((hold, grants := set(hold.exclusive_grants) - self.covered))
        self.covered |= grants
        self.fenced_holds.add(hold)

    def undo_steps(self, start_index: int) -> list[HoldState]:
        """Remove and return the holds of `steps[start_index:]`. Call this before a rollback."""
        undone = self.steps[start_index:]
        del self.steps[start_index:]
        for _, grants in undone:
            self.withdraw(grants & self.written)
            self.covered -= grants
            self.written -= grants
            self.borrowed -= grants
        return [hold for hold, _ in undone]

    def withdraw(self, grants: set[Grant] | None = None) -> None:
        """Stop other connections from borrowing `grants`. Call this before the transaction ends."""
        for grant in self.written if grants is None else grants:
            grant.fence_writers.pop(self.token, None)

    def reject_borrowed_write(self) -> None:
        for grant in self.borrowed:
            verify_in_redis([grant])
            raise LockError(
                f"Lock {grant.name!r} has its fence in an open transaction on another connection, "
                "so a write on this one cannot be fenced. Write on that thread and alias, or take "
                "the lock outside any transaction, with atomic=False. For a write that needs no "
                "fence, such as a log entry, use `with hold.unguarded():`."
            )


def ensure_fenced(
    connection: Connection,
    holds: Sequence[HoldState],
    fences: Fences | None = None,
    statement: Statement | None = None,
    has_snapshot: bool = False,
) -> bool:
    """Fence `holds` in the transaction of `fences`, or commit their fences if `fences` is `None`.

    Return whether `statement` has been sent in the same request, which saves a round trip.
    `has_snapshot` is whether the transaction made a query before these holds joined it.
    """
    alias, is_sent, has_written = connection.alias, False, False
    if not (fences or statement):
        holds = [hold for hold in holds if not is_committed(hold, alias)]
    targets = {hold: table for hold in holds if (table := get_table(connection, hold))}
    if statement and targets:
        is_sent = _try_single_request(connection, targets, fences, statement)
    for hold, table in targets.items():
        grants = hold.exclusive_grants
        if not (is_sent or (not fences and is_committed(hold, alias))):
            has_written = True
            if len(grants) == 1 or not _try_single_request(connection, {hold: table}, fences, None):
                _lock_rows(connection, table, hold, fences, has_snapshot)
        if fences:
            fences.add_hold(hold)
    if not fences and (has_written or is_sent):
        tables.prune_if_due(connection)
    return is_sent


def get_table(connection: Connection, hold: HoldState) -> str | None:
    """Return the fence table, or `None` if `hold` cannot be fenced in this database."""
    if not hold.exclusive_grants:
        return None
    return tables.find_table(connection, is_named=hold.options.using == connection.alias)


def get_row_key(key: bytes) -> int:
    """Return a 64-bit hash of `key`, since names may be long, contain NUL, or differ in case."""
    return int.from_bytes(blake2b(key, digest_size=8).digest(), signed=True)


def build_checks(connection: Connection, holds: list[HoldState]) -> list[str]:
    """Return a fence check for each of `holds`, or `[]` if any hold lacks a committed fence."""
    checks = []
    for hold in holds:
        table = len(hold.exclusive_grants) == len(hold.grants) and get_table(connection, hold)
        if not (table and is_committed(hold, connection.alias)):
            return []
        checks.append(_get_check_sql(connection, table, hold))
    return checks


def verify_in_redis(grants: list[Grant]) -> None:
    """Raise `LockLost` if any of `grants` is lost. Without Redis, rely on the verified leases."""
    with suppress(LockUnavailable):
        for grant in grants:
            grant.runtime.renew(grant)
    for grant in grants:
        run_blocking(grant.runtime.wait_until_verified(grant, ThreadWakeup, math.inf))
        grant.check()


def verify_unfenced_grants(
    connection: Connection, hold: HoldState, has_table: bool, has_written: bool
) -> None:
    """Before a commit, verify in Redis the grants of `hold` that no fence row protects."""
    fenced = hold.exclusive_grants
    if not has_table:
        if has_written and fenced:
            tables.warn_of_unfenced_write(connection.alias)
        verify_in_redis(hold.grants)
    elif len(fenced) < len(hold.grants):
        verify_in_redis([grant for grant in hold.grants if grant not in fenced])


def reject_under_fence(connection: Connection, reason: str) -> None:
    for hold in scope.get_holds():
        if hold.exclusive_grants and scope.is_guarding(hold, connection.alias):
            raise LockError(f"Under lock {hold.name!r}, {reason}")


def reject_rolled_back_holds(connection: Connection) -> None:
    """Raise `LockError` if a hold's only fence write was rolled back, so its reads may be stale."""
    for hold in scope.get_holds() if rolled_back_holds else ():
        if ref(hold) in rolled_back_holds and scope.is_guarding(hold, connection.alias):
            raise LockError(
                f"Lock {hold.name!r} was taken inside a transaction or savepoint that has rolled "
                "back, so what was read there may have changed. Take the lock before the "
                "transaction begins, or release it and start again."
            )


def _get_row(grant: Grant, alias: str) -> Row:
    return get_row_key(grant.key), grant.accepted_fences.get(alias, grant.fence)


def is_committed(hold: HoldState, alias: str) -> bool:
    if alias not in hold.committed_aliases:
        for grant in hold.exclusive_grants:
            if alias not in grant.committed_aliases:
                return False
        hold.committed_aliases.add(alias)
    return True


def _get_check_sql(connection: Connection, table: str, hold: HoldState) -> str:
    """Return the cached fence check of `hold`, whose fences must be committed and so constant."""
    if (key := (connection.alias, table)) not in hold.check_sql:
        rows = [_get_row(grant, connection.alias) for grant in hold.exclusive_grants]
        hold.check_sql[key] = connection._distlock.backend.build_check_sql(connection, table, rows)
    return hold.check_sql[key]


def _may_be_pruned(grant: Grant) -> bool:
    """Return whether `grant` was confirmed so long ago that a successor's row may be pruned."""
    return monotonic() - grant.confirmed_at > tables.RETENTION / 2


def _try_single_request(
    connection: Connection,
    targets: dict[HoldState, str],
    fences: Fences | None,
    statement: Statement | None,
) -> bool:
    """Send the fences of `targets` with `statement`. Return `False` if neither took effect."""
    backend, alias = connection._distlock.backend, connection.alias
    if not backend.can_send_fenced(connection, statement):
        return False
    checks, grants = list[str](), dict[Grant, None]()
    for hold, table in targets.items():
        if not fences and is_committed(hold, alias):
            checks.append(_get_check_sql(connection, table, hold))
        else:
            grants |= dict.fromkeys(hold.exclusive_grants)
    with ExitStack() as stack:
        for grant in grants:
            # The holder's other threads wait for `statement`, so only the owner may send it.
            if grant.owner != scope.get_current_owner() or _may_be_pruned(grant):
                return False
            if not grant.mutex.acquire(blocking=False):
                return False
            stack.callback(grant.mutex.release)
            if grant.fence_writers or grant.committed_aliases:
                return False
        rows = [_get_row(grant, alias) for grant in grants]
        try:
            transaction_id = backend.send_fenced(connection, table, rows, checks, statement)
        except NotSentError:
            return False
        for grant, row in zip(grants, rows, strict=True):
            grant.sessions += transaction_id[:1]
            if fences or not statement:  # a loss cannot undo a committed statement
                _check_after_write(grant)
            _record_write(connection, grant, row, fences, transaction_id)
    return True


def _lock_rows(
    connection: Connection, table: str, hold: HoldState, fences: Fences | None, has_snapshot: bool
) -> None:
    """Check, borrow or write each fence of `hold` that `fences` does not cover. This may block."""
    alias, backend = connection.alias, connection._distlock.backend
    grants = [grant for grant in hold.exclusive_grants if not (fences and grant in fences.covered)]
    if not grants or (
        fences and is_committed(hold, alias) and _check_rows(connection, table, hold)
    ):
        return
    options = hold.options
    timeout = max(MIN_WAIT, options.lease if options.wait == math.inf else options.wait)
    for grant in grants:
        if not fences and alias in grant.committed_aliases:
            continue
        with DatabaseWait(connection, grant):
            if has_snapshot and backend.has_stale_reads(connection):
                raise LockError(
                    f"Lock {grant.name!r} was taken after the first read of a REPEATABLE READ "
                    "transaction, which would not see the last holder's writes. Take the lock "
                    "first, or use READ COMMITTED."
                )
            with _GrantMutex(grant, timeout):
                _lock_row(connection, table, grant, fences, timeout)


def _check_rows(connection: Connection, table: str, hold: HoldState) -> bool:
    try:
        with DatabaseWait(connection, hold.grants[0]):
            if connection._distlock.backend.check_rows(
                connection, _get_check_sql(connection, table, hold)
            ):
                return True
    except LockBusy:
        verify_in_redis(hold.exclusive_grants)
        raise
    # Check Redis: a successor may have locked the row, and keep its reads after a rollback.
    verify_in_redis(hold.exclusive_grants)
    return False


def _lock_row(
    connection: Connection, table: str, grant: Grant, fences: Fences | None, timeout: float
) -> None:
    alias, backend = connection.alias, connection._distlock.backend
    for vendor, transaction_id in list(grant.fence_writers.values()):
        if vendor == connection.vendor and backend.is_open(connection, table, transaction_id):
            if fences:
                fences.borrowed.add(grant)
            return None
    row, is_first = _get_row(grant, alias), alias not in grant.accepted_fences
    # The fence may be committed through another alias, whose open transaction would block a write.
    if grant.committed_aliases and backend.check_rows(
        connection, backend.build_check_sql(connection, table, [row])
    ):
        return _record_write(connection, grant, row, None, ())
    try:
        if is_first and backend.has_sessions:  # later blockers may be the holder's sessions
            grant.on_stall = SessionTerminator(connection, table, row, grant)
            grant.stall_deadline = monotonic() + min(MAX_GRACE_PERIOD, timeout / 2)
        highest, transaction_id = backend.write_fence(connection, table, row, timeout, is_first)
    finally:
        grant.on_stall, grant.stall_deadline = None, NEVER
    if backend.has_sessions:
        grant.sessions += transaction_id[:1]
    if highest > row[1] and is_first:
        # If Redis's clock has moved backwards, the current holder has the lower fence. Redis is
        # queried after the row was read, so a grant that Redis confirms is newer than the row.
        grant.runtime.renew(grant, lowest_fence=highest + 1)
        grant.check()
        row = _get_row(grant, alias)
        highest, transaction_id = backend.write_fence(connection, table, row, timeout, is_first)
    if highest > row[1]:
        grant.mark_lost("a later holder has used the database")
    _check_after_write(grant)
    return _record_write(connection, grant, row, fences, transaction_id)


def _check_after_write(grant: Grant) -> None:
    """Check `grant` after its fence write, which may have outlasted the lease or `RETENTION`."""
    if _may_be_pruned(grant):
        grant.runtime.renew(grant)
    grant.check()


def _record_write(
    connection: Connection,
    grant: Grant,
    row: Row,
    fences: Fences | None,
    transaction_id: TransactionId,
) -> None:
    grant.accepted_fences[connection.alias] = row[1]
    if fences:
        fences.written.add(grant)
        grant.fence_writers[fences.token] = connection.vendor, transaction_id
    else:
        grant.committed_aliases.add(connection.alias)


class _GrantMutex:
    """Acquires `grant.mutex` for a block, or raises `LockBusy` after `timeout`."""

    def __init__(self, grant: Grant, timeout: float) -> None:
        self._grant, self._timeout = grant, timeout

    def __enter__(self) -> None:
        mutex = self._grant.mutex
        if not (mutex.acquire(blocking=False) or mutex.acquire(timeout=self._timeout)):
            raise LockBusy(self._grant.name, HOLDERS["fence"])

    def __exit__(self, *exception: object) -> None:
        self._grant.mutex.release()


class DatabaseWait:
    """Times a block that may wait for another transaction, and converts a timeout to `LockBusy`."""

    def __init__(self, connection: Connection, grant: Grant, where: str = "fence") -> None:
        self._connection, self._grant, self._where = connection, grant, where

    def __enter__(self) -> None:
        self._started_at = monotonic()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        waited, holder, busy = monotonic() - self._started_at, HOLDERS[self._where], None
        try:
            if error:
                self._convert_error(error)
        except LockBusy as converted:
            busy = converted
            raise
        finally:
            if busy or waited > MIN_REPORTED_WAIT:
                self._grant.emit_database_wait(self._where, waited, busy, holder)

    def _convert_error(self, error: BaseException) -> None:
        connection = self._connection
        try:
            with connection.wrap_database_errors:
                raise error
        except DatabaseError as wrapped:
            backend, cause = connection._distlock.backend, wrapped.__cause__
            if cause and backend.is_busy(cause):
                raise LockBusy(self._grant.name, HOLDERS[self._where]) from wrapped
            if cause and self._where == "fence" and backend.is_unusable(cause):
                raise tables.create_unusable_error(connection) from wrapped
            raise
