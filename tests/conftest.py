"""Starts a separate Redis and separate databases for each pytest process."""

import os
import tempfile
from contextlib import ExitStack

import django
import pytest
from django.conf import settings
from django.core.management import call_command
from django.db import connection, connections
from django.urls import path

from distlock import Lock
from scripts.lib import programs
from scripts.lib.ports import HOST
from scripts.lib.proxy import FaultProxy
from scripts.lib.servers import PostgresServer, RedisServer
from scripts.lib.waiting import wait_until
from tests.support.background import wait_for_reports
from tests.support.browser import browser, page  # noqa: F401
from tests.support.databases import is_behind_pooler
from tests.support.processes import spawn  # noqa: F401
from tests.support.threads import in_thread  # noqa: F401

REDIS = pytest.StashKey[RedisServer]()


def pytest_configure(config):
    # Before any worker starts, so that only one process installs what is missing.
    has_postgres = find_programs()
    if config.getoption("numprocesses", None) and not config.option.collectonly:
        # This process only distributes tests.
        return

    servers = ExitStack()
    config.add_cleanup(servers.close)
    directory = servers.enter_context(tempfile.TemporaryDirectory(prefix="distlock-"))
    # Each worker has a Redis of its own, so its keys need no other prefix.
    worker = os.environ.pop("PYTEST_XDIST_WORKER", "gw0")
    redis = config.stash[REDIS] = servers.enter_context(RedisServer())
    if url := os.environ.get("DISTLOCK_TEST_DATABASE_URL"):
        # The tests empty this database, so parallel workers need one each.
        database = url.replace("{worker}", worker)
    elif has_postgres:
        database = servers.enter_context(PostgresServer()).get_url()
    else:
        database = f"sqlite:///{directory}/default.sqlite3"

    os.environ.update(
        DJANGO_SETTINGS_MODULE="tests.settings",
        PYTHONPATH=os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(config.rootpath)])),
        TEST_REDIS_URL=f"redis://{HOST}:{redis.port}",
        TEST_DATABASE_URL=database,
        TEST_SQLITE_URL=f"sqlite:///{directory}/other.sqlite3",
    )
    django.setup()


def find_programs():
    """Require Redis, and return whether PostgreSQL is available."""
    try:
        programs.find_redis()
    except programs.MissingProgramError as error:
        raise pytest.UsageError(error) from error
    if os.environ.get("TEST_WITHOUT_POSTGRES"):
        return False
    try:
        programs.find_postgres()
    except programs.MissingProgramError as error:
        if os.environ.get("CI"):
            raise pytest.UsageError(error) from error
        # Workers inherit this, and do not try again.
        os.environ["TEST_WITHOUT_POSTGRES"] = str(error)
        return False
    return True


def pytest_terminal_summary(terminalreporter):
    if reason := os.environ.get("TEST_WITHOUT_POSTGRES"):
        terminalreporter.section("PostgreSQL was NOT tested", red=True, bold=True)
        terminalreporter.line(reason)


def pytest_runtest_setup(item):
    if item.get_closest_marker("postgres") and connection.vendor != "postgresql":
        pytest.skip("needs PostgreSQL")


@pytest.fixture(scope="session")
def django_db_setup(django_db_blocker):
    """Use the temporary databases under their own names, so that child processes find them."""
    with django_db_blocker.unblock():
        for alias in settings.DATABASES:
            call_command("migrate", database=alias, run_syncdb=True, verbosity=0)
        if is_behind_pooler():  # as Django requires
            connection.settings_dict["DISABLE_SERVER_SIDE_CURSORS"] = True
    yield
    connections.close_all()


@pytest.fixture(scope="session")
def redis_server(pytestconfig):
    """The Redis server in the settings. A test that stops or reconfigures Redis starts its own."""
    return pytestconfig.stash[REDIS]


@pytest.fixture(scope="session")
def lock_redis(redis_server):
    """A client of the database that holds the locks."""
    with redis_server.create_client(db=1) as client:
        yield client


@pytest.fixture(autouse=True)
def _empty_redis(lock_redis):
    wait_for_reports()
    lock_redis.flushall()


@pytest.fixture(params=["default", "sqlite"])
def using(request):
    """Each database alias in turn, for a test marked `django_db(databases="__all__")`."""
    return request.param


@pytest.fixture(params=[False, True], ids=["autocommit", "ATOMIC_REQUESTS"])
def atomic_requests(request, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", request.param)
    return request.param


@pytest.fixture
def unterminable_sessions(monkeypatch):
    """Simulate a former holder that has another database role, or runs 0.1.0."""
    from distlock._db.backends import get_backend
    from distlock._db.fence import Fences

    monkeypatch.setattr("distlock._db.former_holders.SessionTerminator.__call__", lambda self: None)
    add_hold = Fences.add_hold

    def add_hold_and_exempt_session(fences, hold):  # from successors in other processes
        add_hold(fences, hold)
        get_backend(fences.connection).exempt_session(fences.connection)

    monkeypatch.setattr(Fences, "add_hold", add_hold_and_exempt_session)
    yield
    connections["default"].close()


@pytest.fixture
def serve(settings):
    """`serve(view)` makes `view` the whole site, at "/" or at another route."""

    def set_urlconf(view, route=""):
        settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": [path(route, view)]})

    return set_urlconf


@pytest.fixture
def proxy(redis_server, settings):
    """Sends this process's locks through a `FaultProxy`."""
    with FaultProxy(redis_server.port) as proxy:
        settings.DISTLOCK = {**settings.DISTLOCK, "URL": proxy.get_url(db=1)}
        yield proxy


@pytest.fixture
def warm_proxy(proxy):
    """A `proxy` after warm-up: scripts loaded, a connection idle, and the channel subscribed."""
    with Lock("warm"):
        wait_until(lambda: any(request[0] == b"SUBSCRIBE" for request in proxy.requests))
    proxy.requests.clear()
