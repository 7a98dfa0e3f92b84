import argparse
import os
import secrets
import sys
from contextlib import ExitStack

import django
from django.core.management import call_command
from django.db import OperationalError, connection

from scripts.lib.programs import MissingProgramError
from scripts.lib.servers import PostgresServer, RedisServer


def parse_count(text: str, maximum: int = 100_000) -> int:
    if not 1 <= int(text) <= maximum:
        raise argparse.ArgumentTypeError(f"must be from 1 to {maximum}, not {text}")
    return int(text)


def parse_worker_count(text: str) -> int:
    return parse_count(text, maximum=64)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/demo", description="Run a flash sale and audit it.")
    parser.add_argument("--buyers", type=parse_count, default=1000, help="default: %(default)s")
    parser.add_argument("--items", type=parse_count, default=100, help="default: %(default)s")
    parser.add_argument("--postgres", action="store_true", help="start PostgreSQL, not SQLite")
    parser.add_argument(
        "--sync-workers",
        type=parse_worker_count,
        metavar="N",
        help="use N single-threaded gunicorn workers",
    )
    parser.add_argument("--serve", action="store_true", help="serve the shop until Ctrl-C")
    return parser.parse_args()


def set_up_environment(servers: ExitStack, use_postgres: bool) -> None:
    """Start private servers, export their URLs to the environment, and run the migrations."""
    redis = servers.enter_context(RedisServer())
    if use_postgres:
        os.environ["DATABASE_URL"] = servers.enter_context(PostgresServer()).get_url()
    elif not os.environ.get("DATABASE_URL"):
        os.environ["DATABASE_URL"] = f"sqlite:///{redis.directory}/shop.sqlite3"
    # CELERY_* variables override Celery's settings, and could point to another project's broker.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    os.environ.update(
        DEBUG="0",
        ALLOWED_HOSTS="localhost 127.0.0.1",
        DJANGO_SETTINGS_MODULE="shop.config.settings",
        REDIS_URL=redis.get_url(),
        SECRET_KEY=secrets.token_urlsafe(50),
    )
    django.setup()
    try:
        tables = connection.introspection.table_names()
    except OperationalError as error:
        sys.exit(f"The database at DATABASE_URL cannot be reached: {error}")
    if tables:
        sys.exit(
            "The database at DATABASE_URL is not empty. Unset DATABASE_URL, or use an empty one."
        )
    print(f"Starting the shop on Redis and {connection.display_name}.", flush=True)
    call_command("migrate", verbosity=0)


def main() -> int:
    arguments = parse_arguments()
    with ExitStack() as servers:
        set_up_environment(servers, arguments.postgres)
        # These modules import models, so they require django.setup().
        from scripts.sale import flash_sale, serve

        if arguments.serve:
            serve.serve_shop(arguments.items, arguments.sync_workers)
        return (
            0
            if flash_sale.run_sale(arguments.buyers, arguments.items, arguments.sync_workers)
            else 1
        )


if __name__ == "__main__":
    try:
        sys.exit(main())
    except MissingProgramError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        print("\nStopped.")
        sys.exit(130)
