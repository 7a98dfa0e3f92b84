"""A batch uses its leader's connections, so only callers with equivalent contexts may join."""

import threading
from contextlib import contextmanager
from functools import partial

import django_scopes
import pytest
from django.contrib.auth.models import User
from django.db import connection, connections, transaction
from django.db.backends.signals import connection_created
from django.http import HttpResponse
from django.test import Client, TestCase
from django.test.utils import override_script_prefix
from django.utils import timezone, translation

from distlock import Lock, batched
from scripts.lib.waiting import wait_until
from tests.batching.shop import (
    batches,
    count_queued_calls,
    get_buyers,
    get_outcomes,
    record_sales,
    sell_item,
)
from tests.support.databases import run_query
from tests.support.locks import hold_in_thread
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

local = threading.local()


@batched("item:1", wait=30)
def sell_with_argument(argument, buyers, *, extra=0):
    return record_sales(1, buyers)


class Incomparable:
    def __eq__(self, other):
        raise ValueError("The truth value is ambiguous, as for a NumPy array.")


def test_only_callers_with_equal_arguments_share_batch(hold_and_queue):
    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(sell_with_argument, {"x": [1]}, "a"),
            enqueue_call(sell_with_argument, {"x": [2]}, "b"),
            enqueue_call(sell_with_argument, buyers="c", argument={"x": [1]}, extra=0),
            enqueue_call(sell_with_argument, {"x": [1]}, "d", extra=1),
            enqueue_call(sell_with_argument, Incomparable(), "e"),
            enqueue_call(sell_with_argument, Item.from_db("default", ["id"], [1]), "f"),
            enqueue_call(sell_with_argument, Item.from_db("sqlite", ["id"], [1]), "g"),
        ]
    assert get_outcomes(futures) == list("ABCDEFG")
    assert sorted(map("".join, batches)) == ["ac", *"bdefg"]


@contextmanager
def override_database_name(name):
    other = connections["sqlite"]
    other.settings_dict = {**other.settings_dict, "NAME": name}
    yield


CONTEXTS = {
    "database name per tenant": (override_database_name, "one", "other"),
    "language": (translation.override, "en", "de"),
    "time zone": (timezone.override, "UTC", "Asia/Tokyo"),
    "script prefix": (override_script_prefix, "/one/", "/other/"),
    "django-scopes": (lambda tenant: django_scopes.scope(tenant=tenant), 1, 2),
}


@pytest.mark.postgres
@pytest.mark.parametrize("context_name", CONTEXTS)
def test_callers_in_different_contexts_use_separate_batches(hold_and_queue, context_name):
    context, first_value, second_value = CONTEXTS[context_name]

    def sell_in_context(value, buyer):
        with context(value):
            return sell_item(1, buyer)

    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(sell_in_context, first_value, "a"),
            enqueue_call(sell_in_context, second_value, "b"),
            enqueue_call(sell_in_context, first_value, "c"),
        ]
    assert get_outcomes(futures) == list("ABC")
    assert sorted(batches) == [["a", "c"], ["b"]]


def set_tenant_by_statement(tenant):
    run_query(f"/* middleware */ SET app.tenant = '{tenant}'")


def set_tenant_by_procedure(tenant):
    with connection.cursor() as cursor:
        cursor.callproc("set_config", ["app.tenant", tenant, False])


def set_tenant_by_wrapper(tenant):
    def execute_as_tenant(execute, sql, params, many, context):
        execute("SELECT set_config('app.tenant', %s, false)", [local.tenant], False, context)
        return execute(sql, params, many, context)

    local.tenant = tenant
    connection.execute_wrappers.append(execute_as_tenant)


def get_session_tenant():
    return run_query("SELECT current_setting('app.tenant', true)")


@pytest.mark.postgres
@pytest.mark.parametrize(
    "set_tenant", [set_tenant_by_statement, set_tenant_by_procedure, set_tenant_by_wrapper]
)
def test_a_session_with_possible_state_runs_alone_in_that_session(hold_and_queue, set_tenant):
    def sell_as_tenant(tenant):
        set_tenant(tenant)
        return sell_item(1, get_session_tenant)

    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(sell_item, 1, get_session_tenant),
            enqueue_call.unbatched(sell_as_tenant, "x"),
            enqueue_call.unbatched(sell_as_tenant, "y"),
        ]
    assert get_outcomes(futures) == [None, "x", "y"]


@pytest.mark.postgres
def test_a_session_that_a_receiver_would_configure_runs_alone(hold_and_queue):
    def configure_session(**kwargs):
        if hasattr(local, "tenant"):
            set_tenant_by_statement(local.tenant)

    def sell_as_tenant(tenant):
        local.tenant = tenant
        return sell_item(1, get_session_tenant)

    connection_created.connect(configure_session)
    try:
        with hold_and_queue() as enqueue_call:
            futures = [enqueue_call.unbatched(sell_as_tenant, tenant) for tenant in "xy"]
        assert get_outcomes(futures) == ["x", "y"]
    finally:
        connection_created.disconnect(configure_session)


def test_authenticated_requests_share_batch(hold_and_queue, serve, settings):
    def handle_request(request):
        return HttpResponse(sell_item(1, request.user.username))

    settings.MIDDLEWARE = [
        "django.contrib.sessions.middleware.SessionMiddleware",
        "django.contrib.auth.middleware.AuthenticationMiddleware",
    ]
    serve(handle_request)
    clients = {username: Client() for username in "ab"}
    for username, client in clients.items():
        client.force_login(User.objects.create(username=username))
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(client.post, "/") for client in clients.values()]
    assert [response.text for response in get_outcomes(futures)] == ["A", "B"]
    assert batches == [["a", "b"]]


class TenantRouter:
    def db_for_write(self, model, **hints):
        return getattr(local, "database", None) if model.__name__ == "Sale" else None

    def db_for_read(self, model, **hints):
        return f"replica {object()!r}" if model is Item else None


def test_callers_with_different_database_routes_use_separate_batches(hold_and_queue, settings):
    settings.DATABASE_ROUTERS = [TenantRouter()]

    def sell_on_database(database, buyer):
        local.database = database
        return sell_item(1, buyer)

    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(sell_on_database, "sqlite", "a"),
            enqueue_call(sell_on_database, "default", "b"),
            enqueue_call(sell_on_database, "sqlite", "c"),
        ]
    assert get_outcomes(futures) == list("ABC")
    assert sorted(batches) == [["a", "c"], ["b"]]
    assert (get_buyers(), get_buyers("sqlite")) == ("b", "ac")


def test_callers_with_different_key_function_results_use_separate_batches(settings, in_thread):
    def sell_as_tenant(tenant, buyer):
        local.tenant = tenant
        return sell_item(1, buyer)

    with hold_in_thread("x/item:1", "y/item:1"):
        key_function = lambda name: f"{local.tenant}/{name}"  # noqa: E731
        settings.DISTLOCK = {**settings.DISTLOCK, "KEY_FUNCTION": key_function}
        futures = [in_thread(sell_as_tenant, "x", "a"), in_thread(sell_as_tenant, "y", "b")]
        wait_until(lambda: count_queued_calls() == 2)
    assert get_outcomes(futures) == ["A", "B"]
    assert sorted(batches) == [["a"], ["b"]]


@pytest.mark.parametrize(
    "block", [transaction.atomic, partial(transaction.atomic, "sqlite"), partial(Lock, "cart")]
)
def test_caller_in_transaction_or_under_lock_runs_unbatched(hold_and_queue, block):
    def sell_in_block():
        with block():
            return sell_item(1, "b")

    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, "a"), enqueue_call.unbatched(sell_in_block)]
    assert get_outcomes(futures) == ["A", "B"] and batches == [["a"], ["b"]]


def test_caller_transaction_rolls_back_its_item():
    with pytest.raises(KeyError), transaction.atomic():
        assert sell_item(1, "a") == "A"
        raise KeyError
    assert get_buyers() == ""


def test_lock_holder_does_not_queue_behind_waiters(in_thread):
    with transaction.atomic(), Lock("item:1"):
        waiter = in_thread(sell_item, 1, "c")
        wait_until(count_queued_calls)
        assert sell_item(1, "a") == "A"
        transaction.on_commit(partial(sell_item, 1, "b"))
    assert waiter.result(30) == "C" and get_buyers() == "abc"


def test_batched_function_can_call_itself():
    assert sell_item(1, partial(sell_item, 1, "a")) == "A"


class UnderTestCase(TestCase):
    def test_on_commit_callbacks_can_be_captured(self):
        with self.captureOnCommitCallbacks() as callbacks:
            sell_item(1, partial(transaction.on_commit, print))
        assert callbacks == [print] and get_buyers() == "?"
