"""Locks leaked by a project's tests are released between tests, under Django and pytest."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from django.conf import settings

from distlock import Lock, list_locks
from scripts.lib.child import Child

SETTINGS = """
INSTALLED_APPS = ["django.contrib.contenttypes", "distlock"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3"}}
DISTLOCK = {"URL": %r, "WAIT": 0}
"""

LEAK_HELPERS = """
import threading

from django.contrib.contenttypes.models import ContentType

from distlock import Lock, list_locks
from distlock._tasks.claims import QUEUED, Claim

leaked_holds = []

def get_lock_names():
    return [lock.name for lock in list_locks("test:")]

def leak_locks(expected=()):
    assert get_lock_names() == list(expected)
    assert Claim.create("test:unique").acquire("id", "task", QUEUED, 600) is None
    ContentType.objects.count()
    with Lock("test:cron", min_hold=600):
        pass
    leaked_holds.append(Lock("test:leaked", min_hold=600).acquire())
    thread = threading.Thread(target=lambda: leaked_holds.append(Lock("test:thread").acquire()))
    thread.start()
    thread.join()
    hold = Lock("test:lost", max_hold=0.3).acquire()
    while not hold.lost:
        threading.Event().wait(0.01)
"""

# These test cases do not import `distlock.testing`, because isolation must not depend on it.
TEST_CASES = """
from unittest.mock import patch

from django.db import connection
from django.test import TestCase, TransactionTestCase

class LeakingTestsMixin:
    def test_first_run_starts_without_leaked_locks(self):
        leak_locks()

    def test_second_run_starts_without_leaked_locks(self):
        with Lock("test:atomic", atomic=True):
            pass
        leak_locks()

class AtomicTests(LeakingTestsMixin, TestCase):
    async def test_async_test_starts_without_leaked_locks(self):
        assert get_lock_names() == []
        await Lock("test:async").aacquire()

class TransactionalTests(LeakingTestsMixin, TransactionTestCase):
    def test_lock_is_held_until_commit(self):
        names_at_commit = []
        commit = connection._commit
        with patch.object(
            connection, "_commit", lambda: (names_at_commit.extend(get_lock_names()), commit())
        ):
            with Lock("test:atomic", atomic=True):
                pass
        assert names_at_commit == ["test:atomic"]

class ClassLockTests(TestCase):
    @classmethod
    def setUpClass(cls):
        super().setUpClass()
        cls.enterClassContext(Lock("test:class", using=None))

    def test_first_run_starts_without_leaked_locks(self):
        leak_locks(["test:class"])

    test_second_run_starts_without_leaked_locks = test_first_run_starts_without_leaked_locks
"""

PYTEST_FUNCTIONS = """
import pytest

@pytest.fixture(scope="class")
def class_lock():
    with Lock("test:class", using=None):
        yield

@pytest.fixture
def function_lock():
    with Lock("test:function", using=None):
        yield

@pytest.mark.parametrize("database", ["db", "transactional_db"])
def test_function_starts_without_leaked_locks(database, request):
    request.getfixturevalue(database)
    leak_locks()

class TestFixtures:
    @pytest.mark.parametrize("iteration", range(2))
    def test_fixture_locks_are_not_released(self, class_lock, function_lock, db, iteration):
        leak_locks(["test:class", "test:function"])
"""


def get_plugin_module():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())
    return project["project"]["entry-points"]["pytest11"]["distlock"]


@pytest.mark.parametrize(
    ("runner", "backend"),
    [
        pytest.param("django", "memory", marks=pytest.mark.slow),
        ("django", "redis"),
        ("pytest", "memory"),
    ],
)
def test_leaked_locks_are_released_between_tests(runner, backend, tmp_path):
    url = "memory://" if backend == "memory" else str(settings.DISTLOCK["URL"])
    (tmp_path / "settings.py").write_text(SETTINGS % url)
    (tmp_path / "test_leaks.py").write_text(
        LEAK_HELPERS + TEST_CASES + PYTEST_FUNCTIONS * (runner == "pytest")
    )
    arguments, summary = {
        "django": (["test"], "Ran 8 tests"),
        "pytest": (["-p", "pytest_django.plugin", "-p", get_plugin_module()], "12 passed"),
    }[runner]
    env = {"DJANGO_SETTINGS_MODULE": "settings", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}

    with Lock("unrelated"):
        result = subprocess.run(
            [sys.executable, "-m", runner, *arguments],
            cwd=tmp_path,
            env={**os.environ, **env},
            capture_output=True,
            text=True,
        )
        output = result.stdout + result.stderr
        assert result.returncode == 0 and summary in output, output
        assert [lock.name for lock in list_locks()] == ["unrelated"]


PARALLEL_TEST_CASES = """
import os, pathlib, time
from django.test import SimpleTestCase
from distlock import Lock

class ConcurrentHoldMixin:
    def test_workers_hold_same_lock_name_concurrently(self):
        with Lock("name", using=None):
            pathlib.Path(f"{os.getpid()}.holds").touch()
            while len(list(pathlib.Path().glob("*.holds"))) < 2:
                time.sleep(0.01)

class FirstWorkerTests(ConcurrentHoldMixin, SimpleTestCase): pass
class SecondWorkerTests(ConcurrentHoldMixin, SimpleTestCase): pass
"""


@pytest.mark.parametrize(
    "command",
    [["django", "test", "--parallel=2"], ["pytest", "-n2", "--dist=loadscope"]],
    ids=["django", "xdist"],
)
@pytest.mark.slow
def test_parallel_workers_do_not_share_locks(command, tmp_path):
    (tmp_path / "settings.py").write_text(SETTINGS % str(settings.DISTLOCK["URL"]))
    (tmp_path / "test_parallel.py").write_text(PARALLEL_TEST_CASES)
    env = {"DJANGO_SETTINGS_MODULE": "settings"}
    with Child([sys.executable, "-m", *command], cwd=tmp_path, env=env) as child:
        assert child.process.wait(60) == 0, child.read_output()
