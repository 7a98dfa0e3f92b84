"""Queries on the outbox table, in raw SQL to bypass routers and ORM caches.

A row may be claimed once its `due_at` has passed. Both a claim and the initial insert advance
`due_at` by `LEASE`. A dispatcher runs in autocommit mode, so the dispatcher holds no database
lock while suspended or while waiting for its broker.
"""

import secrets
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid7

from django.core.exceptions import ImproperlyConfigured
from django.db import DatabaseError, connections
from django.utils import timezone

from distlock._db import tables
from distlock._db.backends import BACKENDS
from distlock._db.backends.base import open_driver_cursor
from distlock._db.guard import get_open_transactions

TABLE = "distlock_outboxmessage"
#: Seconds for which only one process may publish a message.
LEASE = 6


@dataclass(frozen=True)
class Message:
    task_name: str
    task_id: str
    #: The serialized task, including its arguments. The outbox does not parse the payload.
    payload: bytes = field(repr=False)
    id: str = field(default_factory=lambda: uuid7().hex)
    #: The number of dispatches that failed while the broker was reachable.
    attempts: int = 0

    def __str__(self) -> str:
        return f"{self.task_name}[{self.task_id}]"


def get_timestamp(offset: float = 0) -> int:
    """Return the `due_at` value for `offset` seconds from now: microseconds since the epoch."""
    return int((time.time() + offset) * 1e6)


@dataclass(frozen=True)
class Table:
    alias: str
    #: The table name. Schema-qualified under django-tenants, where the active tenant may change.
    name: str = TABLE

    def find_due(self, destination: str, due_by: int, limit: int) -> list[str]:
        """Return up to `limit` message ids due by `due_by`, with the fewest `attempts` first."""
        rows = self.execute_sql(
            f"SELECT id FROM {self.name} WHERE destination = %s AND due_at <= %s "
            f"ORDER BY attempts, due_at LIMIT {limit}",
            [destination, due_by],
        )
        return [row[0] for row in rows]

    def claim(self, ids: Sequence[str], due_by: int) -> list[Message]:
        """Lease and return the messages in `ids` that no process has claimed since `due_by`."""
        token, condition = secrets.token_hex(16), _build_id_condition(ids)
        self.execute_sql(
            f"UPDATE {self.name} SET due_at = %s, claim_token = %s "
            f"WHERE {condition} AND due_at + 0 <= %s",  # "+ 0" selects the primary key's index
            [get_timestamp(LEASE), token, *ids, due_by],
        )
        rows = self.execute_sql(
            f"SELECT task_name, task_id, payload, id, attempts FROM {self.name} "
            f"WHERE {condition} AND claim_token = %s ORDER BY attempts, id",
            [*ids, token],
        )
        return [Message(row[0], row[1], bytes(row[2]), row[3], row[4]) for row in rows]

    def release(self, ids: Sequence[str], error: str, is_attempt: bool = False) -> None:
        """End the lease of the unpublished `ids`, and store `error` as their `last_error`."""
        self.execute_sql(
            f"UPDATE {self.name} SET due_at = %s, last_error = %s, attempts = attempts + %s "
            f"WHERE {_build_id_condition(ids)}",
            [get_timestamp(), error, int(is_attempt), *ids],
        )

    def delete(self, ids: Sequence[str]) -> None:
        sql = f"DELETE FROM {self.name} WHERE {_build_id_condition(ids)}"
        if connections[self.alias].vendor == "postgresql" and not get_open_transactions(self.alias):
            # Skip the WAL flush: if a crash reverts the deletion, the task is only sent again.
            sql += " AND set_config('synchronous_commit', 'off', true) IS NOT NULL"
        self.execute_sql(sql, ids)

    def count_messages(self) -> dict[str, int]:
        """Return the number of messages for each destination."""
        sql = f"SELECT destination, COUNT(*) FROM {self.name} GROUP BY destination"
        return dict(self.execute_sql(sql, []))

    def execute_sql(self, sql: str, params: Sequence[object]) -> list[Any]:
        """Execute `sql` without a fence check, so that `sql` runs even if an outer lock is lost."""
        connection = connections[self.alias]
        connection.ensure_connection()
        with connection.wrap_database_errors, open_driver_cursor(connection) as cursor:
            cursor.execute(sql, params)
            return list(cursor.fetchall()) if cursor.description else []


def insert_message(alias: str, destination: str, message: Message, due_at: int) -> Table:
    """Store `message` in the open transaction, under the caller's locks. Return its table."""
    connection = connections[alias]
    if connection.vendor not in BACKENDS:
        raise ImproperlyConfigured(f"distlock's outbox does not support {connection.display_name}.")
    sql = (
        f"INSERT INTO {TABLE} (id, destination, task_name, task_id, payload, tenant, created_at, "
        "due_at, attempts, claim_token, last_error) "
        "VALUES (%s, %s, %s, %s, %s, %s, %s, %s, 0, '', '')"
    )
    if has_tenants := _has_tenants(alias):
        sql += (
            " RETURNING (SELECT relnamespace::regnamespace::text FROM pg_class "
            f"WHERE oid = {TABLE}.tableoid)"
        )
    values: list[Any] = [message.id, destination, message.task_name, message.task_id]
    created_at = connection.ops.adapt_datetimefield_value(timezone.now())
    values += [message.payload, tables.get_tenant_schema(alias) or "", created_at, due_at]
    try:
        with connection.cursor() as cursor:
            cursor.execute(sql, values)
            return Table(alias, f"{cursor.fetchone()[0]}.{TABLE}" if has_tenants else TABLE)
    except DatabaseError as error:
        if error.__cause__ and BACKENDS[connection.vendor].is_unusable(error.__cause__):
            raise ImproperlyConfigured(
                f"Task {message.task_name} cannot be stored in the outbox of the {alias!r} "
                "database, whose table is missing or read-only. Run manage.py migrate, and let "
                "routers allow the app distlock there, or pass another alias as using."
            ) from error
        raise


def get_aliases() -> list[str]:
    """Return the aliases that may have an outbox. No query is made."""
    return [
        alias
        for alias in connections
        if connections[alias].vendor in BACKENDS
        # In the public schema, django-tenants' router rejects a table that only tenants have.
        and (tables.is_table_allowed(alias) or _has_tenants(alias))
    ]


def find_tables(alias: str) -> list[Table]:
    """Return the outbox tables of `alias`, or [] on a replica or before the migration."""
    if _has_tenants(alias):
        # `pg_relation_size` skips the tenants that have stored nothing since their last vacuum.
        sql = (
            "SELECT relnamespace::regnamespace::text FROM pg_class WHERE relname = %s "
            "AND relkind = 'r' AND pg_relation_size(oid) > 0 AND NOT pg_is_in_recovery()"
        )
        rows = Table(alias).execute_sql(sql, [TABLE])
        return [Table(alias, f"{schema}.{TABLE}") for (schema,) in rows]
    return [Table(alias)] if is_table_visible(alias) else []


def is_table_visible(alias: str) -> bool:
    """Return whether `alias` is not a replica, and has `TABLE` in the active schemas."""
    connection = connections[alias]
    sql = {
        "postgresql": "SELECT 1 WHERE to_regclass(%s) IS NOT NULL AND NOT pg_is_in_recovery()",
        "mysql": "SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() "
        "AND table_name = %s AND CAST(@@read_only AS CHAR) IN ('0', 'OFF')",
        "sqlite": "SELECT 1 FROM sqlite_master WHERE name = %s",
    }[connection.vendor]
    with connection.cursor() as cursor:
        cursor.execute(sql, [TABLE])
        return bool(cursor.fetchone())


def _has_tenants(alias: str) -> bool:
    return hasattr(connections[alias], "schema_name")


def _build_id_condition(ids: Sequence[str]) -> str:
    return f"id IN ({', '.join(['%s'] * len(ids))})"
