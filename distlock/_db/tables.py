"""Finds each database's fence table, and prunes its old rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, DatabaseError, connections, router
from django.db.backends.base.base import BaseDatabaseWrapper

from distlock._logging import logger
from distlock._redis.clock import monotonic

from .backends import BACKENDS, get_backend
from .typed import Connection

#: Seconds for which a row is kept after its last write.
RETENTION = 600
PRUNE_INTERVAL = 60
PRUNE_BATCH_SIZE = 1000
#: Seconds for which a missing table is cached. The database may be migrated, or promoted.
MISSING_TABLE_TTL = 5

_DatabaseId = tuple[object, ...]
_tables: dict[_DatabaseId, str] = {}
_missing_until: dict[_DatabaseId, float] = {}
_prune_at: dict[str, float] = {}


def find_table(connection: Connection, is_named: bool) -> str | None:
    """Return the fence table, or `None` for a replica or a database that lacks it.

    A missing table raises for the default database, and if `is_named` (by the `using` option).
    """
    database = identify_database(connection)
    if table := _tables.get(database):
        return table
    if not (is_named or is_table_allowed(connection.alias)):
        return None
    is_required = is_named or connection.alias == DEFAULT_DB_ALIAS
    if not is_required and monotonic() < _missing_until.get(database, 0):
        return None
    with connection.wrap_database_errors:
        table, is_read_only = connection._distlock.backend.find_table(connection)
    if table and (is_required or not is_read_only):
        return _tables.setdefault(database, table)
    if is_required:
        raise create_unusable_error(connection)
    _missing_until[database] = monotonic() + MISSING_TABLE_TTL
    return None


def is_table_allowed(alias: str) -> bool:
    """Return whether `alias` may use the fence table. A write to a replica breaks replication."""
    is_replica = connections.settings.get(alias, {}).get("TEST", {}).get("MIRROR")
    # get_model() would fail if a test's available_apps omits distlock.
    is_allowed = router.allow_migrate_model(alias, apps.get_registered_model("distlock", "fence"))
    # In a tenant's schema, the router rejects the shared table, although queries can use it.
    return not is_replica and bool(is_allowed or get_tenant_schema(alias))


def get_tenant_schema(alias: str) -> str | None:
    """Return the active django-tenants schema of `alias`, or `None` for the public schema."""
    schema = getattr(connections[alias], "schema_name", None) if alias in connections else None
    return None if schema == "public" else schema


def create_unusable_error(connection: Connection) -> ImproperlyConfigured:
    """Return the error for an unwritable fence table, and evict the table from `_tables`."""
    if connection.vendor not in BACKENDS:
        return ImproperlyConfigured(
            f"distlock cannot fence {connection.display_name}. Take the lock with using=None."
        )
    _tables.pop(identify_database(connection), None)
    return ImproperlyConfigured(
        f"A lock cannot record its fence in the {connection.alias!r} database. Run manage.py "
        "migrate, and GRANT SELECT, INSERT, UPDATE, DELETE ON distlock_fence to the current role. "
        "A lock around migrate itself, or around read-only work on a read-only connection, needs "
        "using=None."
    )


@contextmanager
def explain_missing_table(alias: str, problem: str) -> Iterator[None]:
    """Raise `ImproperlyConfigured` with `problem` if the block's table is missing or read-only."""
    try:
        yield
    except DatabaseError as error:
        if error.__cause__ and get_backend(connections[alias]).is_unusable(error.__cause__):
            raise ImproperlyConfigured(
                f"{problem} in the {alias!r} database. Run manage.py migrate, and let routers "
                "allow the app distlock there."
            ) from error
        raise


@cache
def warn_of_unfenced_write(alias: str) -> None:
    logger.warning(
        "Writes under a lock are not fenced in the %r database, which lacks distlock's table. "
        "Let routers allow the app distlock there, and run migrate for it.",
        alias,
    )


def prune_if_due(connection: Connection) -> None:
    """Prune old fence rows once per `PRUNE_INTERVAL`. `connection` must be in autocommit."""
    alias, now = connection.alias, monotonic()
    if now < _prune_at.get(alias, 0) or not (table := _tables.get(identify_database(connection))):
        return
    _prune_at[alias] = now + PRUNE_INTERVAL
    try:
        with connection.wrap_database_errors:
            row_count = connection._distlock.backend.prune_rows(
                connection, table, RETENTION, PRUNE_BATCH_SIZE
            )
    except DatabaseError as error:
        logger.warning("Old fences could not be pruned: %s", error)
    else:
        if row_count == PRUNE_BATCH_SIZE:
            _prune_at[alias] = 0


def identify_database(connection: BaseDatabaseWrapper) -> _DatabaseId:
    """Return a cache key for the database of `connection`. One alias may serve several tenants."""
    settings = connection.settings_dict
    return connection.alias, settings["NAME"], settings["HOST"], settings["PORT"]
