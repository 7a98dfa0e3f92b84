import os
from collections.abc import Callable, Sequence
from contextlib import suppress

from distlock._db.statements import Statement
from distlock._db.typed import Connection

from .base import (
    TABLE,
    Backend,
    Cause,
    NotSentError,
    Row,
    TransactionId,
    fetch_rows,
    open_driver_cursor,
)


class SQLite(Backend):
    """Any write locks the whole database, and the connection's busy timeout bounds the wait."""

    def find_table(self, connection: Connection) -> tuple[str | None, bool]:
        try:
            # Use EXPLAIN: after a real read, the first write would fail instead of waiting.
            fetch_rows(connection, f"EXPLAIN SELECT 1 FROM {TABLE}")
        except connection.Database.OperationalError as error:
            if not self.is_unusable(error):
                raise
            return None, False
        return TABLE, "mode=ro" in str(connection.settings_dict["NAME"])

    def write_fence(
        self, connection: Connection, table: str, row: Row, timeout: float, is_first: bool
    ) -> tuple[int, TransactionId]:
        fetch_rows(
            connection,
            f"INSERT INTO {table} (id, fence, stamped_at) VALUES (%s, %s, datetime('now')) "
            "ON CONFLICT (id) DO UPDATE "
            "SET fence = max(fence, excluded.fence) + (%s AND fence = excluded.fence), "
            "stamped_at = excluded.stamped_at",
            *row,
            is_first,
        )
        [(highest,)] = fetch_rows(connection, f"SELECT fence FROM {table} WHERE id = %s", row[0])
        return highest, (connection.settings_dict["NAME"],)

    def send_read(self, statement: Statement, build_checks: Callable[[], list[str]]) -> bool:
        if statement.origin:  # in SQLite, a view cannot write
            return super().send_read(statement, build_checks)
        # Avoid PRAGMA query_only, because changing it can abort the connection's unfinished
        # queries.
        connection = statement.cursor.db
        driver = connection.connection
        change_count = driver.total_changes
        try:
            with connection.wrap_database_errors:
                driver.execute("BEGIN")
            statement.send()
            if driver.total_changes == change_count:
                # COMMIT fails during a write with RETURNING, whose changes are not counted yet.
                with suppress(connection.Database.OperationalError):
                    driver.execute("COMMIT")
                    return False
            statement.cursor.cursor.execute("SELECT 1 WHERE 0")  # ends the unfinished write
            raise NotSentError(has_tried_to_write=True)
        finally:
            if driver.in_transaction:
                driver.execute("ROLLBACK")

    def is_open(self, connection: Connection, table: str, transaction_id: TransactionId) -> bool:
        own_path = connection.settings_dict["NAME"]
        return bool(os.path.realpath(own_path) == os.path.realpath(transaction_id[0]))

    def build_check_sql(self, connection: Connection, table: str, rows: Sequence[Row]) -> str:
        """Return `len(rows)`, followed by a no-op UPDATE that acquires the write lock."""
        own_rows = f"SELECT * FROM (VALUES {','.join(map(str, rows))})"
        return f"{len(rows)} UPDATE {table} SET fence = fence WHERE (id, fence) IN ({own_rows})"

    def check_rows(self, connection: Connection, check_sql: str) -> bool:
        count, update = check_sql.split(" ", 1)
        with open_driver_cursor(connection) as cursor:
            return bool(cursor.execute(update).rowcount == int(count))

    def prune_rows(self, connection: Connection, table: str, age: int, limit: int) -> int:
        with open_driver_cursor(connection) as cursor:
            cursor.execute(
                f"DELETE FROM {table} WHERE id IN (SELECT id FROM {table} "
                f"WHERE stamped_at < datetime('now', '-{age} seconds') LIMIT {limit})"
            )
            return int(cursor.rowcount)

    def is_busy(self, error: Cause) -> bool:
        return getattr(error, "sqlite_errorname", "").startswith(("SQLITE_BUSY", "SQLITE_LOCKED"))

    def is_unusable(self, error: Cause) -> bool:
        return "no such table" in str(error) or "readonly" in str(error)

    def is_in_transaction(self, connection: Connection) -> bool:
        return bool(connection.connection.in_transaction)

    def has_begun(self, connection: Connection) -> bool:
        return False

    def has_rolled_back(self, connection: Connection, error: Cause) -> bool:
        return not connection.connection.in_transaction

    def is_transaction_forbidden(self, error: Cause) -> bool:
        return "from within a transaction" in str(error)
