"""Creates the processes and databases of the Django project in `scripts.faults.site`."""

import secrets
import sys
from pathlib import Path

import psycopg

from scripts.lib.child import Child
from scripts.lib.servers import PostgresServer

ROOT = Path(__file__).parents[2]
SETTINGS = {"DJANGO_SETTINGS_MODULE": "scripts.faults.site.settings"}


def create_site_process(
    module: str, *arguments: object, ready: str | None = None, **env: str
) -> Child:
    """Return a `Child` that runs `module`. Each `env` keyword sets a CHAOS_* variable."""
    return Child(
        [sys.executable, "-m", "scripts.faults.site", module, *map(str, arguments)],
        ready=ready,
        env=SETTINGS | {f"CHAOS_{name.upper()}": value for name, value in env.items()},
        cwd=ROOT,
    )


def create_database(postgres: PostgresServer) -> str:
    """Create and migrate a database on `postgres`, and return the database's URL."""
    name = f"chaos_{secrets.token_hex(4)}"
    with psycopg.connect(postgres.get_url(), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    with Child(
        [sys.executable, "-m", "django", "migrate", "--run-syncdb", "--skip-checks"],
        env=SETTINGS | {"CHAOS_DATABASE_URL": postgres.get_url(name)},
        cwd=ROOT,
    ) as migrate:
        if migrate.process.wait():
            raise RuntimeError(f"migrate failed:\n{migrate.read_output()}")
    return postgres.get_url(name)
