"""Usage: python -m scripts.lib.django_suite [TEST_LABEL ...]

Each database is tested twice: without a lock, and with a lock held during each test.
"""

import os
import subprocess
import sys
import tarfile
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import django

from scripts.lib.ports import HOST
from scripts.lib.servers import PostgresServer, RedisServer

MODULES = """
    async backends basic bulk_create db_utils delete get_or_create multiple_database queries
    raw_query select_for_update sessions_tests test_utils transaction_hooks transactions update
"""


def download_tests() -> Path:
    """Return the `tests` directory of the installed Django's sdist."""
    directory, version = Path(sys.prefix) / "django-sdist", django.__version__
    source = directory / f"django-{version}"
    if not source.exists():
        download = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
        options = ["--no-binary", "django", "--dest", str(directory)]
        subprocess.run([*download, *options, f"django=={version}"], check=True)
        with tarfile.open(f"{source}.tar.gz") as archive, TemporaryDirectory(dir=directory) as temp:
            archive.extractall(temp)
            (Path(temp) / source.name).rename(source)
    return source / "tests"


def main(labels: list[str]) -> int:
    command = [sys.executable, str(download_tests() / "runtests.py"), "--parallel=1", "--noinput"]
    command += [f"--settings={__package__}.settings", *(labels or MODULES.split())]
    has_failed = False
    with RedisServer() as redis, PostgresServer() as postgres:
        for url, is_locked in product([postgres.get_url(), "sqlite://:memory:"], [False, True]):
            print(f"{url.partition(':')[0]}, {'under a' if is_locked else 'no'} lock", flush=True)
            variables = {
                "PYTHONPATH": str(Path.cwd()),
                "TEST_REDIS_URL": f"redis://{HOST}:{redis.port}/0",
                "TEST_DATABASE_URL": url,
                "TEST_UNDER_LOCK": "1" if is_locked else "",
            }
            has_failed |= subprocess.run(command, env=os.environ | variables).returncode != 0
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
