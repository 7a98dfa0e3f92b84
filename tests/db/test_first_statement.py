"""On PostgreSQL, all of a hold's fences are sent with its transaction's first statement."""

from contextlib import contextmanager
from contextvars import copy_context

import pytest
from django.db import DataError, connection, transaction
from django.test.utils import CaptureQueriesContext

from distlock import Lock, LockLost
from distlock.models import Fence
from tests.support.databases import run_query
from tests.support.threads import start_thread
from tests.testapp.models import Item

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]


@pytest.fixture(autouse=True)
def item():
    with Lock("warm", atomic=True):  # looks up and prunes the fence table
        return Item.objects.create(stock=1)


@contextmanager
def capture_round_trips():
    driver, round_trips = connection.connection, []
    wait = driver.wait
    driver.wait = lambda *args, **kwargs: round_trips.append(args) or wait(*args, **kwargs)
    try:
        yield round_trips
    finally:
        del driver.wait


@pytest.mark.skipif(not hasattr(connection.Database, "pq"), reason="needs psycopg 3")
@pytest.mark.parametrize("names", ["a", "abc"])
def test_fence_adds_no_round_trip(names, item):
    with Lock(*names, atomic=True) as hold, capture_round_trips() as round_trips:
        assert Item.objects.filter(stock__in=[1], pk__regex="^[0-9%]").update(stock=2) == 1
        assert len(round_trips) == 1
    assert set(Fence.objects.values_list("fence", flat=True)) >= set(hold.fences.values())


@pytest.mark.skipif(not hasattr(connection.Database, "pq"), reason="needs psycopg 3")
def test_first_read_in_autocommit_commits_fence_in_its_own_round_trip(item):
    with Lock("a") as hold, capture_round_trips() as round_trips:
        assert Item.objects.get() == item
        assert len(round_trips) == 1
        assert start_thread(Fence.objects.filter(fence=hold.fence).exists).result(30)


@pytest.mark.parametrize("atomic", [True, False])
@pytest.mark.parametrize("names", ["a", "abc"])
def test_stale_holder_first_statement_is_not_executed(names, atomic, lock_redis):
    def write_as_successor():
        with Lock(names[-1]):
            Item.objects.update(stock=5)

    run_query("CREATE SEQUENCE runs")  # nextval() is not rolled back
    try:
        with pytest.raises(LockLost), Lock(*names, atomic=atomic):
            lock_redis.flushall()
            start_thread(write_as_successor).result(30)
            run_query("UPDATE testapp_item SET stock = nextval('runs')")
        assert (run_query("SELECT is_called FROM runs"), Item.objects.get().stock) == (False, 5)
    finally:
        run_query("DROP SEQUENCE runs")


def test_first_statement_rolls_back_with_transaction():
    with Lock("a", atomic=True):
        Item.objects.update(stock=2)
        transaction.set_rollback(True)
    assert Item.objects.get().stock == 1


def test_first_statement_error_propagates():
    with pytest.raises(DataError, match="division by zero"), Lock("a", atomic=True):
        run_query("SELECT 1 / 0")


def test_query_log_omits_fence_sql():
    with Lock("a", atomic=True), CaptureQueriesContext(connection) as queries:
        run_query("SELECT 1")
    assert [query["sql"] for query in queries] == ["SELECT 1"]


def test_helper_thread_shares_fence_sent_with_first_statement():
    with Lock("a", atomic=True, wait=0):
        Item.objects.count()
        assert start_thread(copy_context().run, Item.objects.count).result(30) == 1


def test_later_transaction_does_not_rewrite_fence_row():
    version_sql = "SELECT max(xmin::text::int8) FROM distlock_fence"
    with Lock("a"):
        initial_version = run_query(version_sql)
        with transaction.atomic():
            assert run_query(version_sql) == initial_version
