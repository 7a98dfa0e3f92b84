"""With PgBouncer in transaction mode, each transaction may use a different session."""

import pytest
from django.db import connection

from distlock import Lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)


def get_session_info():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_backend_pid(), current_setting('lock_timeout')")
        return cursor.fetchone()


@pytest.fixture(autouse=True)
def _require_multiple_sessions(transactional_db, in_thread):
    with Lock("set-up", atomic=True):
        get_session_info()
        in_thread(get_session_info).result()
    assert get_session_info() != get_session_info(), "not behind PgBouncer"


@pytest.mark.parametrize("atomic", [False, True])
def test_fence_does_not_change_pooled_session_timeout(atomic):
    for _ in range(10):
        with Lock("stock", atomic=atomic):
            Item.objects.count()
    assert {get_session_info()[1] for _ in range(60)} == {"0"}


def test_transaction_is_fenced_on_its_own_session():
    with Lock("stock"):
        Item.objects.count()
        for _ in range(3):
            with Lock("stock", atomic=True), connection.cursor() as cursor:
                cursor.execute("SELECT xmax = pg_current_xact_id()::xid FROM distlock_fence")
                assert (True,) in cursor.fetchall()
