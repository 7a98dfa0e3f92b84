"""Finds and terminates the PostgreSQL session whose transaction has locked a fence row.

`pg_locks` omits row locks, and an uncommitted insert is invisible. So a probe connection writes the
row, and the transaction that blocks the probe is the owner.
"""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from django.db import connections, transaction
from django.db.backends.utils import CursorWrapper

from distlock._conf.process import get_process
from distlock._db import fence, tables
from distlock._db.backends import BACKENDS
from distlock._db.backends.base import Blocker, create_second_connection
from distlock._db.typed import get_connection
from distlock._redis.commands import encode

from .locks import describe_lock

_HAS_WRITER_SQL = """
    SELECT EXISTS (
        SELECT FROM pg_locks JOIN pg_stat_activity USING (pid)
        WHERE relation = %s::regclass AND mode IN ('RowExclusiveLock', 'RowShareLock') AND granted
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
          AND pid <> pg_backend_pid()
          AND coalesce(extract(epoch FROM clock_timestamp() - xact_start) >= %s, true)
    )
"""
# INSERT blocks on a transaction that wrote the row. FOR UPDATE also blocks on a shared row lock.
_PROBE_SQL = """
    INSERT INTO {table} (id, fence, stamped_at) VALUES ({key}, 0, now())
    ON CONFLICT (id) DO NOTHING;
    SELECT FROM {table} WHERE id = {key} FOR UPDATE
"""
# If another session is queued first, the probe blocks on that session's tuple lock, so the query
# follows the wait chain to the row's owner.
_FIND_BLOCKER_SQL = """
    WITH locks AS MATERIALIZED (
        SELECT * FROM pg_locks WHERE locktype IN ('transactionid', 'tuple')
    ), ahead AS (
        SELECT first.pid FROM locks probe JOIN locks first USING (database, relation, page, tuple)
        WHERE probe.pid = %s AND NOT probe.granted AND first.granted AND first.pid <> probe.pid
    )
    SELECT a.pid, a.backend_xid::text, a.usename, host(a.client_addr), a.application_name, a.state,
        extract(epoch FROM clock_timestamp() - a.xact_start)::float,
        extract(epoch FROM clock_timestamp() - a.query_start)::float,
        EXISTS (SELECT FROM locks others
         WHERE others.transactionid = probe.transactionid AND NOT others.granted
           AND others.pid <> %s)
    FROM locks probe
    JOIN locks owner ON owner.transactionid = probe.transactionid AND owner.granted
    JOIN pg_stat_activity a ON a.pid = owner.pid
    WHERE probe.pid = coalesce((SELECT min(pid) FROM ahead), %s) AND NOT probe.granted
      AND owner.mode = 'ExclusiveLock' AND a.backend_xid IS NOT NULL
"""


@dataclass
class Session:
    """A database session. Fields that PostgreSQL hides from other roles are `None`."""

    using: str
    pid: int
    #: The transaction ID. `pid` alone is ambiguous, because a session runs many transactions.
    xid: str
    user: str | None
    client: str | None
    application: str | None
    state: str | None
    #: Seconds since the start of the transaction, and of its latest statement.
    transaction_age: float | None
    statement_age: float | None
    #: Whether other transactions are blocked by transaction `xid`.
    is_blocking: bool
    #: Whether the transaction's hold has ended. If false, `xid` may belong to the current holder.
    is_stale: bool = False


def get_session_databases() -> list[str]:
    """Return the PostgreSQL aliases that may have the fence table."""
    return [
        alias
        for alias in connections
        if connections[alias].vendor == "postgresql" and tables.is_table_allowed(alias)
    ]


def find_session(name: str, using: str, min_age: float = 0) -> Session | None:
    """Return the session that has locked the fence row of `name`, or `None`.

    The probe runs only if a fenced transaction on `using` has been open for `min_age` seconds.
    Raises `DatabaseError` or `LockUnavailable`.
    """
    key = fence.get_row_key(get_process().runtime.key_prefix + encode(name))
    if not (row := _find_row_owner(key, using, min_age)):
        return None
    # A holder writes its fence after its grant, so a transaction whose last statement precedes the
    # grant is stale. Redis is queried second, which can only overestimate `held_for`.
    lock, session = describe_lock(name), Session(using, *row)
    writers = lock.holders if lock.kind == "exclusive" else []
    session.is_stale = all(holder.held_for < (session.statement_age or 0) for holder in writers)
    return session


def end_session(name: str, using: str, xid: str) -> Session | None:
    """Terminate and return the session of `xid`, if stale and locking the fence row of `name`.

    Raises `DatabaseError` (for example, without the privilege) or `LockUnavailable`.
    """
    session = find_session(name, using)
    if session is None or session.xid != xid or not session.is_stale:
        return None
    with (
        closing(create_second_connection(get_connection(using))) as other,
        other.wrap_database_errors,
    ):
        other.ensure_connection()
        is_terminated = BACKENDS["postgresql"].terminate_session(other, Blocker(session.pid, xid))
    return session if is_terminated else None


def _find_row_owner(key: int, using: str, min_age: float) -> Any:
    with transaction.atomic(using), connections[using].cursor() as cursor:
        table, _ = BACKENDS["postgresql"].find_table(get_connection(using))
        if not (table and _query_activity(cursor, _HAS_WRITER_SQL, table, min_age)[0]):
            return None
        with _open_probe(using) as (probe, pid), ThreadPoolExecutor(1) as executor:
            future = executor.submit(probe.execute, _PROBE_SQL.format(table=table, key=key))
            while wait([future], 0.01).not_done:
                if row := _query_activity(cursor, _FIND_BLOCKER_SQL, pid, pid, pid):
                    probe.connection.cancel()
                    return row
            future.result()
            return None


@contextmanager
def _open_probe(using: str) -> Iterator[tuple[Any, int]]:
    """Yield a cursor on `using` in a transaction that never commits, and the backend's pid."""
    probe = create_second_connection(connections[using])
    with closing(probe), probe.wrap_database_errors:
        probe.set_autocommit(False)
        with closing(probe.create_cursor()) as cursor:
            # Stricter isolation levels raise an error on a row that is newer than the snapshot.
            cursor.execute("SET TRANSACTION ISOLATION LEVEL READ COMMITTED")
            cursor.execute("SELECT pg_backend_pid(), set_config('lock_timeout', '2s', true)")
            yield cursor, cursor.fetchone()[0]


def _query_activity(cursor: CursorWrapper, sql: str, *params: str | float) -> Any:
    cursor.execute("SELECT pg_stat_clear_snapshot()")  # statistics are cached per transaction
    cursor.execute(sql, params)
    return cursor.fetchone()
