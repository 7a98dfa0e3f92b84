"""The same errors and replays for Django, DRF and Ninja, with and without ATOMIC_REQUESTS."""

from contextlib import nullcontext
from functools import partial

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction
from django.http import JsonResponse
from django.test import AsyncClient, Client
from ninja import NinjaAPI, Status
from ninja.decorators import decorate_view
from ninja.errors import HttpError
from rest_framework.decorators import api_view
from rest_framework.exceptions import APIException
from rest_framework.response import Response

from distlock import Lock, distributed_lock, idempotent, run_once
from distlock.testing import held_elsewhere, lose, unavailable
from tests.support import views
from tests.testapp.models import Coupon, Item

pytestmark = pytest.mark.django_db(transaction=True)

HEADERS = {"Accept": "application/json", "Idempotency-Key": "k"}
LOCK_NAME = "private-name"


def handle_drf_exception(error, context):
    if not isinstance(error, APIException):
        return None
    return Response({"error": error.get_codes()}, error.status_code)


def create_django_view(decorator, handler, is_async, has_handler):
    def handle_request(request):
        status, data = handler()
        return JsonResponse(data, status=status)

    factory = views.create_async_function_view if is_async else views.create_function_view
    view = factory(decorator, handle_request)
    return transaction.non_atomic_requests(view) if is_async else view  # as Django requires


def create_drf_view(decorator, handler, is_async, has_handler):
    """DRF has no async views, so with `is_async` only the server is async."""
    return views.create_drf_viewset(decorator, lambda request: Response(*handler()[::-1]))


def create_ninja_view(decorator, handler, is_async, has_handler):
    def run_operation(request):
        return Status(*handler())

    async def run_async_operation(request):
        return await sync_to_async(run_operation)(request)

    def handle_error(request, error):
        return api.create_response(request, {"error": error.code}, status=error.status_code)

    api = NinjaAPI()
    if has_handler:
        api.add_exception_handler(HttpError, handle_error)
    operation = decorator(run_async_operation if is_async else run_operation)
    api.post("/", response={201: dict, 503: dict})(operation)
    urls = api.urls
    for pattern in urls[0] if is_async else ():
        transaction.non_atomic_requests(pattern.callback)
    return urls


def create_item():
    return 201, {"id": Item.objects.create().pk}


@pytest.fixture(
    params=[create_django_view, create_drf_view, create_ninja_view], ids=["django", "drf", "ninja"]
)
def view_factory(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["sync", "async"])
def create_endpoint(request, view_factory, serve, settings, atomic_requests):
    """`create_endpoint(decorator, handler)` returns a function that sends a POST to the view."""

    def create_endpoint(decorator, handler=create_item, has_handler=False):
        if has_handler:
            settings.REST_FRAMEWORK = {"EXCEPTION_HANDLER": handle_drf_exception}
        serve(view_factory(decorator, handler, request.param, has_handler))
        post = async_to_sync(AsyncClient().post) if request.param else Client().post
        return partial(post, "/", data={}, content_type="application/json", headers=HEADERS)

    return create_endpoint


def get_error(response):
    assert LOCK_NAME not in response.text
    assert response["Cache-Control"] == "no-store"
    return response.status_code, response.json()["code"], response.get("Retry-After")


@pytest.mark.parametrize("decorator", [distributed_lock, run_once])
def test_busy_and_unavailable_lock_can_be_retried(create_endpoint, decorator):
    send_post = create_endpoint(decorator(LOCK_NAME, wait=0))
    with held_elsewhere(LOCK_NAME):
        assert get_error(send_post()) == (409, "lock_busy", "1")
    with unavailable():
        assert get_error(send_post()) == (503, "lock_unavailable", "1")
    assert send_post().json() == {"id": Item.objects.get().pk}


def test_lost_lock_and_stale_instance_roll_back(create_endpoint):
    stale = Coupon.objects.create()
    Coupon.objects.update(spent=1)
    stale.spent = 2
    for fail, expected in [
        (partial(lose, LOCK_NAME), (503, "lock_unavailable", "1")),
        (stale.save, (409, "stale_instance", None)),
    ]:
        decorator = distributed_lock(LOCK_NAME, atomic=True)
        send_post = create_endpoint(decorator, lambda fail=fail: (create_item(), fail())[0])
        assert get_error(send_post()) == expected
        assert not Item.objects.exists()


def test_retry_is_replayed_and_misused_key_is_rejected(create_endpoint):
    statuses = [201, 503]
    send_post = create_endpoint(idempotent(), lambda: (statuses.pop(), create_item()[1]))
    assert (send_post().status_code, Item.objects.count()) == (503, 0)
    first, retry = send_post(), send_post()
    assert (first.status_code, retry.status_code, retry["Idempotent-Replayed"]) == (
        201,
        201,
        "true",
    )
    assert first.json() == retry.json() == {"id": Item.objects.get().pk}
    reused, missing = send_post(data={"a": 1}), send_post(headers={"Accept": "application/json"})
    assert get_error(reused) == (422, "idempotency_key_reused", None)
    assert get_error(missing) == (400, "idempotency_key_missing", None)
    assert reused["Content-Type"] == missing["Content-Type"] == "application/problem+json"


@pytest.mark.parametrize("view_factory", [create_drf_view, create_ninja_view], ids=["drf", "ninja"])
def test_errors_use_project_exception_handler(create_endpoint):
    def decorate_operation(function):
        return idempotent()(distributed_lock(LOCK_NAME, wait=0)(function))

    send_post = create_endpoint(decorate_operation, has_handler=True)
    with held_elsewhere(LOCK_NAME):
        response = send_post()
    assert (response.json(), response["Retry-After"]) == ({"error": "lock_busy"}, "1")
    assert send_post().status_code == 201
    assert send_post(data={"a": 1}).json() == {"error": "idempotency_key_reused"}


@pytest.mark.parametrize("has_middleware", [False, True], ids=["outer decorator", "middleware"])
@pytest.mark.parametrize("framework", ["drf", "ninja"])
def test_error_outside_dispatch_uses_project_exception_handler(
    client, serve, settings, framework, has_middleware
):
    def acquire_lock(*args):
        with Lock(LOCK_NAME) if has_middleware else nullcontext():
            pytest.fail("The lock is busy.")

    settings.REST_FRAMEWORK = {"EXCEPTION_HANDLER": handle_drf_exception}
    settings.MIDDLEWARE = ["distlock.middleware.LockErrorMiddleware"] * has_middleware
    decorator = (lambda view: view) if has_middleware else distributed_lock(LOCK_NAME)
    if framework == "drf":
        serve(decorator(api_view(["POST"])(acquire_lock)))
    else:
        serve(create_ninja_view(decorate_view(decorator), acquire_lock, False, True))
    with held_elsewhere(LOCK_NAME):
        response = client.post("/")
    assert (response.status_code, response.json()) == (409, {"error": "lock_busy"})
