"""An error response has a `Retry-After` header only if the request has committed no write."""

import pytest
from django.db import transaction
from django.http import HttpResponse
from django.test import Client

from distlock import Lock, StaleInstanceError, distributed_lock, idempotent, run_once
from distlock.models import RunRecord
from tests.support import views
from tests.support.locks import hold_in_thread, revoke_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.fixture
def get_status_and_retry(serve, settings):
    settings.MIDDLEWARE = ["distlock.middleware.LockErrorMiddleware"]

    def get_status_and_retry(view):
        serve(view)
        with hold_in_thread("busy"):
            response = Client(raise_request_exception=False).post(
                "/", headers={"Idempotency-Key": "k"}
            )
        return response.status_code, "Retry-After" in response

    return get_status_and_retry


def revoke_lock_and_query():
    revoke_lock("x")
    Item.objects.count()


def acquire_busy_lock():
    Lock("busy", wait=0).acquire()


WRITES = {
    "autocommit": lambda: Item.objects.create(),
    "transaction": transaction.atomic(lambda: Item.objects.create()),
    "another database": lambda: Item.objects.using("sqlite").create(),
}


@pytest.mark.parametrize(
    "view_factory", [views.create_function_view, views.create_async_function_view]
)
@pytest.mark.parametrize("trigger_error", [revoke_lock_and_query, acquire_busy_lock])
@pytest.mark.parametrize("write", WRITES)
def test_lock_error_after_commit_returns_500(
    get_status_and_retry, view_factory, trigger_error, write
):
    lock = distributed_lock("x", using="default", atomic=False)
    assert get_status_and_retry(
        view_factory(lock, lambda request: WRITES[write]() and trigger_error())
    ) == (500, False)


@pytest.mark.parametrize(
    "view_factory", [views.create_function_view, views.create_async_function_view]
)
@pytest.mark.parametrize(
    ("trigger_error", "status"), [(revoke_lock_and_query, 503), (acquire_busy_lock, 409)]
)
def test_reads_and_rolled_back_writes_allow_retry_after(
    get_status_and_retry, view_factory, trigger_error, status
):
    def handle_request(request):
        with transaction.atomic():
            Item.objects.count()
        with transaction.atomic():
            Item.objects.create()
            transaction.set_rollback(True)
        trigger_error()

    assert get_status_and_retry(
        view_factory(distributed_lock("x", atomic=False), handle_request)
    ) == (status, True)


def test_lock_loss_detected_at_release_preserves_response(get_status_and_retry, lock_redis):
    def handle_request(request):
        Item.objects.create()
        lock_redis.delete("distlock:lock:x")
        return HttpResponse(Item.objects.count(), status=201)

    assert get_status_and_retry(
        views.create_async_function_view(distributed_lock("x"), handle_request)
    ) == (
        201,
        False,
    )


def test_middleware_detects_commit_under_earlier_lock(get_status_and_retry):
    def handle_request(request):
        with Lock("x", atomic=True):
            Item.objects.create()
        acquire_busy_lock()

    assert get_status_and_retry(handle_request) == (500, False)


def save_stale_instance(request):
    raise StaleInstanceError(Item.objects.create(), ["stock"])


@pytest.mark.parametrize("view_factory", [views.create_function_view, views.create_drf_method_view])
@pytest.mark.parametrize("decorator", [distributed_lock("x"), run_once("x"), idempotent()])
def test_stale_instance_returns_409_and_rolls_back(
    get_status_and_retry, settings, view_factory, decorator, atomic_requests
):
    settings.MIDDLEWARE = []
    assert get_status_and_retry(view_factory(decorator, save_stale_instance)) == (409, False)
    assert not (Item.objects.exists() or RunRecord.objects.exists())


@pytest.mark.parametrize(
    "view",
    [
        save_stale_instance,
        views.create_async_function_view(distributed_lock("x"), save_stale_instance),
    ],
)
def test_stale_instance_outside_transaction_returns_409(get_status_and_retry, view):
    assert get_status_and_retry(view) == (409, False)


def test_write_before_busy_lock_returns_409_without_retry_after(get_status_and_retry):
    assert get_status_and_retry(lambda request: Item.objects.create() and acquire_busy_lock()) == (
        409,
        False,
    )
    assert get_status_and_retry(lambda request: acquire_busy_lock()) == (409, True)
