"""Waiters must return their pooled connections, or the lock holder cannot obtain a connection."""

from collections import Counter

import pytest
from django.conf import settings
from django.contrib.auth.decorators import login_required
from django.core.handlers.wsgi import WSGIHandler
from django.db import connection
from django.test import RequestFactory, override_settings
from django.urls import path

from distlock import Lock, distributed_lock
from scripts.lib.waiting import wait_until
from tests.support import sale
from tests.support.locks import get_queue_length
from tests.support.threads import start_thread
from tests.testapp.models import Item

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]

REQUEST_COUNT = 200

urlpatterns = [path("<int:pk>", login_required(sale.sell_with_decorator))]


def send_concurrent_requests(url, cookie, atomic_requests):
    connection.settings_dict["ATOMIC_REQUESTS"] = atomic_requests
    connection.settings_dict["OPTIONS"] = {"pool": {"min_size": 5, "max_size": 5, "timeout": 20}}
    override_settings(
        ROOT_URLCONF=__name__,
        DISTLOCK={**settings.DISTLOCK, "WAIT": 60},
        MIDDLEWARE=[name for name in settings.MIDDLEWARE if "csrf" not in name],
    ).enable()
    # Use `WSGIHandler`, because the test client does not close connections when a request ends.
    application = WSGIHandler()

    def send_request():
        environ = RequestFactory().post(url, headers={"Cookie": cookie}).environ
        response = application(environ, lambda status, headers: None)
        response.close()
        return response.status_code

    threads = [start_thread(send_request) for _ in range(REQUEST_COUNT)]
    return Counter(thread.result() for thread in threads)


def set_parameter_by_statement(cursor):
    cursor.execute("SET application_name = 'acme'")


def set_parameter_by_function(cursor):
    cursor.execute("SELECT set_config('app.tenant', 'acme', false)")


def create_temporary_table(cursor):
    cursor.execute("CREATE TEMPORARY TABLE scratch (id int)")


def acquire_advisory_lock(cursor):
    cursor.execute("SELECT pg_advisory_lock(1)")


def open_cursor(cursor):
    return connection.cursor()


def run_orm_queries(cursor):
    Item.objects.get_or_create()


def is_connection_retained(prepare):
    connection.settings_dict["OPTIONS"] = {"pool": {"min_size": 2, "max_size": 2}}
    with connection.cursor() as cursor:
        resource = prepare(cursor)
    distributed_lock("x", wait=0.05)(lambda request: None)(RequestFactory().get("/"))
    del resource
    return connection.connection is not None


@pytest.mark.parametrize(
    "prepare",
    [
        set_parameter_by_statement,
        set_parameter_by_function,
        create_temporary_table,
        acquire_advisory_lock,
        open_cursor,
        run_orm_queries,
    ],
)
def test_waiter_returns_connection_to_pool_only_without_session_state(spawn, prepare):
    with Lock("x", using=None):
        assert spawn(is_connection_retained, prepare).result() is (prepare is not run_orm_queries)


@pytest.mark.slow
def test_200_authenticated_requests_share_pool_of_5_connections(
    spawn, admin_client, atomic_requests
):
    item = Item.objects.create(stock=100)
    cookie = f"sessionid={admin_client.cookies['sessionid'].value}"
    with Lock(item, using=None):
        server = spawn(send_concurrent_requests, f"/{item.pk}", cookie, atomic_requests)
        # Authentication runs a query, so the queue fills only if waiters return their connections.
        wait_until(
            lambda: get_queue_length(item.lock_name) == REQUEST_COUNT,
            description="all requests to queue",
        )

    assert server.result(60) == {sale.SOLD: 100, sale.SOLD_OUT: 100}
    item.refresh_from_db()
    assert (item.stock, item.sales.count()) == (0, 100)
