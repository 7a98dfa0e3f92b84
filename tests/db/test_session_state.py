"""`Guard.has_session_state` is false only while no statement can have changed session state."""

import pytest
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created

from distlock import Lock, run_once
from distlock._db.guard import get_guard
from distlock._patches.connections import attach_guards
from tests.support.databases import run_query
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def _reset_session(transactional_db):
    connection.close()


def has_session_state():
    return get_guard(connection).has_session_state


def test_orm_queries_transactions_and_locks_create_no_session_state(in_thread):
    def run_queries():
        item = Item.objects.create()
        with Lock("stock"), transaction.atomic(), transaction.atomic():
            Item.objects.filter(sales__isnull=True).update(stock=1)
            list(Item.objects.iterator())
        run_once("job")(item.delete)()
        return has_session_state()

    assert in_thread(run_queries).result() is False  # uses the thread's first connection
    assert run_queries() is False


def test_raw_sql_sets_session_state_until_reconnect():
    run_query("SELECT 1")
    assert has_session_state()
    connection.close()
    assert not has_session_state()
    Item.objects.count()
    assert not has_session_state()


@pytest.mark.postgres
def test_callproc_sets_session_state():
    with connection.cursor() as cursor:
        cursor.callproc("now")
    assert has_session_state()


def test_execute_wrapper_sets_session_state():
    Item.objects.count()
    with connection.execute_wrapper(lambda execute, *args: execute(*args)):
        assert has_session_state()
        Item.objects.count()
    assert has_session_state()


def test_receiver_connected_before_distlock_sets_session_state(monkeypatch, in_thread):
    def set_up_session(connection, **kwargs):
        run_query("SELECT 1")

    def has_state_after_query():
        Item.objects.count()
        return has_session_state()

    monkeypatch.setattr(connection_created, "receivers", [])
    connection_created.connect(set_up_session)
    attach_guards()
    connections.close_all()
    assert in_thread(has_state_after_query).result() and has_state_after_query()
