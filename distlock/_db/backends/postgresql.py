from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from django.db import DatabaseError
from django.db.backends.base.base import BaseDatabaseWrapper

from distlock._db.statements import DML, Kind, Statement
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
    is_in_pipeline,
    open_driver_cursor,
    wait_until,
)

_IDLE, _IN_TRANSACTION, _FAILED = 0, 2, 3
_LOCK_TIMEOUT, _DEADLOCK, _STATEMENT_TIMEOUT = "55P03", "40P01", "57014"
#: Casting this text to an integer raises an error from plain SQL.
_REFUSED = "distlock: the fence must be checked again"

# The `classid` of two advisory locks. Both locks are shared and transaction-scoped.
_FENCED_KEY, _EXEMPT_KEY = 0x646C6B30, 0x646C6B32
#: Marks a transaction whose fence rows were locked by distlock, and not by manual SQL.
_MARK = f"pg_try_advisory_xact_lock_shared({_FENCED_KEY}, 0)"

# A lock must use the same row under every tenant's search_path. So this query selects the table on
# the session's initial search_path, or else the oldest table.
_FIND_TABLE = f"""
    SELECT (
        SELECT quote_ident(nspname) || '.{TABLE}'
        FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relname = '{TABLE}' AND relpersistence <> 't'
          AND has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(c.oid, 'UPDATE')
        ORDER BY array_position((
            SELECT regexp_split_to_array(
                replace(replace(reset_val, '"', ''), '$user', current_user), ' *, *'
            ) FROM pg_settings WHERE name = 'search_path'
        ), nspname::text), c.oid
        LIMIT 1
    ), pg_is_in_recovery() OR current_setting('default_transaction_read_only')::bool
"""
# One statement saves lock_timeout, sets it, writes the row and restores lock_timeout. CASE forces
# that order. No session state is used, so the statement works behind PgBouncer.
_WRITE_FENCE = (
    "INSERT INTO {table} AS f (id, fence, stamped_at) VALUES ({key}, {fence}, CASE "
    f"WHEN {_MARK} IS NULL THEN NULL "
    "WHEN set_config('distlock.saved', current_setting('lock_timeout'), true) = '' THEN NULL "
    "WHEN set_config('lock_timeout', '{ms}', true) <> '' THEN statement_timestamp() END) "
    "ON CONFLICT (id) DO UPDATE "
    "SET fence = GREATEST(f.fence, EXCLUDED.fence){tie}, stamped_at = EXCLUDED.stamped_at "
    "RETURNING {result}, set_config('lock_timeout', current_setting('distlock.saved'), true)"
).format
_BREAK_TIE = " + (f.fence = EXCLUDED.fence)::int"
_WRITE_RESULT = "ARRAY[fence, pg_backend_pid(), txid_current()]::text"
_IS_OPEN = """
    SELECT count(*) = 2 FROM pg_locks WHERE pid = %s AND granted AND (
        transactionid::text = %s::text
        OR relation = %s::regclass AND mode = 'RowExclusiveLock'
           AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    )
"""
_ADVISORY = """
    pg_locks WHERE locktype = 'advisory' AND objsubid = 2 AND granted
    AND classid = %s AND objid = %s
"""
# The waiter is identified by its SQL text, since a pooler hides its pid.
_BLOCKERS = f"""
    SELECT pid, backend_xid::text FROM pg_stat_activity
    WHERE backend_xid IS NOT NULL AND pid IN (SELECT pid FROM {_ADVISORY})
    AND pid NOT IN (SELECT pid FROM {_ADVISORY}) AND pid IN (
        SELECT unnest(pg_blocking_pids(pid)) FROM pg_stat_activity
        WHERE wait_event IN ('transactionid', 'tuple') AND strpos(query, %s) > 0
          AND datname = current_database()
    )
"""
# Runs after a probable read, in the same implicit transaction, which has an id only after a write.
# Under SET TRANSACTION READ ONLY, a function could catch the error and silently skip its write.
_AFTER_READ = (
    "SELECT (CASE WHEN pg_current_xact_id_if_assigned() IS NULL THEN '0' {} "
    f"ELSE '{_REFUSED}' END)::int"
).format
_REFUSE_WRITE = _AFTER_READ("")
_TRANSACTION = """
    pg_locks WHERE pid = %s AND transactionid::text = %s AND granted AND mode = 'ExclusiveLock'
"""


class PostgreSQL(Backend):
    has_sessions, has_lazy_results = True, False

    def find_table(self, connection: Connection) -> tuple[str | None, bool]:
        [(table, read_only)] = fetch_rows(connection, _FIND_TABLE)
        return table, read_only

    def write_fence(
        self, connection: Connection, table: str, row: Row, timeout: float, is_first: bool
    ) -> tuple[int, TransactionId]:
        ms, tie = _to_milliseconds(timeout), _BREAK_TIE if is_first else ""
        sql = _WRITE_FENCE(
            table=table, key=row[0], fence=row[1], ms=ms, tie=tie, result=_WRITE_RESULT
        )
        return _parse_write_result(_fetch_value(connection, sql))

    def send_read(self, statement: Statement, build_checks: Callable[[], list[str]]) -> bool:
        connection, cursor, sql = statement.cursor.db, statement.cursor.cursor, statement.sql
        # psycopg2 returns only the last result, and a named cursor runs its query at the commit.
        if not hasattr(cursor, "pgresult") or _is_named(statement):
            raise NotSentError
        # Planning `checks` is slow, but avoids a resend that would repeat a function's effects.
        may_call = not statement.origin and (type(sql) is not str or "(" in sql)
        checks = " AND ".join(build_checks()) if may_call else ""
        suffix = _AFTER_READ(f"WHEN {checks} THEN '1'") if checks else _REFUSE_WRITE
        try:
            if _can_join(statement):
                statement.send(f"{sql}\n;{_escape_sql(suffix, statement)}")
                outcome = cursor._results.pop()  # hidden from the caller's nextset()
            else:
                with connection.wrap_database_errors, cursor.connection.pipeline():
                    statement.send()
                    other_cursor = cursor.connection.execute(suffix)
                outcome = other_cursor.pgresult
        except DatabaseError as error:
            if _REFUSED in str(error):
                raise NotSentError(has_tried_to_write=True) from None
            if checks and self.is_unusable(error.__cause__):
                raise NotSentError from None
            raise
        return bool(outcome.get_value(0, 0) == b"1")

    def can_send_fenced(self, connection: Connection, statement: Statement | None) -> bool:
        if not (statement and connection.connection.autocommit):
            is_joinable = not statement or (statement.kind in DML and _can_join(statement))
            return is_joinable and _is_between_transactions(connection)
        if self.is_in_transaction(connection) or is_in_pipeline(connection):
            return False
        can_pipeline = statement.kind is Kind.WRITE and hasattr(connection.connection, "pgconn")
        return _can_join(statement) or (can_pipeline and not _is_named(statement))

    def send_fenced(
        self,
        connection: Connection,
        table: str,
        rows: Sequence[Row],
        checks: list[str],
        statement: Statement | None,
    ) -> TransactionId:
        """Needs no BEGIN in autocommit, where statements sent together form one transaction."""
        driver = connection.connection
        parts = [] if driver.autocommit else ["BEGIN"]
        parts += [f"SELECT {_build_assertion(checks)}"] if checks else []
        for key, fence in rows:
            result = f"{_WRITE_RESULT}, {_build_assertion([f'fence = {fence}'])}"
            parts.append(
                _WRITE_FENCE(table=table, key=key, fence=fence, ms=1, tie=_BREAK_TIE, result=result)
            )
        try:
            with connection.wrap_database_errors:
                if statement and not _can_join(statement):
                    with driver.pipeline():
                        for part in parts:
                            driver.execute(part)
                        statement.send()
                    return ()
                if statement:
                    cursor, sql = statement.cursor.cursor, _escape_sql(";".join(parts), statement)
                    _send_with_begin(
                        connection, partial(statement.send, f"{sql};\n{statement.sql}")
                    )
                else:
                    cursor = driver.cursor()
                    _send_with_begin(
                        connection, partial(cursor.execute, ";".join(parts), prepare=False)
                    )
        except DatabaseError as error:
            is_row_locked = rows and _get_sqlstate(error.__cause__) == _LOCK_TIMEOUT
            if not (is_row_locked or _REFUSED in str(error) or self.is_unusable(error.__cause__)):
                raise
            with connection.wrap_database_errors:
                driver.rollback()
            raise NotSentError from None
        if not hasattr(cursor, "pgresult"):  # psycopg2 returns only the last result
            return ()
        for _ in parts[1:]:
            cursor.nextset()
        last_value = cursor.pgresult.get_value(0, 0)
        cursor.nextset()
        return _parse_write_result(last_value.decode())[1] if rows else ()

    def is_open(self, connection: Connection, table: str, transaction_id: TransactionId) -> bool:
        return bool(fetch_rows(connection, _IS_OPEN, *transaction_id, table)[0][0])

    def exempt_session(self, connection: Connection) -> None:
        fetch_rows(connection, "SELECT pg_advisory_xact_lock_shared(%s, 0)", _EXEMPT_KEY)

    def find_blockers(self, connection: Connection, table: str, row: Row) -> list[Blocker]:
        write_sql = "VALUES ({}, {}, CASE".format(*row)
        with _use_login_role(connection):
            rows = fetch_rows(connection, _BLOCKERS, _FENCED_KEY, 0, _EXEMPT_KEY, 0, write_sql)
        return [Blocker(*blocker_row) for blocker_row in rows]

    def terminate_session(self, connection: Connection, blocker: Blocker) -> bool:
        with _use_login_role(connection):
            if not fetch_rows(
                connection, f"SELECT pg_terminate_backend(pid) FROM {_TRANSACTION}", *blocker
            ):
                return False
        wait_until(lambda: not fetch_rows(connection, f"SELECT 1 FROM {_TRANSACTION}", *blocker))
        return True

    def is_disconnected(self, connection: Connection, error: Cause) -> bool:
        return bool(connection.connection.closed)

    def build_check_sql(self, connection: Connection, table: str, rows: Sequence[Row]) -> str:
        """Return a SQL condition on `rows`, which `send_read` and `send_fenced` can embed."""
        keys, fences = (",".join(map(str, column)) for column in zip(*rows, strict=True))
        if len(rows) == 1:
            own_rows = f"{table} WHERE id = {keys} AND fence = {fences}"
            return (
                f"(EXISTS (SELECT FROM {own_rows} FOR SHARE SKIP LOCKED) AND {_MARK} IS NOT NULL)"
            )
        return (
            f"(SELECT {_MARK} IS NOT NULL AND count(*) = {len(rows)} FROM (SELECT FROM {table} f "
            f"JOIN unnest('{{{keys}}}'::int8[], '{{{fences}}}'::int8[]) mine (id, fence) "
            "USING (id, fence) FOR SHARE OF f SKIP LOCKED) locked)"
        )

    def check_rows(self, connection: Connection, check_sql: str) -> bool:
        # In a SERIALIZABLE transaction, a table read conflicts with the fence writes of all other
        # locks. Return `False` there, so that the caller upserts, which takes no predicate lock.
        may_read = "current_setting('transaction_isolation') <> 'serializable'"
        return (
            _fetch_value(connection, f"SELECT CASE WHEN {may_read} THEN {check_sql}::text END")
            == "true"
        )

    def prune_rows(self, connection: Connection, table: str, age: int, limit: int) -> int:
        with open_driver_cursor(connection) as cursor:
            cursor.execute(
                f"DELETE FROM {table} WHERE id = ANY(ARRAY(SELECT id FROM {table} "
                f"WHERE stamped_at < now() - make_interval(secs => {age}) "
                f"LIMIT {limit} FOR UPDATE SKIP LOCKED))"
            )
            return int(cursor.rowcount)

    @contextmanager
    def limit_lock_wait(self, connection: BaseDatabaseWrapper, seconds: float) -> Iterator[None]:
        # Use statement_timeout, because lock_timeout restarts for each row.
        change = "set_config('statement_timeout', %s, true)"
        swap = f"SELECT current_setting('statement_timeout'), {change}"
        [(previous, _)] = fetch_rows(connection, swap, str(_to_milliseconds(seconds)))
        yield  # after an error, the rollback restores statement_timeout
        fetch_rows(connection, f"SELECT {change}", previous)

    def is_busy(self, error: Cause) -> bool:
        return _get_sqlstate(error) in {_LOCK_TIMEOUT, _DEADLOCK, _STATEMENT_TIMEOUT}

    def is_unusable(self, error: Cause) -> bool:
        if _get_sqlstate(error) == "42501":  # no privilege
            return "distlock_" in str(error)
        # SQLSTATEs: no such table, no such schema, read-only transaction.
        return _get_sqlstate(error) in {"42P01", "3F000", "25006"}

    def is_in_transaction(self, connection: Connection) -> bool:
        return _get_status(connection) in (_IN_TRANSACTION, _FAILED)

    def is_in_implicit_transaction(self, connection: Connection) -> bool:
        return is_in_pipeline(connection) and bool(connection.connection.autocommit)

    @contextmanager
    def suspend_transaction(self, connection: Connection) -> Iterator[bool]:
        driver = connection.connection
        if driver.autocommit or is_in_pipeline(connection) or _get_status(connection) != _IDLE:
            yield False
            return
        try:
            driver.autocommit = True
            yield True
        finally:
            if not driver.closed:
                driver.autocommit = False

    def has_begun(self, connection: Connection) -> bool:
        return _get_status(connection) == _IN_TRANSACTION

    def has_failed(self, connection: Connection) -> bool:
        return _get_status(connection) == _FAILED

    def is_transaction_forbidden(self, error: Cause) -> bool:
        return _get_sqlstate(error) in {"25001", "2D000"}  # active transaction, invalid COMMIT

    def is_secondary_error(self, error: Cause) -> bool:
        return _get_sqlstate(error) == "25P02"


@contextmanager
def _use_login_role(connection: Connection) -> Iterator[None]:
    """Switch to the login role, whose sessions `assume_role` can neither list nor terminate."""
    fetch_rows(connection, "BEGIN")
    try:
        if connection.settings_dict["OPTIONS"].get("assume_role"):
            fetch_rows(connection, "SET LOCAL ROLE NONE")
        yield
    finally:
        fetch_rows(connection, "ROLLBACK")


def _get_sqlstate(error: Cause) -> str | None:
    return getattr(getattr(error, "diag", None), "sqlstate", None)


def _get_status(connection: Connection) -> int:
    driver = connection.connection
    return int((getattr(driver, "pgconn", None) or driver.info).transaction_status)


def _to_milliseconds(seconds: float) -> int:
    return round(min(seconds, MAX_WAIT) * 1000)


def _build_assertion(conditions: list[str]) -> str:
    return f"(CASE WHEN {' AND '.join(conditions)} THEN '1' ELSE '{_REFUSED}' END)::int"


def _can_join(statement: Statement) -> bool:
    """Return whether other SQL can be concatenated with `statement` in one request."""
    cursor = statement.cursor
    return (
        type(statement.sql) is str
        and not statement.many
        and hasattr(cursor.cursor, "mogrify")  # client-side binding
        and not _is_named(statement)
        and not cursor.db.queries_logged  # the query log would include the added SQL
    )


def _is_named(statement: Statement) -> bool:
    return bool(getattr(statement.cursor.cursor, "name", None))


def _escape_sql(sql: str, statement: Statement) -> str:
    """Escape `sql` for concatenation with `statement`, which may have parameters."""
    return sql if statement.params is None else sql.replace("%", "%%")


def _parse_write_result(result: str) -> tuple[int, tuple[int, int]]:
    fence, pid, xid = map(int, result[1:-1].split(","))
    return fence, (pid, xid % 2**32)


def _fetch_value(connection: Connection, sql: str) -> str:
    """Return the first value of `sql`. A pending BEGIN is sent with `sql`, saving a round trip."""
    if connection.connection.autocommit or not _is_between_transactions(connection):
        return str(fetch_rows(connection, sql)[0][0])
    with open_driver_cursor(connection) as cursor:
        _send_with_begin(connection, partial(cursor.execute, f"BEGIN;{sql}", prepare=False))
        cursor.nextset()
        return str(cursor.fetchone()[0])


def _is_between_transactions(connection: Connection) -> bool:
    """Return whether the driver is idle, and its next transaction may start with a plain BEGIN."""
    driver = connection.connection
    return (
        hasattr(driver, "_autocommit")  # not psycopg2
        and driver.pgconn.transaction_status == _IDLE
        and not driver.pgconn.pipeline_status
        and driver.isolation_level is driver.read_only is driver.deferrable is None
    )


def _send_with_begin(connection: Connection, send: Callable[[], object]) -> None:
    """Call `send`, and prevent psycopg from first sending its own BEGIN in an extra round trip.

    This sets `_autocommit`, because the public setter raises once a transaction has begun.
    """
    if (driver := connection.connection).autocommit:
        send()
        return
    try:
        driver._autocommit = True
        send()
    finally:
        driver._autocommit = False
