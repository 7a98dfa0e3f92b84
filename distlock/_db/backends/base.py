import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing, nullcontext, suppress
from typing import Any, NamedTuple

from django.db import Error
from django.db.backends.base.base import BaseDatabaseWrapper

from distlock._db.statements import Statement
from distlock._db.typed import Connection

TABLE = "distlock_fence"
#: The maximum lock timeout in seconds. The databases reject much larger values.
MAX_WAIT = 86400
_CLIENT_MULTI_STATEMENTS = 1 << 16

#: A fence row's `id` and `fence` columns.
type Row = tuple[int, int]
#: Identifies a transaction to `is_open`. With `has_sessions`, it starts with the session's id.
type TransactionId = tuple[Any, ...]
#: The driver's exception, which is the `__cause__` of Django's `DatabaseError`.
type Cause = BaseException | None


class NotSentError(Exception):
    """The statement had no effect, and the caller must resend it with separate fence queries."""

    def __init__(self, has_tried_to_write: bool = False) -> None:
        self.has_tried_to_write = has_tried_to_write


class Blocker(NamedTuple):
    """An open transaction that blocks a fence write."""

    session: int
    transaction: str


class Backend:
    """Base class, also used for unsupported databases, in which `find_table` finds no table."""

    #: Whether DDL or a procedure can commit an open transaction.
    has_implicit_commits = False
    #: Whether a statement may block COMMIT until its results have been read.
    has_lazy_results = True
    #: Whether one connection can terminate another connection's session.
    has_sessions = False

    # The fence table

    def find_table(self, connection: Connection) -> tuple[str | None, bool]:
        """Return the fence table's SQL name or `None`, and whether the database is read-only."""
        return None, False

    def write_fence(
        self, connection: Connection, table: str, row: Row, timeout: float, is_first: bool
    ) -> tuple[int, TransactionId]:
        """Lock `row`, increase its stored fence to `row[1]`, and return the stored fence.

        Two Redis primaries can give two holders the same fence. So if `is_first` is true and the
        stored fence already equals `row[1]`, the fence is incremented, which rejects both holders.
        """
        raise NotImplementedError

    def build_check_sql(self, connection: Connection, table: str, rows: Sequence[Row]) -> str:
        raise NotImplementedError

    def check_rows(self, connection: Connection, check_sql: str) -> bool:
        """Run `check_sql` to lock the fence rows, and return whether all fences are unchanged.

        A row that another transaction is writing counts as changed.
        """
        raise NotImplementedError

    def prune_rows(self, connection: Connection, table: str, age: int, limit: int) -> int:
        """Delete up to `limit` unlocked rows older than `age` seconds, and return the row count."""
        raise NotImplementedError

    # Statements

    def send_read(self, statement: Statement, build_checks: Callable[[], list[str]]) -> bool:
        """Send `statement`, a probable read, in autocommit. Return whether it wrote.

        A write commits only if `build_checks()` returns checks and all of them pass. Otherwise
        `NotSentError` is raised.
        """
        statement.send()
        return False

    def can_send_fenced(self, connection: Connection, statement: Statement | None) -> bool:
        return False

    def send_fenced(
        self,
        connection: Connection,
        table: str,
        rows: Sequence[Row],
        checks: list[str],
        statement: Statement | None,
    ) -> TransactionId:
        """Write `rows`, run `checks` and send `statement`, in one round trip and one transaction.

        Raises `NotSentError`, without waiting, if a row is locked or has another fence.
        """
        raise NotImplementedError

    def limit_lock_wait(
        self, connection: BaseDatabaseWrapper, seconds: float
    ) -> AbstractContextManager[None]:
        """Return a context manager in which row lock waits time out after `seconds`."""
        return nullcontext()

    # Other sessions

    def is_open(self, connection: Connection, table: str, transaction_id: TransactionId) -> bool:
        """Return whether `transaction_id` is still open, in the database of `connection`."""
        raise NotImplementedError

    def exempt_session(self, connection: Connection) -> None:
        """Exclude `connection`, which runs only one transaction, from `find_blockers`."""

    def find_blockers(self, connection: Connection, table: str, row: Row) -> list[Blocker]:
        """Return distlock's transactions that block another connection's write of `row`."""
        return []

    def terminate_session(self, connection: Connection, blocker: Blocker) -> bool:
        """Terminate `blocker.session` and return `True`, unless its transaction has ended."""
        return False

    # The state of the driver's connection

    def is_in_transaction(self, connection: Connection) -> bool | None:
        """Return whether `connection` has a transaction, or `None` if the driver cannot tell."""
        return None

    def is_in_implicit_transaction(self, connection: Connection) -> bool:
        """Return whether the driver groups statements in autocommit, as a pipeline does."""
        return False

    def suspend_transaction(self, connection: Connection) -> AbstractContextManager[bool]:
        """Switch to autocommit and yield `True`, or yield `False` if BEGIN was already sent."""
        return nullcontext(False)

    def has_begun(self, connection: Connection) -> bool:
        """Return whether the transaction may have run queries that bypassed Django's cursors."""
        return True

    def has_failed(self, connection: Connection) -> bool:
        """Return whether the transaction of `connection` has failed, and can only roll back."""
        return False

    def has_stale_reads(self, connection: Connection) -> bool:
        """Return whether transactions on `connection` reuse the snapshot of their first read."""
        return False

    # Errors

    def is_busy(self, error: Cause) -> bool:
        return False

    def is_unusable(self, error: Cause) -> bool:
        """Return whether `error` reports a missing or unwritable fence table."""
        return False

    def is_disconnected(self, connection: Connection, error: Cause) -> bool:
        return False

    def has_rolled_back(self, connection: Connection, error: Cause) -> bool:
        """Return whether `error` rolled back the transaction, which Django does not detect."""
        return False

    def is_transaction_forbidden(self, error: Cause) -> bool:
        """Return whether `error` reports a statement that cannot run in a transaction."""
        return False

    def is_secondary_error(self, error: Cause) -> bool:
        """Return whether `error` only reports that the transaction had already failed."""
        return False


def open_driver_cursor(connection: BaseDatabaseWrapper) -> closing[Any]:
    """Return a cursor that bypasses the guard, execute wrappers and query counts."""
    return closing(connection.create_cursor())


def restore_connection(connection: BaseDatabaseWrapper) -> None:
    """Prepare `connection` for `open_driver_cursor`, even if an error has broken its session."""
    if connection.connection and not connection.is_usable():
        with suppress(Error):  # mysqlclient raises an error when a closed connection is closed
            connection.close()
    connection.cursor().close()  # connects, and selects the schema of django-tenants


def wait_until(condition: Callable[[], object]) -> None:
    """Poll `condition` until it is true, for at most about one second."""
    for _ in range(100):
        if condition():
            return
        time.sleep(0.01)


def create_second_connection[C: BaseDatabaseWrapper](connection: C) -> C:
    """Return a copy of `connection` that bypasses the pool, which waiters may have exhausted."""
    other = connection.copy()
    options = other.settings_dict["OPTIONS"]
    options.pop("pool", None)
    if other.vendor == "mysql":  # PyMySQL disables multiple statements by default
        options["client_flag"] = options.get("client_flag", 0) | _CLIENT_MULTI_STATEMENTS
    return other


def is_in_pipeline(connection: BaseDatabaseWrapper) -> bool:
    driver = connection.connection
    return hasattr(driver, "pgconn") and bool(driver.pgconn.pipeline_status)


def fetch_rows(connection: BaseDatabaseWrapper, sql: str, *params: object) -> Any:
    with open_driver_cursor(connection) as cursor:
        # In psycopg's pipeline mode, exiting a nested pipeline waits for the result.
        with connection.connection.pipeline() if is_in_pipeline(connection) else nullcontext():
            cursor.execute(sql, params or None)
        return cursor.fetchall() if cursor.description else None
