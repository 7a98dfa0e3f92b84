"""Runs the tests on other versions of Redis, databases and brokers.

Each row has a conda-forge environment in .venv/matrix. Arguments after -- replace the row's list
of tests, and are passed to pytest, or to Django's runtests.py in the django row.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

from scripts.lib.databases import MariaDBServer, MySQLServer, PgBouncer
from scripts.lib.programs import MissingProgramError
from scripts.lib.servers import PostgresServer

ENVIRONMENTS = Path(sys.prefix) / "matrix"

PACKAGES = (
    "activity admin batching celery checks conf core db holds instances lock management once "
    "public redis rest_framework rows tasks testing views"
)
LIBRARY_TESTS = [
    *(f"tests/{package}" for package in PACKAGES.split()),
    "tests/deployments",
    *("-m", "slow or not slow"),
    "--ignore=tests/public/test_packaging.py",  # this test module requires pip
]
DATABASE_TESTS = [
    "tests/lock",
    "tests/db",
    "tests/views",
    "tests/rows",
    "tests/once",
    "tests/batching",
    "tests/instances",
    "tests/deployments/test_several_databases.py",
    *("-m", "slow or not slow"),
]
MYSQL_TESTS = [
    *DATABASE_TESTS,
    "tests/deployments/databases/test_mysql.py",
    "tests/deployments/databases/test_mysql_admin.py",
    "tests/deployments/databases/test_mysql_oversell.py",
]
PGBOUNCER_TESTS = [
    *DATABASE_TESTS,
    "tests/deployments/databases/test_pgbouncer.py",
    "--ignore=tests/db/test_database_settings.py",  # requires a dedicated session
    # The deselected tests also require a dedicated session.
    "--deselect=tests/batching/test_sharing.py::test_a_session_with_possible_state",
    "--deselect=tests/batching/test_sharing.py::test_a_session_that_a_receiver",
]
# conda-forge has no mysqlclient for this Python, so pip builds against the row's mysql-devel.
MYSQL_DRIVERS = "mysqlclient pymysql[rsa]"
BROKER_TESTS = ["tests/deployments/brokers"]


@contextmanager
def run_pooled_postgres() -> Iterator[PgBouncer]:
    with PostgresServer() as postgres, PgBouncer(postgres) as pooler:
        yield pooler


@dataclass(frozen=True)
class Row:
    conda: str
    tests: list[str]
    #: The database server's factory. If `None`, the tests start their own PostgreSQL.
    database: Callable[[], AbstractContextManager[Any]] | None = None
    workers: int = 4
    #: PyPI packages to install in addition to requirements.txt.
    pip: str = ""
    #: The module that runs `tests`, or "" for pytest.
    runner: str = ""


ROWS = {
    "oldest": Row("redis-server=6.2", LIBRARY_TESTS),
    "newest": Row("redis-server=8 postgresql=18", LIBRARY_TESTS),
    # MySQL 9's client library cannot log in to MariaDB.
    "mariadb": Row("valkey-server mysql-devel=8", MYSQL_TESTS, MariaDBServer, pip=MYSQL_DRIVERS),
    "mysql": Row(
        "redis-server=8 mysql-server mysql-devel", MYSQL_TESTS, MySQLServer, pip=MYSQL_DRIVERS
    ),
    "rabbitmq3": Row("redis-server=7 rabbitmq-server=3.13", BROKER_TESTS, workers=0),
    "rabbitmq4": Row("redis-server=8 rabbitmq-server=4", BROKER_TESTS, workers=0),
    "huey": Row("redis-server=8", ["tests/tasks"], workers=0, pip="huey"),
    "slow": Row("redis-server=8 pip", ["-m", "slow"], workers=3),
    "django": Row("redis-server=8 pip", [], runner="scripts.lib.django_suite"),
    "pgbouncer": Row("redis-server=7", PGBOUNCER_TESTS, run_pooled_postgres),
}


def run_command(*command: str | Path) -> None:
    print("+", shlex.join(map(str, command)), file=sys.stderr, flush=True)
    subprocess.run(command, check=True)


def build_environment(row: Row, prefix: Path) -> None:
    package_list = prefix / "installed"
    packages = f"python={Path('.python-version').read_text().strip()} uv {row.conda}"
    if not package_list.exists() or package_list.read_text() != packages:
        channel = ["--override-channels", "--channel", "conda-forge"]
        run_command("micromamba", "create", "-qy", "--prefix", prefix, *channel, *packages.split())
        package_list.write_text(packages)
    install = ["pip", "install", "--quiet", "--requirement", "requirements.txt"]
    run_command(prefix / "bin/uv", *install, "--python", prefix / "bin/python")
    if row.pip:
        flags = {
            "MYSQLCLIENT_CFLAGS": f"-I{prefix}/include -I{prefix}/include/mysql",
            "MYSQLCLIENT_LDFLAGS": f"-L{prefix}/lib -Wl,-rpath,{prefix}/lib -lmysqlclient",
        }
        # A cached wheel may be linked to another row's library.
        install = ["pip", "install", "--quiet", "--no-cache", *row.pip.split()]
        with patch.dict(os.environ, flags):
            run_command(prefix / "bin/uv", *install, "--python", prefix / "bin/python")


def run_tests(row: Row, prefix: Path, arguments: list[str]) -> None:
    # Use an explicit path: with Valkey, PATH would resolve to the system's redis-server.
    [redis, *_] = (*prefix.glob("bin/redis-server"), *prefix.glob("bin/valkey-server"))
    variables = {
        "PATH": f"{prefix / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "DISTLOCK_TEST_REDIS_SERVER": str(redis),
    }
    with patch.dict(os.environ, variables), ExitStack() as servers:
        if row.database:
            database = servers.enter_context(row.database())
            os.environ["DISTLOCK_TEST_DATABASE_URL"] = database.get_url()
        # Disable xdist if `row.database` is set: xdist workers would share and flush one database.
        workers = "0" if row.database else str(row.workers)
        runner = [row.runner] if row.runner else ["pytest", "-q", "-n", workers]
        run_command(prefix / "bin/python", "-m", *runner, *(arguments or row.tests))


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="scripts/matrix",
        usage="%(prog)s [ROW ...] [-- PYTEST_ARGUMENT ...]",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:10} {row.conda}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: every row")
    separator_index = argv.index("--") if "--" in argv else len(argv)
    names = parser.parse_args(argv[:separator_index]).rows or list(ROWS)
    if unknown_names := [name for name in names if name not in ROWS]:
        parser.error(f"unknown row {unknown_names[0]!r}. Use {', '.join(ROWS)}.")
    if not shutil.which("micromamba"):
        parser.error("micromamba, which installs each row's Python and Redis, is not on PATH.")

    has_failed = False
    summary = []
    for name in names:
        start_time, outcome = time.monotonic(), "passed"
        try:
            build_environment(ROWS[name], ENVIRONMENTS / name)
            run_tests(ROWS[name], ENVIRONMENTS / name, argv[separator_index + 1 :])
        except (subprocess.CalledProcessError, MissingProgramError) as error:
            print(error, file=sys.stderr)
            has_failed, outcome = True, "FAILED"
        summary.append(f"{name:10} {outcome} in {time.monotonic() - start_time:.0f} s")
    print(*summary, sep="\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
