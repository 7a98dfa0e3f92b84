"""Checks that fencing is supported on every database that receives model writes."""

import sys
from collections.abc import Iterable
from contextlib import suppress

from django.apps import apps
from django.conf import settings
from django.core.checks import CheckMessage, Error, Tags, Warning, register
from django.db import DEFAULT_DB_ALIAS, connections, router

from distlock._db import tables
from distlock._db.backends import BACKENDS
from distlock._db.typed import get_connection
from distlock.models import Fence


@register("distlock")
def check_routers(**kwargs: object) -> list[CheckMessage]:
    # A project may leave "default" unconfigured, and pass `using` to each lock.
    databases = settings.DATABASES
    engine = databases.get(DEFAULT_DB_ALIAS, {}).get("ENGINE", "dummy")
    aliases = list(databases) if engine.endswith("dummy") else [DEFAULT_DB_ALIAS]
    if not aliases or any(router.allow_migrate_model(alias, Fence) for alias in aliases):
        return []
    return [
        Error(
            f"A database router keeps distlock's table out of {', '.join(map(repr, aliases))}, "
            "so queries under a lock would fail.",
            hint='Have allow_migrate() return True for the app_label "distlock" on every database '
            "that locks guard, then run migrate for it. If distlock is already listed as "
            'migrated there, first run "migrate distlock zero --fake".',
            id="distlock.E003",
        )
    ]


@register("distlock")
def check_written_databases(**kwargs: object) -> list[CheckMessage]:
    return [
        _create_unfenced_warning(alias, "a router or TEST's MIRROR keeps distlock's table out")
        for alias in _get_write_aliases() - {DEFAULT_DB_ALIAS}
        if not tables.is_table_allowed(alias)
    ]


@register("distlock")
def check_vendors(**kwargs: object) -> list[CheckMessage]:
    return [
        Error(
            f"distlock cannot fence the {alias!r} database, which is {database.display_name}. It "
            "fences PostgreSQL, MySQL, MariaDB and SQLite.",
            hint="Keep what locks protect in one of those. To go without a fence here, take every "
            'lock with using=None or another alias, and add "distlock.E005" to '
            "SILENCED_SYSTEM_CHECKS.",
            id="distlock.E005",
        )
        for alias in sorted(_get_write_aliases() | {DEFAULT_DB_ALIAS})
        if (database := connections[alias]).vendor not in BACKENDS
        and not database.settings_dict["ENGINE"].endswith("dummy")
    ]


@register(Tags.database)
def check_tables(databases: Iterable[str] | None = None, **kwargs: object) -> list[CheckMessage]:
    if not databases or sys.argv[1:2] == ["migrate"]:  # migrate is about to create the table
        return []
    warnings = []
    for alias in filter(tables.is_table_allowed, _get_write_aliases().intersection(databases)):
        connection = get_connection(alias)
        if connection.vendor not in BACKENDS:
            continue  # reported by check_vendors()
        with connection.temporary_connection():
            if not BACKENDS[connection.vendor].find_table(connection)[0]:
                warnings.append(_create_unfenced_warning(alias, "distlock's table is missing"))
    return warnings


def _get_write_aliases() -> set[str]:
    aliases = set()
    for model in apps.get_models():
        if model._meta.app_label != "distlock":
            with suppress(Exception):  # a router may require a tenant, or reject a read-only model
                aliases.add(router.db_for_write(model))
    return aliases & set(settings.DATABASES)


def _create_unfenced_warning(alias: str, cause: str) -> CheckMessage:
    return Warning(
        f"Models are written to the {alias!r} database, but {cause}. A holder that has lost its "
        "lock could overwrite its successor's work there.",
        hint='Have allow_migrate() return True for the app_label "distlock" there, and run '
        f'"migrate --database {alias}". If distlock is already listed as migrated there, first '
        'run "migrate distlock zero --fake" for it.',
        id="distlock.W004",
    )
