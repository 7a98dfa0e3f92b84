"""A connection with no hold in scope bypasses its guard, and must not lose what a lock needs."""

from unittest.mock import patch

import pytest
from django.db import connection, transaction

from distlock import Lock, LockError, LockLost
from distlock._db.guard import Guard
from tests.support.databases import run_query
from tests.support.locks import revoke_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)


def read_and_write():
    with transaction.atomic():
        Item.objects.count()
        Item.objects.update(stock=1)


def test_repeated_orm_statements_bypass_the_guard():
    read_and_write()
    with patch.object(Guard, "execute", side_effect=AssertionError) as execute:
        read_and_write()
    assert not execute.called


def test_repeated_raw_sql_sets_session_state_on_each_connection():
    for _ in range(2):
        connection.close()
        read_and_write()
        assert not connection._distlock.has_session_state
        run_query("SELECT 1")
        assert connection._distlock.has_session_state


@pytest.mark.parametrize("is_same_transaction", [True, False])
def test_lock_counts_only_the_idle_writes_of_its_own_transaction(is_same_transaction):
    read_and_write()
    read_and_write()
    with transaction.atomic():
        if is_same_transaction:
            Item.objects.update(stock=1)
        with Lock("a") as hold:
            Item.objects.count()
    assert hold._state.has_written == is_same_transaction


def test_idle_read_counts_as_snapshot_for_later_lock(monkeypatch):
    read_and_write()
    monkeypatch.setattr(connection._distlock.backend, "has_stale_reads", lambda connection: True)
    with pytest.raises(LockError, match="REPEATABLE READ"), transaction.atomic():
        Item.objects.count()
        with Lock("a"):
            Item.objects.count()


@pytest.mark.postgres
def test_commit_checks_hold_after_only_driver_queries():
    item = Item.objects.create(stock=0)
    with pytest.raises(LockLost), Lock("a"), transaction.atomic():
        connection.connection.execute("UPDATE testapp_item SET stock = 1")
        revoke_lock("a")
    assert Item.objects.get(pk=item.pk).stock == 0
