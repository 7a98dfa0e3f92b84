"""The private interfaces that docs/internals/design.md lists.

A test fails if a required interface changes. An optional one is also removed, and locks must work.
"""

import asyncio
import inspect
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from unittest.mock import patch

import pytest
from asgiref.sync import SyncToAsync, async_to_sync, sync_to_async
from celery.app.control import Control
from celery.worker.control import Panel
from django.contrib.sessions.backends.db import SessionStore
from django.db import connection, connections, router, transaction
from django.db.models.query import ModelIterable
from django.dispatch import Signal
from django.test import runner

from distlock import Lock
from distlock._conf.process import get_process
from distlock._db import boundaries
from distlock._db.backends import postgresql
from distlock._db.guard import Guard
from distlock._holds import scope
from distlock._redis.connections import Connection, SocketConnection
from tests.support.locks import acquire_once, acquire_once_in_task, is_held
from tests.testapp.models import Item

database = pytest.mark.django_db(transaction=True)


def create_spy(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


@database
@pytest.mark.parametrize("debug", [False, True])
def test_execute_and_executemany_reach_the_guard(monkeypatch, debug):
    connection.ensure_connection()
    monkeypatch.setattr(connections["default"], "force_debug_cursor", debug)
    with Lock("a"), create_spy(Guard, "execute") as execute, connection.cursor() as cursor:
        Item.objects.count()
        cursor.executemany("UPDATE testapp_item SET stock = %s", [[1]])
    assert [call.args[-1] for call in execute.call_args_list] == [False, True]


@database
def test_atomic_begins_and_ends_through_the_connection_methods():
    def record_calls(name):
        original = getattr(boundaries, name)
        return lambda *args: (original(*args), calls.append(name))[0]

    calls, names = [], ["set_autocommit", "commit", "roll_back", "close"]
    connection.ensure_connection()
    with Lock("a"), patch.multiple(boundaries, **{name: record_calls(name) for name in names}):
        with transaction.atomic():
            transaction.on_commit(lambda: calls.append("callback"))
            assert connection._distlock.is_begun_by_atomic
        with transaction.atomic():
            transaction.set_rollback(True)
            assert connection._distlock.current.is_rollback_requested
        connection.close()
    assert calls == [
        *("set_autocommit", "commit", "callback", "set_autocommit"),
        *("set_autocommit", "roll_back", "set_autocommit", "close"),
    ]


@database
def test_run_on_commit_entries_have_savepoints_callback_and_robust():
    with transaction.atomic(), transaction.atomic():
        transaction.on_commit(list, robust=True)
        assert connection.run_on_commit == [(set(connection.savepoint_ids), list, True)]


def test_testcase_atomic_block_has_from_testcase(db):
    with transaction.atomic():
        assert [block._from_testcase for block in connection.atomic_blocks] == [True, False]


def test_orm_uses_router_instance_and_model_iterable(db):
    with patch.object(router, "db_for_read", return_value="default") as db_for_read:
        assert Item.objects.all()._iterable_class is ModelIterable
        Item.objects.count()
    assert db_for_read.called


def test_session_stores_data_in_session_cache():
    session = SessionStore()
    session["a"] = 1
    assert (session._session_cache, session._distlock_stored) == ({"a": 1}, {})


def test_live_receivers_returns_sync_and_async_groups():
    async def receive_async(**kwargs): ...
    def receive_sync(**kwargs): ...

    signal = Signal()
    signal.connect(receive_async)
    signal.connect(receive_sync)
    assert [list(group) for group in signal._live_receivers(None)] == [
        [receive_sync],
        [receive_async],
    ]


def test_parallel_runner_sets_worker_id():
    assert runner._worker_id == 0
    assert "_worker_id" in inspect.getsource(runner._init_worker)


def test_async_to_sync_calls_main_wrap_on_the_callers_thread():
    async def get_owner():
        return scope.get_current_owner()

    assert async_to_sync(get_owner)() == scope.get_current_owner()


def test_celery_revokes_through_control_and_the_workers_panel():
    assert list(inspect.signature(Control.revoke).parameters)[1] == "task_id"
    assert list(inspect.signature(Panel.data["revoke"]).parameters)[1] == "task_id"


@pytest.mark.parametrize("is_available", [True, False])
def test_asgiref_thread_local_is_optional(monkeypatch, is_available):
    assert scope._asgiref_local is SyncToAsync.threadlocal
    if not is_available:
        monkeypatch.setattr(scope, "_asgiref_local", scope.AsyncToSync)

    async def main():
        return scope.get_current_owner() == await sync_to_async(scope.get_current_owner)()

    assert asyncio.run(main())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has the faster connection")
@pytest.mark.parametrize("is_available", [True, False])
def test_redis_py_socket_is_optional(proxy, monkeypatch, is_available):
    if not is_available:
        monkeypatch.setattr("distlock._redis.connections._get_socket", lambda opened: None)
    assert acquire_once("a") < acquire_once_in_task("a")
    with Lock("a"):
        assert is_held("a")
    [server] = get_process().runtime.router.servers
    assert set(map(type, server._connections)) == {SocketConnection if is_available else Connection}


@database
@pytest.mark.postgres
def test_psycopg_private_autocommit_suppresses_begin():
    with transaction.atomic():
        driver = connection.connection
        assert postgresql._is_between_transactions(connection)
        postgresql._send_with_begin(connection, lambda: driver.execute("SELECT 1"))
        assert postgresql._is_between_transactions(connection) and not driver.autocommit


@database
@pytest.mark.postgres
def test_a_read_under_a_lock_has_one_result_set():
    with Lock("a"), connection.cursor() as cursor:
        cursor.execute("SELECT 7")
        assert (cursor.fetchall(), cursor.nextset()) == ([(7,)], None)


def test_django_tenants_sets_search_path_flag():
    source = Path(find_spec("django_tenants").origin).with_name("postgresql_backend") / "base.py"
    assert "self._setting_search_path = True" in source.read_text()


PRODUCTION_SCRIPT = """
import sys, asgiref.sync, django
before = asgiref.sync.AsyncToSync.main_wrap
import distlock
assert asgiref.sync.AsyncToSync.main_wrap is before
django.setup()
with distlock.Lock("a"):
    print([name for name in sys.modules if name.startswith("distlock.testing")])
"""


def test_importing_patches_nothing_and_production_loads_no_test_code():
    result = subprocess.run(
        [sys.executable, "-c", PRODUCTION_SCRIPT], capture_output=True, text=True
    )
    assert (result.stdout, result.stderr) == ("[]\n", "")
