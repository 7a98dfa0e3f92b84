"""Decorators on Django Ninja operations. These tests fail if Ninja's private methods change."""

from functools import cache

import pytest
from asgiref.sync import sync_to_async
from django.core.exceptions import ImproperlyConfigured
from django.http import HttpResponse
from ninja import NinjaAPI, Router, Schema, Status, testing
from ninja.decorators import decorate_view
from ninja.errors import HttpError
from ninja.pagination import paginate
from pydantic import ValidationError

from distlock import LockBusy, distributed_lock, idempotent, run_once
from distlock.testing import held_elsewhere
from tests.support.locks import is_held
from tests.testapp.models import Item

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.filterwarnings("ignore:Returning tuple"),
]

ONCE_DECORATORS = {"idempotent": idempotent(), "run_once": run_once("x")}
ALL_DECORATORS = ONCE_DECORATORS | {"distributed_lock": distributed_lock("x")}
HEADERS = {"Idempotency-Key": "k"}


class ItemSchema(Schema):
    id: int


@pytest.fixture
def api():
    return NinjaAPI()


@pytest.fixture
def send_post(api, client, serve):
    serve_api = cache(lambda: serve(api.urls))

    def send_post():
        serve_api()
        return client.post("/", headers=HEADERS)

    return send_post


def add_operation(api, decorator, get_result, is_async=False, **options):
    def run_operation(request, response: HttpResponse):
        response["X-Temporal"] = "set"
        return get_result(Item.objects.create())

    async def run_async_operation(request, response: HttpResponse):
        return await sync_to_async(run_operation)(request, response)

    options.setdefault("response", {200: ItemSchema, 201: ItemSchema, 503: dict})
    api.post("/", **options)(decorator(run_async_operation if is_async else run_operation))


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("name", ALL_DECORATORS)
@pytest.mark.parametrize(
    ("get_result", "status"),
    [
        (lambda item: item, 200),
        (lambda item: ItemSchema(id=item.pk), 200),
        (lambda item: Status(201, item), 201),
        (lambda item: (201, {"id": item.pk}), 201),
    ],
    ids=["model", "schema", "status", "tuple"],
)
def test_every_result_type_is_serialized_and_replayed(
    api, send_post, name, get_result, status, is_async
):
    add_operation(api, ALL_DECORATORS[name], get_result, is_async)
    for response in [send_post() for _ in range(2 if name in ONCE_DECORATORS else 1)]:
        assert (response.status_code, response["X-Temporal"]) == (status, "set")
        assert response.json() == {"id": Item.objects.get().pk}


@pytest.mark.parametrize("name", ONCE_DECORATORS)
@pytest.mark.parametrize(
    ("result", "schemas"),
    [(Status(503, {}), {200: dict, 503: dict}), ((503, {}), {503: dict}), ({}, {503: dict})],
    ids=["status", "tuple", "only declared status"],
)
def test_status_503_rolls_back(api, send_post, name, result, schemas):
    add_operation(api, ONCE_DECORATORS[name], lambda item: result, response=schemas)
    assert (send_post().status_code, Item.objects.count()) == (503, 0)


@pytest.mark.parametrize("name", ALL_DECORATORS)
def test_schema_validation_error_rolls_back(api, send_post, name):
    add_operation(api, ALL_DECORATORS[name], lambda item: {"id": "text"})
    with pytest.raises(ValidationError):
        send_post()
    assert not Item.objects.exists()


def test_lazy_result_is_evaluated_under_lock(api, send_post):
    add_operation(
        api, ALL_DECORATORS["distributed_lock"], lambda item: map(is_held, "x"), response=list[bool]
    )
    assert send_post().json() == [True]


def test_outer_decorator_receives_original_result(api, client, serve):
    @api.get("/", response=list[int])
    @paginate
    @distributed_lock("x")
    def list_numbers(request):
        return [1, 2]

    serve(api.urls)
    assert client.get("/").json() == {"items": [1, 2], "count": 2}


def test_helper_returns_raw_result_and_raises_lock_busy(api, send_post):
    helper = run_once("{request.path}")(lambda request: {"value": 1})
    api.post("/")(lambda request: helper(request)["value"])
    with held_elsewhere("/"), pytest.raises(LockBusy):
        send_post()
    assert send_post().json() == 1


def test_idempotent_replays_as_router_decorator(api, send_post):
    router = Router()
    router.add_decorator(idempotent())
    add_operation(router, lambda function: function, lambda item: item)
    api.add_router("", router)
    assert send_post().json() == send_post().json() == {"id": Item.objects.get().pk}


@pytest.mark.parametrize("name", ONCE_DECORATORS)
def test_once_decorator_before_authentication_is_rejected(api, send_post, name):
    add_operation(api, decorate_view(ONCE_DECORATORS[name]), pytest.fail, auth=lambda request: True)
    with pytest.raises(ImproperlyConfigured, match="not in decorate_view"):
        send_post()


def test_busy_lock_in_decorate_view_returns_409(api, send_post):
    add_operation(api, decorate_view(distributed_lock("x")), lambda item: item)
    with held_elsewhere("x"):
        assert send_post().status_code == 409


@pytest.mark.parametrize("name", ALL_DECORATORS)
@pytest.mark.parametrize("wrap", [decorate_view, lambda decorator: decorator])
def test_http_error_rolls_back(api, send_post, name, wrap):
    def raise_error(item):
        raise HttpError(400, "No.")

    add_operation(api, wrap(ALL_DECORATORS[name]), raise_error)
    assert (send_post().status_code, Item.objects.count()) == (400, 0)


def test_omitted_lock_name_parameter_returns_400(api, send_post):
    @api.post("/")
    @distributed_lock("coupon:{code}")
    def redeem_coupon(request, code: str | None = None):
        pytest.fail("The operation must not run when `code` is None.")

    assert send_post().status_code == 400


def test_idempotent_supports_ninja_test_client(api):
    add_operation(api, idempotent(), lambda item: item)
    client = testing.TestClient(api)
    responses = [client.post("/", json={"a": a}, headers=HEADERS) for a in (1, 1, 2)]
    assert [response.status_code for response in responses] == [200, 200, 422]
    assert Item.objects.count() == 1


@pytest.mark.parametrize("is_router_decorator", [False, True])
def test_schema_declares_header_and_statuses(api, is_router_decorator):
    router = Router()
    if is_router_decorator:
        router.add_decorator(idempotent())
    decorator = (lambda function: function) if is_router_decorator else idempotent()
    add_operation(router, decorator, pytest.fail)
    router.get("/", operation_id="read")(decorator(lambda request: None))
    api.add_router("", router)
    operations = api.get_openapi_schema(path_prefix="/")["paths"]["/"]
    [header], responses = operations["post"]["parameters"], operations["post"]["responses"]
    assert (header["name"], header["in"], header["required"]) == ("Idempotency-Key", "header", True)
    assert sorted(responses) == [200, 201, 400, 409, 422, 503]
    assert "content" in responses[503]  # the operation's own declaration
    assert (operations["get"]["parameters"], list(operations["get"]["responses"])) == ([], [200])


def test_handler_for_lock_busy_takes_precedence(api, send_post):
    api.add_exception_handler(LockBusy, lambda request, error: HttpResponse(error.name, status=429))
    add_operation(api, distributed_lock("x"), pytest.fail)
    with held_elsewhere("x"):
        response = send_post()
    assert (response.status_code, response.text) == (429, "x")
