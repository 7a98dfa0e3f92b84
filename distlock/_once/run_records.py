"""Queries on the run record table, in raw SQL to bypass routers and ORM caches."""

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import NamedTuple

from django.db import DatabaseError, Error, connections, transaction
from django.db.backends.utils import CursorWrapper
from django.utils import timezone

from distlock._db.backends.base import open_driver_cursor, restore_connection
from distlock._db.guard import get_guard
from distlock._db.tables import PRUNE_BATCH_SIZE, PRUNE_INTERVAL, explain_missing_table
from distlock._logging import logger
from distlock._redis.clock import monotonic

TABLE = "distlock_runrecord"
#: The prefix of `ran_by` after a failed `on_commit` callback. A prefix needs no new column.
FAILURE_MARK = "[on_commit failed] "

_ORIGIN = re.compile(r"(?:user ([^,(]*(?:\(.*?\))?), )?(?:(.*), )?(pid \d+ on .*)")

_prune_at: dict[str, float] = {}


class StoredRecord(NamedTuple):
    fingerprint: str
    result: bytes
    is_expired: bool = False
    has_failure_mark: bool = False


class Origin(NamedTuple):
    """The parts of the `ran_by` column. Any part may be empty."""

    #: The user's primary key, followed by the username in parentheses if known.
    user: str
    #: The function's label, preceded by the label of the calling view or task.
    work: str
    process: str


def format_origin(origin: Origin) -> str:
    return ", ".join(filter(None, (origin.user and f"user {origin.user}", *origin[1:])))


def parse_origin(ran_by: str) -> Origin:
    ran_by = ran_by.removeprefix(FAILURE_MARK)
    match = _ORIGIN.fullmatch(ran_by)
    return Origin(*match.groups("")) if match else Origin("", ran_by, "")


def has_table(alias: str) -> bool:
    """Return whether `alias` has `TABLE`, without a query that could abort a transaction."""
    connection = connections[alias]
    if connection.vendor == "postgresql":  # introspection may see only a tenant's own schema
        with connection.cursor() as cursor:
            cursor.execute(
                "SELECT to_regclass(%s) IS NOT NULL AND NOT pg_is_in_recovery()", [TABLE]
            )
            return bool(cursor.fetchone()[0])
    return TABLE in connection.introspection.table_names()


def find_records(alias: str, keys: Sequence[str]) -> dict[str, StoredRecord]:
    """Return the existing records among `keys`, in one query."""
    with _open_cursor(alias) as cursor:
        cursor.execute(
            f"SELECT id, fingerprint, result, expires_at <= %s, ran_by FROM {TABLE} "
            f"WHERE id IN ({', '.join(['%s'] * len(keys))})",
            [_adapt_datetime(alias, timezone.now()), *keys],
        )
        rows = cursor.fetchall()
    return {
        key: StoredRecord(
            fingerprint, bytes(result), bool(is_expired), ran_by.startswith(FAILURE_MARK)
        )
        for key, fingerprint, result, is_expired, ran_by in rows
    }


def insert_record(
    alias: str, key: str, name: str, stored: StoredRecord, ran_by: str, expires_at: datetime | None
) -> None:
    """Insert `stored` at `key`. Raise `IntegrityError` if `key` exists."""
    times = [_adapt_datetime(alias, timezone.now()), _adapt_datetime(alias, expires_at)]
    with _open_cursor(alias) as cursor:
        cursor.execute(
            f"INSERT INTO {TABLE} (id, name, fingerprint, result, ran_by, ran_at, expires_at) "
            "VALUES (%s, %s, %s, %s, %s, %s, %s)",
            [key, name, stored.fingerprint, stored.result, ran_by, *times],
        )
    guard = get_guard(connections[alias])
    if monotonic() >= _prune_at.get(alias, 0) and guard and not guard.is_in_test():
        _prune_at[alias] = monotonic() + PRUNE_INTERVAL
        if cursor.db.in_atomic_block or cursor.db.get_autocommit():
            transaction.on_commit(partial(_prune_records, alias), alias)


def delete_record(alias: str, key: str, only_if_expired: bool = False) -> None:
    sql, params = f"DELETE FROM {TABLE} WHERE id = %s", list[str | None]([key])
    if only_if_expired:
        sql, params = f"{sql} AND expires_at <= %s", [key, _adapt_datetime(alias, timezone.now())]
    with _open_cursor(alias) as cursor:
        cursor.execute(sql, params)


def get_variant_key(key: str, fingerprint: str) -> str:
    """Return the key of the record for `fingerprint`, when `key` has another fingerprint.

    The result is half of `key` plus decimal digits, so one index range scan finds all variants.
    """
    return f"{key[:16]}{int(fingerprint, 16) % 10**16:016}"


def delete_with_variants(alias: str, key: str) -> bool:
    with _open_cursor(alias) as cursor:
        sql = f"DELETE FROM {TABLE} WHERE id = %s OR id BETWEEN %s AND %s"
        cursor.execute(sql, [key, key[:16] + "0" * 16, key[:16] + "9" * 16])
        return bool(cursor.rowcount)


def add_failure_marks(alias: str, records: Collection[tuple[str, str]]) -> None:
    """Mark `records` as failed. Bypass the fence check, since the lock may have been lost."""
    connection = connections[alias]
    try:
        restore_connection(connection)
        with connection.wrap_database_errors, open_driver_cursor(connection) as cursor:
            for key, ran_by in records:
                sql = f"UPDATE {TABLE} SET ran_by = %s WHERE id = %s"
                cursor.execute(sql, [FAILURE_MARK + ran_by, key])
    except Error:
        logger.exception("An on_commit callback failed, and its run record could not be marked.")


def _prune_records(alias: str) -> None:
    """Delete a batch of expired records in `alias`. If more remain, the next insert continues."""
    connection = connections[alias]
    delete = f"DELETE FROM {TABLE} WHERE id"
    expired = f"FROM {TABLE} WHERE expires_at <= %s LIMIT {PRUNE_BATCH_SIZE}"
    sql = {
        "postgresql": f"{delete} = ANY(ARRAY(SELECT id {expired} FOR UPDATE SKIP LOCKED))",
        "mysql": f"DELETE {expired}",
        "sqlite": f"{delete} IN (SELECT id {expired})",
    }[connection.vendor]
    try:
        with connection.wrap_database_errors, open_driver_cursor(connection) as cursor:
            cursor.execute(sql, [_adapt_datetime(alias, timezone.now())])
            if cursor.rowcount == PRUNE_BATCH_SIZE:
                _prune_at[alias] = 0
    except DatabaseError as error:
        logger.warning("Expired run records could not be pruned: %s", error)


@contextmanager
def _open_cursor(alias: str) -> Iterator[CursorWrapper]:
    problem = "Work that runs once cannot be recorded"
    with explain_missing_table(alias, problem), connections[alias].cursor() as cursor:
        yield cursor


def _adapt_datetime(alias: str, value: datetime | None) -> str | None:
    return connections[alias].ops.adapt_datetimefield_value(value)
