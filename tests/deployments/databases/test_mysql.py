import os
import subprocess
import sys
from contextlib import closing, suppress
from datetime import timedelta

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import OperationalError, connection, transaction
from django.db.transaction import TransactionManagementError
from django.utils import timezone

from distlock import Lock, LockBusy, LockError, LockLost
from distlock._db import tables
from distlock._db.backends.base import create_second_connection, fetch_rows
from distlock.models import Fence
from scripts.lib.databases import MariaDBServer, MySQLServer
from scripts.lib.waiting import wait_until
from tests.support.databases import run_query
from tests.support.locks import get_queue_length, revoke_lock
from tests.support.threads import start_thread
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)


def is_blocked_in_mysql():
    with connection.cursor() as cursor:
        cursor.execute("SHOW STATUS LIKE 'Innodb_row_lock_current_waits'")
        return int(cursor.fetchone()[1]) > 0


def increment_stock():
    with Lock("stock", atomic=True, wait=30):
        Item.objects.update(stock=Item.objects.get().stock + 1)


@pytest.fixture(params=["repeatable read", None], ids=["by option", "by the server's default"])
def repeatable_read(request, monkeypatch):
    Item.objects.create()
    connection.close()
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", {"isolation_level": request.param})
    yield
    connection.close()


def test_lock_after_snapshot_first_read_is_rejected(repeatable_read):
    with pytest.raises(LockError, match="REPEATABLE READ"), transaction.atomic():
        Item.objects.get()
        start_thread(increment_stock).result(30)
        increment_stock()
    assert Item.objects.get().stock == 1


def test_read_committed_returns_previous_holder_writes():
    Item.objects.create()
    with transaction.atomic():
        Item.objects.get()
        start_thread(increment_stock).result(30)
        increment_stock()
    assert Item.objects.get().stock == 2


def test_fence_wait_does_not_start_snapshot(repeatable_read, in_thread):
    with transaction.atomic():
        with Lock("stock"):
            Item.objects.update(stock=1)
        successor = in_thread(increment_stock)
        wait_until(lambda: get_queue_length("stock") == 1)
        revoke_lock("stock")
        in_thread(wait_until, is_blocked_in_mysql).result()
    successor.result()
    assert Item.objects.get().stock == 2


def test_lock_acquired_before_snapshot_is_valid_after_savepoint_rollback(repeatable_read):
    with Lock("stock", atomic=True):
        Item.objects.get()
        with suppress(ZeroDivisionError), transaction.atomic():
            Item.objects.update(stock=50)
            raise ZeroDivisionError
        increment_stock()
    assert Item.objects.get().stock == 1


@pytest.mark.usefixtures("unterminable_sessions")
def test_predecessor_wait_times_out_and_preserves_session_timeout(in_thread):
    def run_successor():
        run_query("SET innodb_lock_wait_timeout = 77")
        with pytest.raises(LockBusy, match="transaction"), Lock("stock", atomic=True, wait=1):
            Item.objects.count()
        return run_query("SELECT @@innodb_lock_wait_timeout")

    with pytest.raises(LockLost), Lock("stock", atomic=True):
        Item.objects.count()
        revoke_lock("stock")
        assert in_thread(run_successor).result(20) == 77


def test_names_that_differ_in_case_have_separate_fences():
    for name in ("stock", "STOCK", "stock ", "stöck"):
        with Lock(name):
            Item.objects.count()
    assert Fence.objects.count() == 4


def test_read_only_transaction_error_suggests_using_none():
    with pytest.raises(ImproperlyConfigured, match="using=None"), Lock("stock", atomic=True):
        run_query("SET TRANSACTION READ ONLY")
        Item.objects.count()


def test_pruning_skips_locked_row(in_thread, monkeypatch):
    expired_at = timezone.now() - timedelta(days=1)
    Fence.objects.bulk_create(Fence(id=key, fence=1, stamped_at=expired_at) for key in (1, 2, 3))
    Item.objects.create()
    monkeypatch.setattr(tables, "_prune_at", {})
    with transaction.atomic():
        Fence.objects.select_for_update().get(id=2)
        in_thread(increment_stock).result(20)
    assert [fence.id for fence in Fence.objects.filter(fence=1)] == [2]


@pytest.mark.parametrize("method", ["execute", "callproc"])
def test_procedure_is_fenced_until_completion_and_returns_results(lock_redis, in_thread, method):
    def call_procedure():
        with Lock("stock"), connection.cursor() as cursor:
            if method == "execute":
                cursor.execute("CALL commit_and_wait()")
            else:
                cursor.callproc("commit_and_wait")
            return [len(cursor.fetchone()[0]), cursor.nextset() and cursor.fetchall()]

    waiter_count_sql = (
        "SELECT COUNT(*) FROM information_schema.processlist WHERE state = 'User lock'"
    )
    run_query(
        "CREATE PROCEDURE commit_and_wait() BEGIN COMMIT; "
        "SELECT REPEAT('a', 100000); SELECT REPEAT('a', 100000) LIMIT 0; "
        "DO GET_LOCK('gate', 30), RELEASE_LOCK('gate'); END"
    )
    run_query("DO GET_LOCK('gate', 0)")
    try:
        caller = in_thread(call_procedure)
        wait_until(lambda: run_query(waiter_count_sql))
        lock_redis.flushdb()
        with pytest.raises(LockBusy), Lock("stock", wait=0):
            Item.objects.count()
    finally:
        run_query("DO RELEASE_LOCK('gate')")
        run_query("DROP PROCEDURE commit_and_wait")
    assert caller.result(30) == [100000, ()]


def test_procedure_in_transaction_is_rejected_with_hint():
    run_query("CREATE PROCEDURE add_item() INSERT INTO testapp_item (stock) VALUES (1)")
    try:
        with Lock("stock", atomic=True) as hold:
            with pytest.raises(LockError, match=r"atomic=False.*unguarded"):
                run_query("CALL add_item()")
            with hold.unguarded():
                run_query("CALL add_item()")
    finally:
        run_query("DROP PROCEDURE add_item")
    assert Item.objects.count() == 1


def test_tableless_read_keeps_session_writable():
    with Lock("stock"):
        run_query("SELECT 1")
    Item.objects.create()


def test_read_only_transaction_rejects_writing_function_for_any_arguments():
    """This guarantees that a query that succeeded in read-only mode needs no second check."""
    run_query(
        "CREATE FUNCTION add_if(n int) RETURNS int MODIFIES SQL DATA BEGIN "
        "IF n THEN INSERT INTO testapp_item (stock) VALUES (n); END IF; RETURN n; END"
    )
    try:
        run_query("SET TRANSACTION READ ONLY")
        with pytest.raises(OperationalError, match="READ ONLY"):
            run_query("SELECT add_if(0)")
    finally:
        connection.close()
        run_query("DROP FUNCTION add_if")


SUCCESSOR_WITH_PYMYSQL = """
import django, pymysql
pymysql.install_as_MySQLdb()
django.setup()
from distlock import Lock
from tests.testapp.models import Item
with Lock("stock", atomic=True, wait=2):
    Item.objects.create(stock=2)
"""


def test_pymysql_terminates_stale_holder_session(lock_redis):
    with pytest.raises(LockLost), Lock("stock", atomic=True):
        Item.objects.create(stock=1)
        lock_redis.flushdb()
        subprocess.run([sys.executable, "-c", SUCCESSOR_WITH_PYMYSQL], check=True)
        Item.objects.count()
    assert Item.objects.get().stock == 2


@pytest.fixture(scope="module")
def rollback_on_timeout_url():
    """Start a separate server, because `innodb_rollback_on_timeout` is a startup option."""
    server = MariaDBServer() if connection.mysql_is_mariadb else MySQLServer()
    server.command.append("--innodb-rollback-on-timeout=ON")
    with server:
        yield server.get_url()


def write_after_lock_timeouts():
    call_command("migrate", run_syncdb=True, verbosity=0)
    Item.objects.create(stock=0)
    run_query("SET innodb_lock_wait_timeout = 1")
    with closing(create_second_connection(connection)) as other_connection:
        other_connection.set_autocommit(False)
        fetch_rows(other_connection, "SELECT * FROM testapp_item FOR UPDATE")
        with pytest.raises(TransactionManagementError), Lock("stock", atomic=True):
            with suppress(OperationalError):
                run_query("UPDATE testapp_item SET stock = 1")
            other_connection.rollback()
            Item.objects.update(stock=2)

        # On MariaDB, a locked fence row also causes a lock wait timeout.
        with pytest.raises(LockBusy), Lock("stock", wait=0):
            Item.objects.count()
            fetch_rows(other_connection, "SELECT * FROM distlock_fence FOR UPDATE")
            Item.objects.update(stock=3)
    return Item.objects.get().stock


def test_query_after_rollback_on_lock_timeout_raises(rollback_on_timeout_url):
    code = f"import django; django.setup(); import {__name__} as tests; "
    code += "print(tests.write_after_lock_timeouts())"
    environment = {**os.environ, "TEST_DATABASE_URL": rollback_on_timeout_url}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment) == b"0\n"
