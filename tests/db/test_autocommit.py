"""Every kind of write in autocommit mode is fenced, and otherwise behaves as without a lock."""

import sys
import threading
from contextlib import nullcontext, suppress
from unittest.mock import patch

import pytest
from django.db import DataError, IntegrityError, connection, connections, transaction

from distlock import Lock, LockBusy, LockError, LockLost
from distlock.models import Fence
from tests.support.databases import run_query
from tests.support.threads import start_thread
from tests.testapp.models import Coupon, Item, Use

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

INSERT = "INSERT INTO testapp_item (stock) VALUES (7)"


def insert_with_copy(cursor):
    with cursor.copy("COPY testapp_item (stock) FROM STDIN") as rows:
        rows.write_row([7])


def insert_with_composed_sql(cursor):
    from psycopg import sql

    cursor.execute(
        sql.SQL("INSERT INTO {} (stock) VALUES (7)").format(sql.Identifier("testapp_item"))
    )


def insert_with_template_string(cursor):
    cursor.execute(t"INSERT INTO {'testapp_item':i} (stock) VALUES ({7}) -- 100%s")


def insert_in_driver_transaction(cursor):
    with cursor.db.connection.transaction():
        cursor.execute(INSERT)


def create_executor(*sql_statements):
    return lambda cursor: [cursor.execute(statement) for statement in sql_statements]


ALL_VENDORS, POSTGRES, SERVER_VENDORS = (
    ("postgresql", "mysql", "sqlite"),
    ("postgresql",),
    ("postgresql", "mysql"),
)
WRITE_METHODS = {
    "orm": (ALL_VENDORS, lambda cursor: Item.objects.using(cursor.db.alias).create(stock=7)),
    "comment": (ALL_VENDORS, create_executor(f"/* SELECT */ {INSERT} -- 100%")),
    "many": (ALL_VENDORS, lambda c: c.executemany(INSERT.replace("7", "%s"), iter([(7,)]))),
    "sent BEGIN": (ALL_VENDORS, create_executor("BEGIN", INSERT, "COMMIT")),
    "string with BEGIN": (SERVER_VENDORS, create_executor(f"BEGIN; {INSERT}; COMMIT")),
    "string with SELECT": (SERVER_VENDORS, create_executor(f"SELECT 1; {INSERT}")),
    "string with SET": (POSTGRES, create_executor(f"SET TRANSACTION READ WRITE; {INSERT}")),
    "function": (SERVER_VENDORS, create_executor("SELECT add_item()")),
    "procedure that commits": (SERVER_VENDORS, create_executor("CALL add_item_and_commit()")),
    "callproc": (POSTGRES, lambda cursor: cursor.callproc("add_item")),
    "WITH": (POSTGRES, create_executor(f"WITH a AS ({INSERT} RETURNING id) SELECT * FROM a")),
    "bytes": (POSTGRES, create_executor(INSERT.encode())),
    "composed": (POSTGRES, insert_with_composed_sql),
    "t-string": (POSTGRES, insert_with_template_string),
    "copy": (POSTGRES, insert_with_copy),
    "stream": (POSTGRES, lambda cursor: list(cursor.stream(f"{INSERT} RETURNING id"))),
    "driver's transaction": (POSTGRES, insert_in_driver_transaction),
    "WITH first": (("sqlite",), create_executor(f"WITH a AS (SELECT 1) {INSERT}")),
    "WITH and RETURNING": (
        ("sqlite",),
        create_executor(f"WITH a AS (SELECT 1) {INSERT} RETURNING id"),
    ),
}
ROUTINES = {
    "postgresql": [
        f"CREATE FUNCTION add_item() RETURNS int AS $$ {INSERT} RETURNING 1 $$ LANGUAGE sql",
        "CREATE PROCEDURE add_item_and_commit() LANGUAGE plpgsql "
        f"AS $$ BEGIN COMMIT; {INSERT}; END $$",
    ],
    "mysql": [
        f"CREATE FUNCTION add_item() RETURNS int MODIFIES SQL DATA BEGIN {INSERT}; RETURN 1; END",
        f"CREATE PROCEDURE add_item_and_commit() BEGIN COMMIT; {INSERT}; SELECT 1; END",
    ],
}


@pytest.fixture
def routines():
    for statement in (definitions := ROUTINES.get(connection.vendor, [])):
        run_query(statement)
    yield
    if definitions:
        run_query("DROP FUNCTION add_item")
        run_query("DROP PROCEDURE add_item_and_commit")


@pytest.fixture(params=WRITE_METHODS)
def write_row(request, using, routines):
    vendors, write_method = WRITE_METHODS[request.param]
    if connections[using].vendor not in vendors:
        pytest.skip("not supported by this database vendor")

    def write_row():
        with connections[using].cursor() as cursor:
            write_method(cursor)

    return write_row


@pytest.mark.parametrize("is_first_query", [False, True], ids=["after a read", "first query"])
def test_stale_holder_write_is_rejected(write_row, items, supersede_holder, is_first_query):
    def write_on_new_connection():
        with pytest.raises(LockLost) as raised, Lock("stock"):
            is_first_query or items.count()
            supersede_holder()
            write_row()
        return raised.value.after_commit

    assert start_thread(write_on_new_connection).result(30) is False
    assert not items.exists()


def test_current_holder_write_commits_immediately(write_row, items):
    with Lock("stock"):
        for expected in (1, 2):
            write_row()
            assert start_thread(items.filter(stock=7).count).result(30) == expected


@pytest.mark.parametrize("contended_name", ["stock", "other"])
@pytest.mark.parametrize("nested", [False, True])
def test_write_is_fenced_by_every_lock_name(items, supersede_holder, contended_name, nested):
    first, second = sorted(["stock", "other"], key=contended_name.__eq__)
    outer = Lock(first) if nested else nullcontext()
    with pytest.raises(LockLost), outer, Lock(*[second] if nested else [first, second]):
        items.create()
        supersede_holder()
        items.update(stock=1)
    assert items.get().stock == 0


@pytest.mark.usefixtures("unterminable_sessions")
def test_first_write_waits_for_predecessor_transaction(items, using, lock_redis, in_thread):
    def write_row():
        if connections[using].vendor == "sqlite":
            connections[using].settings_dict = {
                **connections[using].settings_dict,
                "OPTIONS": {"timeout": 0.1},
            }
        with Lock("stock", wait=0):
            items.create(stock=1)

    with Lock("stock", using=using, atomic=True):
        items.create()
        lock_redis.flushdb()
        with pytest.raises(LockBusy):
            in_thread(write_row).result()
    assert items.get().stock == 0


def read_without_wait():
    with Lock("stock", wait=0):
        Item.objects.count()


@pytest.mark.parametrize("names", [["stock"], ["other", "stock"]], ids=["one name", "two"])
@pytest.mark.parametrize("write_method", ["a later transaction", "a procedure that commits"])
def test_successor_waits_for_transaction_that_only_checked_fence_row(
    routines, lock_redis, names, write_method, request
):
    if connection.vendor == "sqlite":
        pytest.skip("SQLite serializes all writers")
    error_types = []

    def run_successor():
        lock_redis.flushdb()
        error_types.append(type(start_thread(read_without_wait).exception(30)))

    with Lock(*names):
        Item.objects.count()
        if write_method == "a later transaction":
            request.getfixturevalue("unterminable_sessions")
            with transaction.atomic():
                Item.objects.create()
                run_successor()
        else:
            # Django calls validate_no_broken_transaction() just before the driver. On PostgreSQL,
            # the CALL is first attempted in a transaction, which adds one call.
            steps = [run_successor, *[tuple] * (connection.vendor == "postgresql")]
            with patch.object(
                connections["default"], "validate_no_broken_transaction", lambda: steps.pop()()
            ):
                run_query("CALL add_item_and_commit()")
    assert (error_types, Item.objects.count()) == ([LockBusy], 1)


@pytest.mark.postgres
def test_stale_holder_does_not_block_on_uncommitted_successor(lock_redis, in_thread):
    has_read, done = threading.Event(), threading.Event()

    def read_as_successor():
        with Lock("stock", atomic=True):
            Item.objects.count()
            has_read.set()
            done.wait(30)

    try:
        with pytest.raises(LockLost), Lock("stock", wait=0):
            Item.objects.count()
            lock_redis.flushdb()
            in_thread(read_as_successor)
            assert has_read.wait(30)
            Item.objects.create()
    finally:
        done.set()


def test_pruned_fence_row_is_rewritten(items, using):
    with Lock("stock") as hold:
        items.create()
        with hold.unguarded():
            Fence.objects.using(using).all().delete()
        items.create()
    assert (items.count(), Fence.objects.using(using).get().fence) == (2, hold.fence)


def test_statement_results_and_errors_are_preserved(items, using):
    with Lock("stock"):
        first = items.create(stock=1)
        other_items = items.bulk_create(Item(stock=2) for _ in range(3))
        assert items.filter(stock=2).update(stock=3) == len(other_items)
        with pytest.raises(IntegrityError):
            items.create(pk=first.pk)
        assert items.get(stock=1) == first
        assert connections[using].get_autocommit()


@pytest.mark.parametrize("using", ["sqlite", pytest.param("default", marks=pytest.mark.postgres)])
def test_returned_rows_support_every_fetch_method(using):
    insert = "INSERT INTO testapp_item (stock) VALUES (1), (2), (3), (4) RETURNING stock"
    with Lock("stock"), connections[using].cursor() as cursor:
        cursor.execute(insert)
        assert (cursor.fetchone(), cursor.fetchmany(2), list(cursor)) == (
            (1,),
            [(2,), (3,)],
            [(4,)],
        )
        cursor.execute("SELECT count(*) FROM testapp_item")
        assert cursor.fetchall() == [(4,)]


@pytest.mark.postgres
def test_write_error_is_not_reported_as_fence_error():
    with Lock("stock"), pytest.raises(DataError, match="seven"):
        run_query("INSERT INTO testapp_item (stock) VALUES ('seven')")


def test_non_transactional_statements_succeed(using):
    sql_statements = {
        "postgresql": [
            "VACUUM testapp_item",
            "CREATE INDEX CONCURRENTLY by_stock ON testapp_item (stock)",
            "DROP INDEX CONCURRENTLY by_stock",
        ],
        "mysql": [
            "CREATE INDEX by_stock ON testapp_item (stock)",
            "DROP INDEX by_stock ON testapp_item",
        ],
        "sqlite": ["VACUUM", "PRAGMA foreign_keys = ON"],
    }[connections[using].vendor]
    with Lock("stock") as hold, connections[using].cursor() as cursor:
        for statement in sql_statements:
            cursor.execute(statement)
    assert Fence.objects.using(using).get().fence == hold.fence


@pytest.mark.parametrize("atomic", [False, True])
def test_executescript_raises_with_hint(atomic):
    with connections["sqlite"].cursor() as cursor:
        with (
            pytest.raises(LockError, match=r"execute\(\)"),
            Lock("a", using="sqlite", atomic=atomic),
        ):
            cursor.executescript(INSERT)
        cursor.executescript(INSERT)
    assert Item.objects.using("sqlite").count() == 1


def test_execute_wrappers_receive_only_application_sql(items, using):
    keywords = []

    def record_statement(execute, sql, *args):
        keywords.append(sql.split()[0])
        return execute(sql, *args)

    items.count()  # opening the connection may execute queries
    with connections[using].execute_wrapper(record_statement), Lock("stock"):
        items.update(stock=1)
        items.update(stock=2)
    assert keywords == ["UPDATE", "UPDATE"]


@pytest.mark.postgres
@pytest.mark.skipif(sys.platform != "linux", reason="psycopg traces only on Linux")
@pytest.mark.parametrize("options", [{}, {"server_side_binding": True}], ids=str)
def test_fence_adds_no_round_trip_to_write(tmp_path, options, in_thread):
    def count_round_trips():
        connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
        with Lock("warm"):  # opens the connection and runs any pending pruning
            Item.objects.count()
        with (tmp_path / "trace").open("w") as trace, Lock("stock"):
            connection.connection.pgconn.trace(trace.fileno())
            for _ in range(3):
                Item.objects.create()
            connection.connection.pgconn.untrace()
        return (tmp_path / "trace").read_text().count("ReadyForQuery")

    assert in_thread(count_round_trips).result() == 3


@pytest.mark.postgres
@pytest.mark.parametrize("using", ["default"])
def test_write_is_fenced_with_server_side_binding(supersede_holder, in_thread):
    def write_row():
        options = {"server_side_binding": True}
        connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
        with Lock("stock"):
            assert Item.objects.create(stock=1).pk
            supersede_holder()
            Item.objects.update(stock=2)

    with pytest.raises(LockLost):
        in_thread(write_row).result()
    assert Item.objects.get().stock == 1


@pytest.mark.postgres
@pytest.mark.parametrize("using", ["default"])
def test_transaction_after_failed_commit_is_fenced(supersede_holder):
    coupon = Coupon.objects.create()
    transaction.set_autocommit(False)
    try:
        with pytest.raises(LockLost), Lock("stock"):
            with suppress(IntegrityError):
                run_query("INSERT INTO testapp_use (coupon_id, refunded) VALUES (-1, false)")
                transaction.commit()  # checks the deferred foreign key
            supersede_holder()
            Use.objects.create(coupon=coupon)
            transaction.commit()
    finally:
        transaction.rollback()
        transaction.set_autocommit(True)
    assert not Use.objects.exists()


@pytest.mark.parametrize("has_failed_commit", [False, True])
def test_stale_holder_is_rejected_after_successor_rolls_back(
    items, using, lock_redis, has_failed_commit
):
    """The stale holder resumes after the successor has read, rolled back and released."""
    items.create()

    def read_as_successor():
        with Lock("stock"), transaction.atomic(using):
            items.get()
            if has_failed_commit and connections[using].vendor == "postgresql":
                with suppress(DataError):
                    run_query("SELECT 1 / 0")
            else:
                transaction.set_rollback(True, using)

    with pytest.raises(LockLost), Lock("stock"):
        items.get()
        lock_redis.flushdb()
        start_thread(read_as_successor).result(30)
        items.update(stock=1)
    assert items.get().stock == 0
