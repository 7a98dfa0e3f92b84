"""A SELECT with side effects is fenced and reported as a write."""

from contextlib import nullcontext, suppress

import pytest
from django.db import IntegrityError, connection, models, transaction
from django.db.transaction import TransactionManagementError
from django.test.utils import CaptureQueriesContext, isolate_apps

from distlock import Lock, LockBusy, LockLost
from tests.support.databases import run_query
from tests.support.locks import hold_in_thread, revoke_lock
from tests.testapp.models import Coupon, Item

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.skipif(connection.vendor == "sqlite", reason="SQLite has no stored functions"),
    pytest.mark.parametrize("using", ["default"]),
]

INSERT = "INSERT INTO testapp_item (stock) VALUES (7)"
FUNCTIONS = {
    # json_import() catches every error, so a read-only transaction would silently skip its INSERT.
    "postgresql": "CREATE FUNCTION json_import(int) RETURNS int LANGUAGE plpgsql AS "
    f"$$ BEGIN {INSERT}; RETURN 1; EXCEPTION WHEN OTHERS THEN RETURN 0; END $$",
    "mysql": "CREATE FUNCTION json_import(n int) RETURNS int MODIFIES SQL DATA "
    f"BEGIN DECLARE EXIT HANDLER FOR SQLEXCEPTION RETURN 0; {INSERT}; RETURN 1; END",
}

with isolate_apps("tests.testapp"):

    class Import(models.Model):  # noqa: DJ008
        class Meta:
            app_label, db_table, managed = "testapp", "import_view", False

    class ManagedImport(models.Model):  # noqa: DJ008
        class Meta:
            app_label, db_table = "testapp", "import_view"


@pytest.fixture(autouse=True)
def _create_writing_view(transactional_db, using):
    run_query(FUNCTIONS[connection.vendor])
    run_query("CREATE VIEW import_view AS SELECT json_import(1) AS id")
    yield
    run_query("DROP VIEW import_view")
    run_query("DROP FUNCTION json_import")


def select_with_query_log():
    with CaptureQueriesContext(connection):
        return run_query("SELECT id FROM import_view")


def select_custom_function():
    call = models.Func(1, function="json_import", output_field=models.IntegerField())
    return Coupon.objects.values_list(call, flat=True).get()


WRITES = {
    "function": lambda: run_query("SELECT json_import(1)"),
    "view": lambda: run_query("SELECT id FROM import_view"),
    "view, with the query log": select_with_query_log,
    "view's model": lambda: Import.objects.get().pk,
    "view's model, iterated": lambda: [row.pk for row in Import.objects.iterator()].pop(),
    "Func": select_custom_function,
}
parametrize_write = pytest.mark.parametrize("write_row", WRITES.values(), ids=WRITES)


@pytest.fixture(autouse=True)
def _create_coupon(transactional_db):
    Coupon.objects.create()


def count_writes():
    return Item.objects.filter(stock=7).count()


@pytest.mark.parametrize(
    "write_row",
    [*WRITES.values(), lambda: ManagedImport.objects.get().pk],
    ids=[*WRITES, "managed"],
)
def test_hidden_write_applies_once_and_is_rejected_for_stale_holder(supersede_holder, write_row):
    with pytest.raises(LockLost) as raised, Lock("stock"):
        assert write_row() == 1
        supersede_holder()
        write_row()
    assert (count_writes(), raised.value.after_commit) == (1, True)


@parametrize_write
def test_stale_shared_holder_hidden_write_is_rejected(write_row):
    with pytest.raises(LockLost), Lock("stock", shared=True):
        revoke_lock("stock")
        write_row()
    assert count_writes() == 0


@parametrize_write
def test_error_after_hidden_write_sets_after_commit(write_row):
    with hold_in_thread("busy"), pytest.raises(LockBusy) as raised, Lock("stock"):
        with transaction.atomic():
            write_row()
        Lock("busy", wait=0).acquire()
    assert raised.value.after_commit


@parametrize_write
def test_hidden_write_is_not_silently_rolled_back(write_row):
    with pytest.raises(TransactionManagementError), Lock("stock", atomic=True):
        write_row()
        with suppress(IntegrityError):
            Item.objects.create(stock=None)


@pytest.mark.parametrize("block", [nullcontext, transaction.atomic])
def test_read_is_not_reported_as_write(block):
    with hold_in_thread("busy"), pytest.raises(LockBusy) as raised, Lock("stock"):
        run_query("SELECT count(*) FROM testapp_item")
        with block():
            list(Item.objects.filter(sales__isnull=True).iterator())
        Lock("busy", wait=0).acquire()
    assert not raised.value.after_commit


@pytest.mark.postgres
def test_raw_function_call_executes_once():
    first_id = Item.objects.create().pk
    with Lock("stock"):
        run_query("SELECT json_import(1)")
    assert Item.objects.get(stock=7).pk == first_id + 1  # nextval() is not rolled back


@pytest.mark.postgres
def test_read_allocates_no_transaction_id():
    next_id_sql = "SELECT pg_snapshot_xmax(pg_current_snapshot())"
    with Lock("stock"):
        initial_id = run_query(next_id_sql)
        for _ in range(50):
            Item.objects.count()
            run_query("SELECT count(*) FROM testapp_item")
        assert int(run_query(next_id_sql)) - int(initial_id) < 50  # autovacuum may allocate IDs
