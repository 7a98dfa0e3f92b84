import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, cast

from django.db import DatabaseError
from django.db.backends.base.base import BaseDatabaseWrapper

from distlock._db.origins import Origin
from distlock._db.results import buffer_results
from distlock._db.statements import Statement
from distlock._db.typed import Connection

from .base import (
    MAX_WAIT,
    TABLE,
    Backend,
    Blocker,
    Cause,
    NotSentError,
    Row,
    TransactionId,
    fetch_rows,
    open_driver_cursor,
    wait_until,
)

if TYPE_CHECKING:
    from django.db.backends.mysql.base import DatabaseWrapper

_DEADLOCK, _LOCK_TIMEOUT, _READ_ONLY_TRANSACTION = 1213, 1205, 1792
# Errors that roll back the transaction: deadlock, full lock table, MariaDB's snapshot conflict.
_ROLLBACK_ERRORS = {_DEADLOCK, 1206, 1020}
# Deadlock, lock wait timeout, NOWAIT, and MySQL's and MariaDB's statement timeouts.
_BUSY = {_DEADLOCK, _LOCK_TIMEOUT, 3572, 3024, 1969}
_DATABASE_ID = "CONCAT_WS(' ', @@hostname, @@port, DATABASE())"
_IS_EXPIRED = "stamped_at < UTC_TIMESTAMP() - INTERVAL %s SECOND"
_NO_SUCH_SESSION = 1094
_CACHE_SIZE = 4096
# Selects the current account's sessions whose row lock blocks a statement, with the lock mode.
_BLOCKERS = """
    SELECT owner.trx_mysql_thread_id, owner.trx_id, locks.lock_mode FROM {waits}
    JOIN information_schema.innodb_trx waiter ON waiter.trx_id = {waiter}
    JOIN information_schema.innodb_trx owner ON owner.trx_id = {owner}
    JOIN information_schema.processlist session ON session.id = owner.trx_mysql_thread_id
    WHERE INSTR(waiter.trx_query, %s) AND locks.lock_type = 'RECORD'
      AND session.user = SUBSTRING_INDEX(USER(), '@', 1) AND session.db = DATABASE()
      AND IS_FREE_LOCK(CONCAT('distlock:spared:', session.id))
""".format
_MARIADB_BLOCKERS = _BLOCKERS(
    waits="information_schema.innodb_lock_waits "
    "JOIN information_schema.innodb_locks locks ON lock_id = blocking_lock_id",
    waiter="requesting_trx_id",
    owner="blocking_trx_id",
)
_MYSQL_BLOCKERS = _BLOCKERS(
    waits="performance_schema.data_lock_waits "
    "JOIN performance_schema.data_locks locks ON engine_lock_id = blocking_engine_lock_id",
    waiter="requesting_engine_transaction_id",
    owner="blocking_engine_transaction_id",
)
# One request, so that the session cannot start another transaction while this process is paused.
_KILL = """
    SET @session = (
        SELECT trx_mysql_thread_id FROM information_schema.innodb_trx
        WHERE trx_mysql_thread_id = %s AND trx_id = %s
    );
    KILL @session
"""


class MySQL(Backend):
    has_sessions = has_implicit_commits = True

    def __init__(self) -> None:
        #: Hashes of ORM queries that succeeded in a read-only transaction. The server rejects a
        #: possible write before execution, so the outcome does not depend on the parameters.
        self._verified_reads: set[int] = set()

    def find_table(self, connection: Connection) -> tuple[str | None, bool]:
        try:
            fetch_rows(connection, f"SELECT 1 FROM {TABLE} WHERE FALSE")  # starts no snapshot
        except connection.Database.Error as error:
            if error.args[0] not in {1142, 1146}:  # no privilege, no such table
                raise
            return None, False
        return TABLE, fetch_rows(connection, "SELECT @@read_only")[0][0] not in (0, "OFF")

    def write_fence(
        self, connection: Connection, table: str, row: Row, timeout: float, is_first: bool
    ) -> tuple[int, TransactionId]:
        key, fence = row
        with self.limit_lock_wait(connection, timeout):
            fetch_rows(
                connection,
                f"INSERT INTO {table} (id, fence, stamped_at) "
                f"VALUES ({key}, {fence}, UTC_TIMESTAMP()) ON DUPLICATE KEY "
                f"UPDATE fence = GREATEST(fence, {fence}) + ({is_first} AND fence = {fence}), "
                "stamped_at = UTC_TIMESTAMP()",
            )
            # A locking read sees the latest row, and starts no snapshot.
            sql = f"SELECT fence, CONNECTION_ID(), {_DATABASE_ID} FROM {table} WHERE id = {key}"
            [(highest, *session)] = fetch_rows(connection, f"{sql} FOR UPDATE")
        return highest, tuple(session)

    def send_read(self, statement: Statement, build_checks: Callable[[], list[str]]) -> bool:
        connection = statement.cursor.db
        key = hash((connection.alias, connection.settings_dict["NAME"], statement.sql))
        if key in self._verified_reads:
            statement.send()
            return False
        with connection.wrap_database_errors:
            # Not START TRANSACTION, which would release the session's LOCK TABLES.
            connection.connection.query("SET TRANSACTION READ ONLY")
        try:
            statement.send()
            if "cursorclass" in connection.settings_dict["OPTIONS"]:  # the class may be unbuffered
                buffer_results(statement.cursor)
        except DatabaseError as error:
            if error.args[:1] == (_READ_ONLY_TRANSACTION,):
                raise NotSentError(has_tried_to_write=True) from None
            raise
        finally:
            # A statement that opens no InnoDB table leaves the next statement read-only.
            with suppress(connection.Database.Error):
                connection.connection.commit()
        if statement.origin is Origin.MANAGED:  # other SQL may use redefinable functions or views
            if len(self._verified_reads) >= _CACHE_SIZE:
                self._verified_reads.clear()
            self._verified_reads.add(key)
        return False

    def is_open(self, connection: Connection, table: str, transaction_id: TransactionId) -> bool:
        """Look up the session in `transaction_id`. An idle transaction lasts until disconnect."""
        sql = f"SELECT 1 FROM information_schema.processlist WHERE id = %s AND {_DATABASE_ID} = %s"
        return bool(fetch_rows(connection, sql, *transaction_id))

    def exempt_session(self, connection: Connection) -> None:
        fetch_rows(connection, "DO GET_LOCK(CONCAT('distlock:spared:', CONNECTION_ID()), 0)")

    def find_blockers(self, connection: Connection, table: str, row: Row) -> list[Blocker]:
        sql = (
            _MARIADB_BLOCKERS
            if cast("DatabaseWrapper", connection).mysql_is_mariadb
            else _MYSQL_BLOCKERS
        )
        rows = fetch_rows(connection, sql, "VALUES ({}, {}, UTC".format(*row))
        # A fence check takes a shared lock, and a fence write changes the row. Any other row lock
        # comes from manual SQL.
        read = f"SELECT fence, stamped_at FROM {table} WHERE id = {row[0]}"
        committed = fetch_rows(connection, read)
        fetch_rows(connection, "SET TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        is_written = fetch_rows(connection, read) != committed
        return [
            Blocker(session, str(transaction))
            for session, transaction, mode in set(rows)
            if mode in ("S", "S,REC_NOT_GAP") or (is_written and mode in ("X", "X,REC_NOT_GAP"))
        ]

    def terminate_session(self, connection: Connection, blocker: Blocker) -> bool:
        try:
            with open_driver_cursor(connection) as cursor:
                cursor.execute(_KILL, tuple(blocker))
                cursor.nextset()
        except connection.Database.Error as error:
            if error.args[0] != _NO_SUCH_SESSION:
                raise
            return False
        list_session = "SELECT 1 FROM information_schema.processlist WHERE id = %s"
        wait_until(lambda: not fetch_rows(connection, list_session, blocker.session))
        return True

    def is_disconnected(self, connection: Connection, error: Cause) -> bool:
        return _get_error_code(error) in {1927, 2006, 2013}  # killed, gone away, lost

    def build_check_sql(self, connection: Connection, table: str, rows: Sequence[Row]) -> str:
        share = (
            "LOCK IN SHARE MODE"
            if cast("DatabaseWrapper", connection).mysql_is_mariadb
            else "FOR SHARE"
        )
        return (
            f"SELECT SUM((id, fence) IN ({','.join(map(str, rows))})) = {len(rows)} "
            f"FROM {table} FORCE INDEX (PRIMARY) "
            f"WHERE id IN ({','.join(str(key) for key, _ in rows)}) {share} NOWAIT"
        )

    def check_rows(self, connection: Connection, check_sql: str) -> bool:
        try:
            return bool(fetch_rows(connection, check_sql)[0][0])
        except connection.Database.Error as error:
            if self.is_busy(error) and not self.has_rolled_back(connection, error):
                return False
            raise

    def prune_rows(self, connection: Connection, table: str, age: int, limit: int) -> int:
        expired = fetch_rows(
            connection, f"SELECT id FROM {table} WHERE {_IS_EXPIRED} LIMIT %s", age, limit
        )
        if not expired:
            return 0
        can_skip = connection.features.has_select_for_update_skip_locked
        fetch_rows(connection, "START TRANSACTION")
        try:
            unlocked = fetch_rows(
                connection,
                f"SELECT id FROM {table} WHERE id IN %s AND {_IS_EXPIRED} "
                f"FOR UPDATE {'SKIP LOCKED' if can_skip else 'NOWAIT'}",
                [key for (key,) in expired],
                age,
            )
            if unlocked:
                fetch_rows(
                    connection, f"DELETE FROM {table} WHERE id IN %s", [key for (key,) in unlocked]
                )
        finally:
            fetch_rows(connection, "COMMIT")
        return len(unlocked)

    @contextmanager
    def limit_lock_wait(self, connection: BaseDatabaseWrapper, seconds: float) -> Iterator[None]:
        # Save the timeout in Python, because a user variable would pin the session on RDS Proxy.
        [(previous,)] = fetch_rows(connection, "SELECT @@innodb_lock_wait_timeout")
        change = "SET innodb_lock_wait_timeout = %s"
        fetch_rows(connection, change, math.ceil(min(seconds, MAX_WAIT)))
        try:
            yield
        finally:
            fetch_rows(connection, change, previous)

    def is_busy(self, error: Cause) -> bool:
        return _get_error_code(error) in _BUSY

    def is_unusable(self, error: Cause) -> bool:
        # Error codes: no privilege, no such table, read-only server, read-only transaction.
        return _get_error_code(error) in {1142, 1146, 1290, _READ_ONLY_TRANSACTION}

    def has_rolled_back(self, connection: Connection, error: Cause) -> bool:
        if (code := _get_error_code(error)) == _LOCK_TIMEOUT:
            return bool(fetch_rows(connection, "SELECT @@innodb_rollback_on_timeout")[0][0])
        return code in _ROLLBACK_ERRORS

    def has_stale_reads(self, connection: Connection) -> bool:
        if level := cast("DatabaseWrapper", connection).isolation_level:
            return bool(level == "repeatable read")
        sql = "SHOW VARIABLES WHERE variable_name IN ('transaction_isolation', 'tx_isolation')"
        return bool(fetch_rows(connection, sql)[0][1] == "REPEATABLE-READ")


def _get_error_code(error: Cause) -> object:
    return error.args[0] if error and error.args else None
