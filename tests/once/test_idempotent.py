"""`@idempotent` on function, class-based, DRF and async views."""

import threading

import pytest
from django.contrib.auth import login
from django.contrib.auth.decorators import login_required
from django.contrib.auth.mixins import LoginRequiredMixin
from django.contrib.auth.models import User
from django.core.exceptions import ImproperlyConfigured
from django.core.files.uploadedfile import SimpleUploadedFile
from django.db import transaction
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.middleware.csp import get_nonce
from django.template import engines
from django.template.response import TemplateResponse
from django.test import Client
from django.test.client import encode_multipart
from django.utils.csp import CSP
from django.views import View
from rest_framework.decorators import api_view
from rest_framework.response import Response

from distlock import LockError, distributed_lock, idempotent, run_once
from distlock.models import RunRecord
from distlock.testing import capture_locks, held_elsewhere
from tests.support import views
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)

REPLAYED_HEADER = "Idempotent-Replayed"


def create_item(request):
    response = JsonResponse(
        {"id": Item.objects.create().pk}, status=201, headers={"Location": "/é"}
    )
    response.set_cookie("secret", "1")
    return response


def send_request(client, key="k", data=None, path="/", method="post", **options):
    headers = {"Idempotency-Key": key, **options.pop("headers", {})} if key else {}
    options.setdefault("content_type", "application/json")
    return getattr(client, method)(path, data or {}, headers=headers, **options)


def create_authenticated_client(name):
    client = Client()
    client.force_login(User.objects.get_or_create(username=name)[0])
    return client


@pytest.mark.parametrize("view_factory", views.SYNC + views.ASYNC)
def test_duplicate_replays_response_without_cookies(client, serve, view_factory):
    serve(view_factory(idempotent(), create_item))
    first = send_request(client)
    with capture_locks() as acquired:
        repeat = send_request(client, '"k"')
    assert (repeat.status_code, repeat.content, Item.objects.count()) == (201, first.content, 1)
    assert dict(repeat.headers) == {**first.headers, REPLAYED_HEADER: "true"}
    assert (list(first.cookies), list(repeat.cookies), acquired) == (["secret"], [], [])
    assert send_request(client, "K").content != first.content


def apply_lock_outside(view):
    return distributed_lock("stock")(idempotent()(view))


def apply_lock_inside(view):
    return idempotent()(distributed_lock("stock")(view))


@pytest.mark.parametrize("apply_decorators", [apply_lock_outside, apply_lock_inside])
@pytest.mark.parametrize(
    "view_factory",
    [views.create_function_view, views.create_method_view, views.create_drf_method_view],
)
def test_lock_busy_409_is_not_recorded_in_either_decorator_order(
    client, serve, atomic_requests, apply_decorators, view_factory
):
    serve(view_factory(apply_decorators, create_item))
    with held_elsewhere("stock"):
        assert send_request(client).status_code == 409
    first, repeat = send_request(client), send_request(client)
    assert (first.status_code, REPLAYED_HEADER in first, repeat[REPLAYED_HEADER]) == (
        201,
        False,
        "true",
    )
    assert Item.objects.count() == 1


def test_custom_busy_response_is_not_recorded(client, serve):
    lock = distributed_lock("stock", busy_response=lambda request, error: HttpResponse("later"))
    serve(idempotent()(lock(create_item)))
    with held_elsewhere("stock"):
        assert send_request(client).text == "later"
    assert send_request(client).status_code == 201


@pytest.mark.django_db
def test_replay_supports_testcase_and_memory_backend(client, serve, settings):
    settings.DISTLOCK = {"URL": "memory://"}
    serve(idempotent()(create_item))
    assert send_request(client).content == send_request(client).content


@pytest.mark.parametrize(
    ("key", "status"), [(None, 400), (" ", 400), ("k" * 256, 400), ("k" * 255, 201)]
)
def test_missing_or_oversized_key_returns_400(client, serve, key, status):
    serve(idempotent()(create_item))
    assert (send_request(client, key).status_code, Item.objects.count()) == (status, status == 201)


def test_requests_exempt_from_key_run_without_record(client, serve):
    serve(idempotent(required=False)(create_item))
    for _ in range(2):
        send_request(client, None)
        client.get("/", headers={"Idempotency-Key": "k"})
    assert (Item.objects.count(), RunRecord.objects.count()) == (4, 0)


@pytest.mark.parametrize(
    "change",
    [{"data": {"a": 2}}, {"method": "put"}, {"path": "/?a"}, {"headers": {"Host": "localhost"}}],
    ids=str,
)
def test_key_reuse_for_different_request_returns_422(client, serve, change):
    serve(idempotent()(create_item))
    send_request(client, data={"a": 1})
    assert (
        send_request(client, **{"data": {"a": 1}, **change}).status_code,
        Item.objects.count(),
    ) == (
        422,
        1,
    )


@pytest.mark.parametrize("method", ["post", "put"])
@pytest.mark.parametrize("uses_drf", [False, True])
def test_multipart_fingerprint_ignores_boundary(client, serve, method, uses_drf):
    def handle_upload(request):
        files = request.FILES
        return HttpResponse(files["file"].read() if files else "not parsed")

    def send_multipart(boundary, content):
        body = encode_multipart(boundary, {"a": "1", "file": SimpleUploadedFile("f", content)})
        content_type = f"multipart/form-data; boundary={boundary}"
        return client.generic(
            method.upper(), "/", body, content_type, headers={"Idempotency-Key": "k"}
        )

    view = idempotent()(handle_upload)
    serve(api_view(["POST", "PUT"])(view) if uses_drf else view)
    assert send_multipart("one", b"data").text == (
        "data" if uses_drf or method == "post" else "not parsed"
    )
    assert (
        REPLAYED_HEADER in send_multipart("two", b"data"),
        send_multipart("one", b"else").status_code,
    ) == (True, 422)


@pytest.mark.parametrize(
    "view_factory",
    [views.create_function_view, views.create_drf_method_view, views.create_async_function_view],
)
def test_key_is_scoped_to_client(serve, view_factory):
    serve(view_factory(idempotent(), create_item))
    sessions = [Client(), Client()]
    assert all(session_client.session.session_key for session_client in sessions)
    tokens = [Client(headers={"Authorization": f"Token {n}"}) for n in "12"]
    callers = [
        create_authenticated_client("alice"),
        create_authenticated_client("bob"),
        *sessions,
        *tokens,
        Client(),
    ]
    first = [send_request(caller).content for caller in callers]
    assert len(set(first)) == len(callers)
    assert [send_request(caller).content for caller in callers] == first
    assert send_request(create_authenticated_client("alice")).content == first[0]
    assert not RunRecord.objects.filter(name__contains=sessions[0].session.session_key)


@pytest.mark.parametrize("logs_in", [False, True])
def test_duplicate_is_replayed_with_or_without_session_created_by_view(client, serve, logs_in):
    def create_order(request):
        request.session["order"] = 1
        if logs_in:
            login(request, User.objects.create(username="new"))
        return create_item(request)

    serve(idempotent()(create_order))
    assert (
        send_request(client).content
        == send_request(client).content
        == send_request(Client()).content
    )


@pytest.mark.parametrize(
    ("decorator", "recorded_statuses"),
    [(idempotent(), [201, 302, 400, 404, 422]), (run_once("{status}"), [201, 302])],
)
def test_transient_status_is_rolled_back_and_not_recorded(
    client, serve, atomic_requests, decorator, recorded_statuses
):
    def handle_request(request, status):
        Item.objects.create(stock=status)
        return HttpResponse(status=status)

    serve(decorator(handle_request), "<int:status>")
    for status in [201, 302, 400, 401, 403, 404, 408, 409, 422, 425, 429, 500, 503] * 2:
        assert send_request(client, str(status), path=f"/{status}").status_code == status
    assert sorted(Item.objects.values_list("stock", flat=True)) == recorded_statuses
    assert RunRecord.objects.count() == len(recorded_statuses)


@pytest.mark.parametrize(
    ("create_response", "message"),
    [
        (lambda: StreamingHttpResponse("ab"), "streaming"),
        (lambda: HttpResponse(b"x" * (2**20 + 1)), "1 MB"),
    ],
)
def test_unserializable_response_raises_before_commit(client, serve, create_response, message):
    serve(idempotent()(lambda request: Item.objects.create() and create_response()))
    with pytest.raises(ValueError, match=message):
        send_request(client)
    assert not Item.objects.exists()


def render_template(request):
    template = engines["django"].from_string("{{ pk }}")
    return TemplateResponse(request, template, {"pk": lambda: Item.objects.create().pk})


@pytest.mark.parametrize(
    "view",
    [
        idempotent()(render_template),
        apply_lock_inside(render_template),
        views.create_drf_viewset(
            idempotent(), lambda request: Response({"id": Item.objects.create().pk})
        ),
        run_once("webhook")(create_item),
    ],
    ids=["template", "template under a lock", "DRF", "run_once"],
)
def test_response_is_rendered_before_recording(client, serve, view):
    serve(view)
    first, repeat = send_request(client), send_request(client)
    assert (repeat.content, repeat["Content-Type"]) == (first.content, first["Content-Type"])
    assert str(Item.objects.get().pk) in repeat.text


class ProtectedView(LoginRequiredMixin, View):
    def post(self, request):
        return create_item(request)


def authenticate_in_view(request):
    request.auth = "client"
    return create_item(request)


@pytest.mark.parametrize("decorator", [idempotent(), run_once("job")])
@pytest.mark.parametrize(
    ("create_view", "hint"),
    [
        (lambda decorator: decorator(api_view(["POST"])(create_item)), "below @api_view"),
        (lambda decorator: decorator(login_required(create_item)), "below @login_required"),
        (lambda decorator: decorator(ProtectedView.as_view()), "on the handler"),
        (
            lambda decorator: views.create_dispatch_view(decorator, create_item, ProtectedView),
            "on the handler",
        ),
        (lambda decorator: decorator(authenticate_in_view), "below the authentication"),
    ],
)
def test_decorator_before_access_check_raises_with_hint(serve, decorator, create_view, hint):
    serve(create_view(decorator))
    with pytest.raises(ImproperlyConfigured, match=hint):
        send_request(create_authenticated_client("alice"))
    assert not Item.objects.exists()


def test_decorator_on_dispatch_after_access_check_is_accepted(serve):
    base = views.create_dispatch_view(idempotent(), create_item).view_class
    serve(type("Checked", (LoginRequiredMixin, base), {}).as_view())
    assert (
        send_request(create_authenticated_client("alice")).status_code,
        send_request(Client()).status_code,
    ) == (201, 302)


def test_structured_key_parameters_are_ignored(client, serve):
    serve(idempotent()(create_item))
    keys = ['"k";attempt=1', '"k"; a;b="x;y"', "k"]
    assert len({send_request(client, key).content for key in keys}) == 1
    assert send_request(client, '" "').status_code == 400


@pytest.mark.parametrize("accept", ["*/*", "application/json", "application/problem+json"])
def test_error_response_uses_problem_json(client, serve, accept):
    serve(idempotent()(create_item))
    send_request(client)
    with held_elsewhere("idempotency-key:anonymous::busy"):
        responses = [
            send_request(client, key, {"a": 1}, headers={"Accept": accept})
            for key in (" ", "k", "busy")
        ]
    assert {response["Content-Type"] for response in responses} == {"application/problem+json"}
    assert [(response.json()["status"], response.json()["code"]) for response in responses] == [
        (400, "idempotency_key_missing"),
        (422, "idempotency_key_reused"),
        (409, "lock_busy"),
    ]
    browser_response = send_request(client, " ", headers={"Accept": "text/html,*/*;q=0.8"})
    assert browser_response["Content-Type"].startswith("text/plain")


def test_replayed_body_nonce_matches_csp_header(client, serve, settings):
    settings.MIDDLEWARE = ["django.middleware.csp.ContentSecurityPolicyMiddleware"]
    settings.SECURE_CSP = {"script-src": [CSP.NONCE]}
    serve(idempotent()(lambda request: HttpResponse(str(get_nonce(request)))))
    first, repeat = send_request(client), send_request(client)
    assert (repeat[REPLAYED_HEADER], repeat.text == first.text) == ("true", False)
    assert repeat["Content-Security-Policy"] == f"script-src 'nonce-{repeat.text}'"


def test_duplicate_after_callback_failure_raises_lock_error(client, serve):
    serve(
        idempotent()(lambda request: transaction.on_commit(lambda: 1 / 0) or create_item(request))
    )
    with pytest.raises(ZeroDivisionError):
        send_request(client)
    with pytest.raises(LockError, match="outbox"):
        send_request(client)


def test_duplicate_of_in_flight_request_returns_409(serve, in_thread):
    started, finish = threading.Event(), threading.Event()
    serve(
        idempotent(wait=0.1)(
            lambda request: (started.set(), finish.wait(30), create_item(request))[2]
        )
    )
    first = in_thread(send_request, Client())
    assert started.wait(30)
    busy = send_request(Client())
    finish.set()
    assert (busy.status_code, busy["Retry-After"], first.result(30).status_code) == (409, "1", 201)
