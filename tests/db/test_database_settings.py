"""Fencing with isolation levels, timeouts, and read-only or unmigrated databases."""

import sys

import pytest
from django.core.exceptions import ImproperlyConfigured
from django.core.management import call_command
from django.db import DatabaseError, OperationalError, connection, connections, transaction
from django.db.models import F
from psycopg import IsolationLevel

from distlock import Lock, LockBusy, LockError
from scripts.lib.waiting import wait_until
from tests.support.databases import run_query
from tests.support.locks import get_queue_length, is_held
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def increment_stock(isolation=None):
    if isolation:
        connection.settings_dict["OPTIONS"] = {"isolation_level": isolation}
    with Lock("stock", atomic=True, wait=30):
        Item.objects.update(stock=Item.objects.get().stock + 1)


@pytest.mark.postgres
@pytest.mark.parametrize(
    "statement",
    [
        "SET TRANSACTION ISOLATION LEVEL SERIALIZABLE",
        "\n set transaction isolation level serializable",
    ],
)
def test_set_transaction_can_be_first_statement(statement):
    with Lock("stock", atomic=True):
        run_query(statement)
        assert run_query("SHOW transaction_isolation") == "serializable"


@pytest.mark.postgres
def test_configured_isolation_level_is_preserved(in_thread, monkeypatch):
    options = {"isolation_level": IsolationLevel.SERIALIZABLE}
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)

    def get_isolation_level():
        with Lock("stock", atomic=True):
            return run_query("SHOW transaction_isolation")

    assert in_thread(get_isolation_level).result() == "serializable"


@pytest.mark.postgres
@pytest.mark.skipif(sys.platform != "linux", reason="psycopg traces only on Linux")
def test_fenced_transaction_uses_one_fewer_round_trip(tmp_path):
    def count_round_trips(block):
        with (tmp_path / "trace").open("w") as trace:
            connection.connection.pgconn.trace(trace.fileno())
            with block:
                Item.objects.create()
            connection.connection.pgconn.untrace()
        return (tmp_path / "trace").read_text().count("ReadyForQuery")

    with Lock("warm"):  # opens the connection and runs any pending pruning
        Item.objects.count()
    assert (
        count_round_trips(Lock("stock", atomic=True)),
        count_round_trips(transaction.atomic()),
    ) == (2, 3)


@pytest.mark.postgres
@pytest.mark.parametrize("atomic", [False, True])
def test_session_lock_timeout_is_preserved(in_thread, atomic):
    def get_lock_timeouts():
        run_query("SET lock_timeout = '77s'")
        with Lock("stock", atomic=atomic):
            Item.objects.count()
            timeout_in_block = run_query("SHOW lock_timeout")
        return timeout_in_block, run_query("SHOW lock_timeout")

    assert in_thread(get_lock_timeouts).result() == ("77s", "77s")


@pytest.mark.postgres
def test_local_lock_timeout_remains_transaction_scoped():
    with transaction.atomic():
        run_query("SET LOCAL lock_timeout = '77s'")
        with Lock("stock"):
            Item.objects.count()
            assert run_query("SHOW lock_timeout") == "77s"
    assert run_query("SHOW lock_timeout") == "0"


@pytest.mark.postgres
@pytest.mark.parametrize("isolation", [IsolationLevel.REPEATABLE_READ, IsolationLevel.SERIALIZABLE])
def test_waiter_snapshot_starts_after_acquisition(spawn, isolation):
    Item.objects.create()
    with Lock("stock"):
        waiters = [spawn(increment_stock, isolation) for _ in range(3)]
        wait_until(lambda: get_queue_length("stock") == 3)
    for waiter in waiters:
        waiter.result()
    assert Item.objects.get().stock == 3


@pytest.mark.postgres
def test_snapshot_older_than_lock_cannot_commit(spawn):
    item = Item.objects.create()
    with pytest.raises((DatabaseError, LockError)), transaction.atomic():
        run_query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        Item.objects.count()
        spawn(increment_stock).result()
        with Lock("stock"):
            # Write a different row, so that only the fence row can cause a serialization failure.
            item.sales.create(buyer=f"saw {Item.objects.get().stock}")
    assert not item.sales.exists()
    assert not is_held("stock")


@pytest.mark.postgres
def test_read_only_transaction_error_suggests_using_none():
    def count_items(**options):
        with transaction.atomic():
            run_query("SET TRANSACTION READ ONLY")
            with Lock("stock", **options):
                return Item.objects.count()

    with pytest.raises(ImproperlyConfigured, match="using=None"):
        count_items()
    assert not is_held("stock")
    assert count_items(using=None) == 0


def migrate_database(alias, database_name, **options):
    connections[alias].settings_dict["NAME"] = database_name
    with Lock("migrate", **options):
        call_command("migrate", "distlock", database=alias, verbosity=0)
    return connections[alias].introspection.table_names()


@pytest.fixture
def empty_database(using, tmp_path):
    if connections[using].vendor == "sqlite":
        yield str(tmp_path / "fresh.sqlite3")
        return
    name = f"{connection.settings_dict['NAME']}_fresh"
    run_query(f"CREATE DATABASE {name}")
    yield name
    run_query(f"DROP DATABASE {name}")


def test_unmigrated_database_error_suggests_using_none(spawn, using, empty_database):
    with pytest.raises(ImproperlyConfigured, match="using=None"):
        spawn(migrate_database, using, empty_database, using=using).result()
    assert not is_held("migrate")
    assert (
        "django_migrations" in spawn(migrate_database, using, empty_database, using=None).result()
    )


def increment_with_options(using, options):
    connections[using].settings_dict["OPTIONS"] = options
    with Lock("stock", using=using, atomic=True, wait=0.1):
        Item.objects.using(using).update(stock=F("stock") + 1)


@pytest.mark.parametrize(
    ("using", "options"),
    [
        pytest.param("default", {"server_side_binding": True}, marks=pytest.mark.postgres),
        pytest.param(
            "default", {"options": "-c statement_timeout=800"}, marks=pytest.mark.postgres
        ),
        ("sqlite", {"timeout": 0.1, "transaction_mode": "IMMEDIATE"}),
    ],
    ids=["server_side_binding", "statement_timeout", "IMMEDIATE"],
)
@pytest.mark.usefixtures("unterminable_sessions")
def test_open_predecessor_transaction_raises_lock_busy_with_driver_options(
    spawn, lock_redis, using, options
):
    items = Item.objects.using(using)
    with Lock("stock", using=using, atomic=True):
        items.create()
        lock_redis.flushdb()
        with pytest.raises(LockBusy):
            spawn(increment_with_options, using, options).result()
    spawn(increment_with_options, using, options).result()
    assert items.get().stock == 1


@pytest.mark.postgres
def test_terminated_idle_session_raises_operational_error(in_thread):
    backend_pid = run_query("SELECT pg_backend_pid()")
    in_thread(run_query, f"SELECT pg_terminate_backend({backend_pid}, 30000)").result()
    with pytest.raises(OperationalError), Lock("stock", atomic=True):
        Item.objects.create()
    assert not is_held("stock")


@pytest.mark.postgres
def test_terminated_session_releases_lock(in_thread):
    with pytest.raises(DatabaseError), Lock("stock", atomic=True):
        Item.objects.create()
        backend_pid = run_query("SELECT pg_backend_pid()")
        in_thread(run_query, f"SELECT pg_terminate_backend({backend_pid}, 30000)").result()
    assert not is_held("stock")
    assert not Item.objects.exists()


@pytest.mark.postgres
@pytest.mark.parametrize("names", ["a", "ab"])
def test_fence_supports_prepare_threshold_zero(names, monkeypatch, in_thread):
    connection.ensure_connection()  # the teardown's flush requires the default OPTIONS
    options = {"server_side_binding": True, "prepare_threshold": 0}
    monkeypatch.setitem(connection.settings_dict, "OPTIONS", options)

    def create_items():
        for _ in range(2):  # the first iteration may look up the fence table
            with Lock(*names, atomic=True):
                Item.objects.create()

    in_thread(create_items).result()
    assert Item.objects.count() == 2
