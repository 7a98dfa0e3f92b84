"""Executes statements in autocommit. Each write is fenced in its own transaction.

A probable read is sent in a way that cannot commit an unfenced write. If the database reports a
write, the statement is resent as a fenced write.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from typing import TYPE_CHECKING

from django.db import DatabaseError, Error

from distlock._holds import scope
from distlock._holds.state import HoldState
from distlock.exceptions import LockError

from . import boundaries, commits, fence
from .backends.base import NotSentError, create_second_connection
from .fence import Fences, ensure_fenced
from .results import buffer_results
from .statements import DML, Kind, Statement
from .typed import Connection

if TYPE_CHECKING:
    from .guard import Guard


def execute(guard: Guard, statement: Statement) -> object:
    if statement.kind is Kind.READ and _try_read(guard, statement):
        return statement.result
    try:
        with fence_write(guard, statement) as is_sent:
            if not is_sent:
                statement.send()
    except DatabaseError as error:
        is_refused = statement.is_fenced and guard.backend.is_transaction_forbidden(error.__cause__)
        if not is_refused or guard.has_driver_transaction():
            raise
        with fence_write(guard, statement, allows_transaction=False):
            statement.send()
    return statement.result


def _try_read(guard: Guard, statement: Statement) -> bool:
    """Return `False` if `statement` has had no effect, and must be sent as a write."""
    connection, holds = guard.connection, list[HoldState]()
    try:
        if not (holds := _check_holds(guard)):
            return False
        if guard.is_in_test():
            statement.send()
            return True
        if guard.has_driver_transaction():
            return False
        # Once the fences are committed, no earlier holder can change the rows being read.
        uncommitted = [hold for hold in holds if not fence.is_committed(hold, connection.alias)]
        if uncommitted and ensure_fenced(
            connection, holds, statement=None if statement.may_write else statement
        ):
            return True
        if guard.backend.send_read(statement, partial(fence.build_checks, connection, holds)):
            _record_write(holds)
    except NotSentError as error:
        statement.may_write |= error.has_tried_to_write
        return False
    except LockError:
        _record_refusal(connection)
        raise
    return True


@contextmanager
def fence_write(
    guard: Guard, statement: Statement, allows_transaction: bool = True
) -> Iterator[bool]:
    """Block successors while the caller sends `statement`. Yield `True` if it is already sent."""
    connection, backend = guard.connection, guard.backend
    try:
        holds = _check_holds(guard)
        for hold in holds:
            if not (hold.exclusive_grants and guard.is_in_test()):
                has_table = bool(fence.get_table(connection, hold))
                statement.is_fenced |= has_table
                if statement.may_write:
                    fence.verify_unfenced_grants(connection, hold, has_table, has_written=True)
        # SQLite has one writer, and its non-transactional statements (VACUUM) change no rows.
        if not (statement.is_fenced and (allows_transaction or backend.has_sessions)):
            yield False
        elif guard.has_driver_transaction():
            _fence_untracked_transaction(connection, holds, statement.may_write)
            yield False
        # A fence that is committed first survives a failed write, and blocks no other thread.
        elif ensure_fenced(connection, holds, statement=statement if allows_transaction else None):
            yield True
        elif allows_transaction and (statement.kind in DML or not backend.has_implicit_commits):
            with _open_transaction(guard, statement):
                yield False
        else:
            with _fence_from_second_connection(connection, holds):
                yield False
                if backend.has_lazy_results:
                    buffer_results(statement.cursor)
    except LockError:
        _record_refusal(connection)
        raise
    if statement.may_write:
        _record_write(holds)


def _check_holds(guard: Guard) -> list[HoldState]:
    """Return the holds that guard `guard.connection`. Raise `LockError` if a query is unsafe."""
    connection = guard.connection
    holds = [hold for hold in scope.get_holds() if scope.is_guarding(hold, connection.alias)]
    for hold in holds:
        hold.check()
    if holds and guard.backend.is_in_implicit_transaction(connection):
        raise LockError(
            f"Under lock {holds[0].name!r}, a pipeline cannot be fenced in autocommit. Put it "
            "in transaction.atomic(), or take the lock with atomic=True."
        )
    return holds


@contextmanager
def _open_transaction(guard: Guard, statement: Statement) -> Iterator[None]:
    try:
        boundaries.send_control_statement(guard, "BEGIN")
        boundaries.record_begin(guard)
        transaction = guard.get_transaction()
        transaction.prepare_statement(statement)
        yield
        if guard.backend.has_lazy_results:
            buffer_results(statement.cursor)
        transaction.record_statement(statement)
        boundaries.commit(guard, partial(boundaries.send_control_statement, guard, "COMMIT"))
    except BaseException:
        with suppress(Error):
            boundaries.roll_back(guard)
        raise


@contextmanager
def _fence_from_second_connection(connection: Connection, holds: list[HoldState]) -> Iterator[None]:
    """Lock the fence rows of `holds` on a second connection, for non-transactional SQL."""
    with closing(create_second_connection(connection)) as other:
        with scope.suspend_holds():  # connecting may make queries
            other.set_autocommit(False)
        # Exempt `other` from termination, which would unlock the rows but not stop the statement.
        with other.wrap_database_errors:
            other._distlock.backend.exempt_session(other)
        _fence_untracked_transaction(other, holds, may_write=True)
        yield


def _fence_untracked_transaction(
    connection: Connection, holds: list[HoldState], may_write: bool
) -> None:
    """Fence a transaction that Django has not opened, and whose end the guard cannot detect."""
    fences = Fences(connection)
    try:
        ensure_fenced(connection, holds, fences)
        if may_write:
            fences.reject_borrowed_write()
    finally:
        fences.withdraw()


def _record_write(holds: list[HoldState]) -> None:
    for hold in holds:
        hold.has_committed = hold.has_written = True
    commits.record_write(under_lock=scope.get_innermost() is not None)


def _record_refusal(connection: Connection) -> None:
    """Clear `has_committed`, so that the exit reports a loss even if `LockError` is caught."""
    for hold in scope.get_holds():
        if hold.guards_database(connection.alias):
            hold.has_committed = False
