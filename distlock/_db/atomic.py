"""The transaction of `atomic=True`. The enclosed code may have been written for autocommit."""

import sys
from collections.abc import Callable
from functools import partial

from django.db import DatabaseError, Error, transaction
from django.db.transaction import TransactionManagementError

from distlock._holds.state import HoldState
from distlock._interrupts import find_interrupt, is_interrupt
from distlock._logging import logger
from distlock.exceptions import LockLost

from .fence import DatabaseWait
from .typed import get_connection

_SAVEPOINT_HINT = (
    "The lock runs this code in a transaction. Put a query whose error you catch in a "
    "transaction.atomic() of its own, or take the lock with atomic=False."
)
_OPT_OUT_HINT = (
    "The lock runs this code in a transaction. To do without, take it with atomic=False."
)


class LockAtomic:
    """As `transaction.atomic(alias)`, but commits only while `hold` is held, and never rolls back
    silently."""

    is_async = False

    def __init__(self, hold: HoldState, alias: str) -> None:
        self._hold = hold
        connection = self.connection = get_connection(alias)
        self._block = transaction.atomic(alias)
        self._is_outermost = connection.get_autocommit()
        self._depth = len(connection.atomic_blocks), len(connection.savepoint_ids)

    def __enter__(self) -> None:
        connection = self.connection
        self._hold.open_atomics += (self,)
        if connection.vendor == "sqlite":  # BEGIN IMMEDIATE waits for the database's write lock
            with DatabaseWait(connection, self._hold.grants[0]):
                self._block.__enter__()
        else:
            self._block.__enter__()
        self._transaction = connection._distlock.get_transaction()
        self._transaction.retain_hold(self._hold)
        self._hold.ends_with_transaction = True
        self._initial_effects = self._count_effects()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error:
                self._add_hint(error)
            else:
                self._verify_commit()
        except BaseException as refusal:
            error = refusal
            raise
        finally:
            self._exit_block(error)
            self._hold.open_atomics = self._hold.open_atomics[:-1]
            if loss := self._transaction.loss:
                # A rollback to a savepoint resets Django's needs_rollback.
                self._transaction.mark_for_rollback(loss)

    def _exit_block(self, error: BaseException | None) -> None:
        handled = sys.exception()
        try:
            self._block.__exit__(type(error) if error else None, error, None)
        except Error as failure:
            # After an interrupted commit, Django's clean-up fails and would hide the interrupt.
            if interrupt := find_interrupt(failure, handled):
                raise interrupt from None
            raise

    async def end(self, error: BaseException | None) -> None:
        self.__exit__(None, error, None)

    def abort(self) -> None:
        """Roll back whatever an interrupt has left open, and restore the connection's state."""
        connection, (block_count, savepoint_count) = self.connection, self._depth
        if connection is not get_connection(connection.alias):
            return  # the block is being garbage-collected on another thread
        if self._is_outermost:
            self._reset_connection()
        elif connection.atomic_blocks[-1:] == [self._block]:
            self._block.__exit__(GeneratorExit, GeneratorExit(), None)
        elif len(connection.savepoint_ids) > savepoint_count:
            del connection.atomic_blocks[block_count:], connection.savepoint_ids[savepoint_count:]
            connection.needs_rollback = True

    def _reset_connection(self) -> None:
        connection = self.connection
        connection.atomic_blocks.clear()
        connection.savepoint_ids.clear()
        connection.in_atomic_block = connection.needs_rollback = False
        if connection.closed_in_transaction:
            connection.connection = None
        if connection.connection is not None:
            try:
                connection.rollback()
                connection.set_autocommit(True)
            except Error:
                connection.close()

    def cannot_commit(self) -> bool:
        return self.connection.needs_rollback or self.connection._distlock.has_failed()

    def has_committed(self) -> bool:
        return self._transaction.has_committed

    def log_callback_errors(self) -> None:
        """Log the errors of pending `on_commit` callbacks. `robust=True` swallows interrupts."""
        if self._is_outermost:
            self.connection.run_on_commit = [
                (savepoints, partial(_call_and_log_error, callback), False)
                for savepoints, callback, _ in self.connection.run_on_commit
            ]

    def _verify_commit(self) -> None:
        connection, current = self.connection, self._transaction
        try:
            self._hold.check()
        except LockLost as loss:
            current.mark_for_rollback(loss)
            raise
        if error := current.loss or current.failure:
            raise error
        if current.is_rollback_requested or not self.cannot_commit():
            return
        connection.needs_rollback = True
        # Without new writes or callbacks, the rollback loses nothing that autocommit would save.
        if self._count_effects() != self._initial_effects:
            raise TransactionManagementError(
                f"Nothing was saved under lock {self._hold.name!r}, because a database error was "
                f"caught. {_SAVEPOINT_HINT}"
            ) from connection.rollback_exc

    def _count_effects(self) -> tuple[int, int]:
        return self._transaction.write_count, len(self.connection.run_on_commit)

    def _add_hint(self, error: BaseException) -> None:
        """Add the fix to the message of an `error` that would not have occurred in autocommit."""
        # Read only a string argument: str() of another object may run a query or raise.
        text, backend = next(iter(error.args), None), self.connection._distlock.backend
        if not isinstance(text, str) or "The lock runs this code" in text:
            return
        if isinstance(error, RuntimeError) and text.startswith("A durable atomic block"):
            error.args = (f"{text} {_OPT_OUT_HINT}",)
        elif isinstance(error, TransactionManagementError):
            error.args = (f"{text} {_SAVEPOINT_HINT}",)
        elif isinstance(error, DatabaseError) and backend.is_transaction_forbidden(error.__cause__):
            error.args = (f"{text}\n{_OPT_OUT_HINT}",)
        elif isinstance(error, DatabaseError) and backend.is_secondary_error(error.__cause__):
            error.args = (f"{text}\n{_SAVEPOINT_HINT}",)


def _call_and_log_error(callback: Callable[[], object]) -> None:
    try:
        callback()
    except Exception as error:
        if is_interrupt(error):
            raise
        logger.exception("The on_commit callback %r failed.", callback)
