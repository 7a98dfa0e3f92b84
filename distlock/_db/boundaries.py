"""Begins and ends a guard's transactions, whether Django, raw SQL or TestCase controls them.

Each `send` parameter performs the SQL operation. No `LockError` ever prevents a rollback.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from django.core.exceptions import ImproperlyConfigured
from django.db import Error

from distlock._holds import scope
from distlock.exceptions import LockError, LockLost

from . import callbacks, orm_caches, tables
from .backends.base import fetch_rows
from .fence import ensure_fenced
from .statements import Kind, parse_savepoint_name
from .transaction import Transaction

if TYPE_CHECKING:
    from .guard import Guard

type Send = Callable[[], object]


def execute_control_statement(guard: Guard, kind: Kind, sql: str, send: Send) -> object:
    """Handle a statement whose `kind` is in `CONTROL`."""
    if kind is Kind.BEGIN:
        if guard.current:
            guard.current.forget_fences()  # MySQL commits the open transaction
        prepare_begin(guard)
        result = send()
        record_begin(guard)
        return result
    if kind is Kind.COMMIT:
        return commit(guard, send)
    if kind is Kind.ROLLBACK:
        return roll_back(guard, send)
    name = parse_savepoint_name(sql)
    if guard.is_open():
        return guard.get_transaction().execute_savepoint(kind, name, send)
    # Under TestCase, the outermost savepoint represents the transaction.
    if kind is Kind.SAVEPOINT or not guard.current:
        return send()
    if kind is Kind.ROLLBACK_TO:
        return roll_back(guard, send)
    return commit(guard, send, partial(guard.connection.savepoint_rollback, name))


def send_control_statement(guard: Guard, sql: str) -> None:
    """Send `sql` (BEGIN, COMMIT or ROLLBACK) in autocommit, bypassing `guard`."""
    # SQLite rejects COMMIT and ROLLBACK after an error or executescript() ended the transaction.
    if sql == "BEGIN" or guard.has_driver_transaction() is not False:
        with guard.connection.wrap_database_errors:
            fetch_rows(guard.connection, sql)


def prepare_begin(guard: Guard) -> None:
    """Commit the fences of the holds that will outlast the new transaction.

    A rollback would undo a fence written in the transaction, while the code keeps the values read.
    """
    connection = guard.connection
    if not scope.get_innermost() or connection.in_atomic_block:
        return
    connection.close_if_health_check_failed()  # set_autocommit() would also reconnect
    connection.ensure_connection()
    if guard.is_open() or guard.has_driver_transaction():
        return
    try:
        for hold in scope.get_holds():
            if hold.is_open and not hold.is_opening_transaction(connection):
                # The transaction's first guarded query raises the suppressed errors again.
                with suppress(LockLost, ImproperlyConfigured):
                    if scope.is_guarding(hold, connection.alias):
                        hold.check()
                        ensure_fenced(connection, [hold])
    except LockError:
        orm_caches.unwind_failed_entry(connection)
        raise


def record_begin(guard: Guard) -> None:
    """Record on `guard` that a raw BEGIN has opened a transaction."""
    if guard.connection.autocommit:
        guard.idle_query_count = guard.idle_write_count = 0
        guard.get_transaction().is_begun_by_sql = True
        guard.update_transactional_guards()


def set_autocommit(guard: Guard, send: Send, autocommit: bool, is_atomic: bool) -> None:
    """Call `send`, which runs `on_commit` callbacks, then release the holds of `guard.ended`."""
    if not autocommit:
        prepare_begin(guard)
        if guard.connection.autocommit:
            guard.idle_query_count = guard.idle_write_count = 0
    ended, guard.ended = guard.ended, None
    enclosing, guard.is_begun_by_atomic = guard.callback_transactions, False
    try:
        if ended:
            guard.callback_transactions = (ended, *enclosing)
            if guard.connection.run_on_commit:
                callbacks.wrap_callbacks(ended)
        send()
        guard.is_begun_by_atomic = is_atomic
    except LockError as error:
        error.after_commit |= autocommit
        raise
    finally:
        guard.callback_transactions = enclosing
        guard.update_transactional_guards()
        if ended:
            _finish_transaction(ended)


def commit(guard: Guard, send: Send, send_rollback: Send | None = None) -> object:
    transaction = guard.current or (guard.get_transaction() if guard.is_open() else None)
    # PostgreSQL answers the COMMIT of a failed transaction with a rollback, and no error.
    has_failed = guard.has_failed()
    if transaction and (transaction.holds or transaction.loss or scope.get_innermost()):
        try:
            transaction.prepare_commit()
        except BaseException:
            # atomic() rolls back only after a DatabaseError, and SQLite would commit.
            try:
                send_rollback() if send_rollback else roll_back(guard)
            except Error:
                guard.connection.close()
            orm_caches.unwind_failed_exit(guard.connection)
            raise
        transaction.fences.withdraw()
    try:
        result = send()
    except BaseException:
        if not guard.has_driver_transaction():
            end_transaction(guard, is_committed=False)
        raise
    end_transaction(guard, is_committed=not has_failed)
    return result


def roll_back(guard: Guard, send: Send | None = None) -> object:
    if guard.current:
        guard.current.fences.withdraw()
    try:
        return (send or partial(send_control_statement, guard, "ROLLBACK"))()
    finally:
        end_transaction(guard, is_committed=False)


def close(guard: Guard, send: Send) -> None:
    if guard.current:
        guard.current.fences.withdraw()
    try:
        send()
    finally:
        if guard.connection.connection is None or guard.connection.closed_in_transaction:
            guard.is_connected = guard.is_begun_by_atomic = False
            end_transaction(guard, is_committed=False)


def end_transaction(guard: Guard, is_committed: bool) -> None:
    transaction, guard.current = guard.current, None
    guard.idle_query_count = guard.idle_write_count = 0
    guard.update_transactional_guards()
    if transaction:
        transaction.end(is_committed)
        if guard.is_begun_by_atomic and not guard.connection.in_atomic_block:
            guard.ended = transaction
        else:
            _finish_transaction(transaction)


def _finish_transaction(transaction: Transaction) -> None:
    if transaction.holds:
        transaction.release_holds()
        connection = transaction.connection
        is_idle = connection.autocommit and connection.connection
        if transaction.has_committed and transaction.fences.written and is_idle:
            tables.prune_if_due(connection)
