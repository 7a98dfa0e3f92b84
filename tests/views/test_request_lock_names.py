"""Request attributes in a lock name are reloaded under the lock. A missing value returns 4xx."""

import pytest
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.contrib.sessions.backends.db import SessionStore
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpResponse
from django.test import Client
from rest_framework.exceptions import NotFound
from rest_framework.response import Response

from distlock import distributed_lock, run_once
from scripts.lib.waiting import wait_until
from tests.support import views
from tests.support.locks import get_queue_length, hold_in_thread
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)

USER_LOCK_NAMES = {
    "template": "user:{request.user.pk}",
    "callable": lambda *args: f"user:{args[-1].user.pk}",
}


@pytest.fixture
def post_with_concurrent_change(in_thread):
    """Return a function that sends a POST and calls `change()` while it waits for lock `name`."""

    def post_with_concurrent_change(client, name, change):
        with hold_in_thread(name):
            response = in_thread(client.post, "/")
            wait_until(lambda: response.done() or get_queue_length(name))
            change()
        return response.result()

    return post_with_concurrent_change


def create_name_updater(name):
    return lambda: User.objects.update(first_name=name)


@pytest.mark.parametrize("name", USER_LOCK_NAMES)
@pytest.mark.parametrize(
    "view_factory",
    [
        views.create_function_view,
        views.create_method_view,
        views.create_drf_method_view,
        *views.ASYNC,
    ],
)
def test_request_user_is_reloaded_under_lock(
    admin_client, admin_user, serve, post_with_concurrent_change, view_factory, name
):
    lock = distributed_lock(USER_LOCK_NAMES[name], wait=30)
    serve(view_factory(lock, lambda request: HttpResponse(request.user.first_name)))
    assert (
        post_with_concurrent_change(
            admin_client, f"user:{admin_user.pk}", create_name_updater("new")
        ).text
        == "new"
    )


def test_cached_auser_is_reloaded_under_lock(
    admin_client, admin_user, serve, post_with_concurrent_change
):
    @login_required
    @distributed_lock(lambda request: request.user, wait=30)
    async def handle_request(request):
        return HttpResponse((await request.auser()).first_name)

    serve(handle_request)
    assert (
        post_with_concurrent_change(
            admin_client, f"auth.user:{admin_user.pk}", create_name_updater("new")
        ).text
        == "new"
    )


def test_instance_attached_by_middleware_is_reloaded_under_lock(
    client, serve, post_with_concurrent_change
):
    locked_view = distributed_lock("{request.item}", wait=30)(
        lambda request: HttpResponse(request.item.stock)
    )

    def call_locked_view(request):
        request.item = Item.objects.get()
        return locked_view(request)

    serve(call_locked_view)
    name = Item.objects.create().lock_name
    assert (
        post_with_concurrent_change(client, name, lambda: Item.objects.update(stock=5)).text == "5"
    )


def test_lock_name_change_during_wait_returns_409(admin_client, serve, post_with_concurrent_change):
    serve(distributed_lock("team:{request.user.first_name}", wait=30)(lambda request: 1 / 0))
    User.objects.update(first_name="old")
    assert (
        post_with_concurrent_change(
            admin_client, "team:old", create_name_updater("other")
        ).status_code
        == 409
    )


def test_lock_name_without_user_runs_no_query(admin_user, rf, django_assert_num_queries):
    request = rf.get("/")
    request.user = admin_user
    with django_assert_num_queries(0):
        distributed_lock(lambda request: request.path, atomic=False)(lambda r: HttpResponse())(
            request
        )


def create_session_middleware(get_response):
    """Return middleware that modifies `request.session` before and after the view."""

    def process_request(request):
        request.session["before"] = request.session.get("before", 0) + 1
        response = get_response(request)
        request.session["after"] = True
        AFTER_VIEW_CALLBACKS.pop()() if AFTER_VIEW_CALLBACKS else None
        return response

    return process_request


AFTER_VIEW_CALLBACKS = []


@pytest.fixture
def session(client, settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, f"{__name__}.create_session_middleware"]
    return create_session(client)


def create_session(client):
    session = client.session
    session["files"] = []
    session.save()
    return session


def load_session_data(session):
    return dict(SessionStore(session.session_key).items())


def add_file(session, name):
    session = SessionStore(session.session_key)
    session["files"] = [*session["files"], name]
    session.save()


def upload_file(request):
    request.session["files"] = [*request.session["files"], "uploaded"]
    return HttpResponse()


session_lock = distributed_lock("{request.session.session_key}", wait=30)


@pytest.mark.parametrize(
    "view_factory",
    [views.create_function_view, views.create_drf_method_view, views.create_async_function_view],
)
def test_concurrent_session_changes_are_merged(
    client, serve, session, post_with_concurrent_change, view_factory, atomic_requests
):
    if atomic_requests and view_factory is views.create_async_function_view:
        pytest.skip("Django rejects ATOMIC_REQUESTS with async views")
    serve(view_factory(session_lock, upload_file))
    AFTER_VIEW_CALLBACKS.append(lambda: add_file(session, "later"))
    response = post_with_concurrent_change(
        client, session.session_key, lambda: add_file(session, "earlier")
    )
    assert load_session_data(session) == {
        "files": ["earlier", "uploaded", "later"],
        "before": 1,
        "after": True,
    }
    assert response.cookies["sessionid"].value == session.session_key


def test_session_changes_are_merged_when_view_raises(client, serve, session):
    def raise_not_found(request):
        raise Http404

    serve(session_lock(raise_not_found))
    AFTER_VIEW_CALLBACKS.append(lambda: add_file(session, "later"))
    assert client.post("/").status_code == 404
    assert load_session_data(session) == {"files": ["later"], "before": 1, "after": True}


@pytest.mark.parametrize(
    ("view_factory", "error"),
    [
        (views.create_function_view, Http404),
        (views.create_async_function_view, PermissionDenied),
        (views.create_drf_method_view, NotFound),
    ],
)
def test_session_change_before_4xx_exception_is_saved_under_lock(
    client, serve, session, view_factory, error
):
    def upload_and_raise(request):
        upload_file(request)
        raise error

    serve(view_factory(session_lock, upload_and_raise))
    AFTER_VIEW_CALLBACKS.append(lambda: add_file(session, "later"))
    assert client.post("/").status_code in (403, 404)
    assert load_session_data(session)["files"] == ["uploaded", "later"]


def test_session_change_persists_after_request_rollback(client, serve, session, atomic_requests):
    def upload_and_raise(request):
        upload_file(request)
        raise Http404

    serve(views.create_method_view(session_lock, upload_and_raise))
    client.post("/")
    assert load_session_data(session)["files"] == ["uploaded"]


def test_outer_lock_does_not_resave_session_saved_by_inner_lock(client, serve, session):
    def call_locked_view(request):
        response = session_lock(upload_file)(request)
        add_file(session, "later")
        return response

    serve(distributed_lock("outer:{request.session.session_key}", atomic=False)(call_locked_view))
    client.post("/")
    assert load_session_data(session)["files"] == ["uploaded", "later"]


def test_rejected_request_does_not_overwrite_holder_session(client, serve, session):
    serve(distributed_lock("{request.session.session_key}", wait=0)(upload_file))
    AFTER_VIEW_CALLBACKS.append(lambda: add_file(session, "concurrent"))
    with hold_in_thread(session.session_key):
        assert client.post("/").status_code == 409
    assert load_session_data(session)["files"] == ["concurrent"]


def test_session_clear_after_view_is_saved(client, serve):
    def call_locked_view(request):
        response = session_lock(lambda request: HttpResponse())(request)
        request.session.clear()
        return response

    add_file(session := create_session(client), "old")
    serve(call_locked_view)
    client.post("/")
    assert load_session_data(session) == {}


def test_session_is_not_saved_after_500_response(client, serve, session):
    serve(session_lock(lambda request: upload_file(request) and HttpResponse(status=500)))
    client.post("/")
    assert load_session_data(session) == {"files": []}


def test_session_is_not_saved_after_unhandled_exception(client, serve, session):
    serve(session_lock(lambda request: upload_file(request) and 1 / 0))
    with pytest.raises(ZeroDivisionError):
        client.post("/")
    assert load_session_data(session) == {"files": []}


def fail_if_called(request):
    pytest.fail("The view must not be called.")


@pytest.mark.parametrize(
    "view_factory", [views.create_function_view, views.create_async_function_view]
)
@pytest.mark.parametrize(
    ("name", "status", "message"),
    [
        ("{request.headers[X-Key]}", 400, "header X-Key"),
        (lambda request: request.headers["X-Key"], 400, "header x-key"),
        (lambda request: request.headers.get("X-Key"), 400, "header"),
        ("a:{request.GET[id]}", 400, "parameter id"),
        ("a:{request.GET[empty]}", 400, "parameter empty"),
        (lambda request: request.GET.getlist("id"), 400, "names nothing"),
        (lambda request: Item.lock_name_for(request.GET["word"]), 400, "not a primary key"),
        ("{request.session.session_key}", 400, "session"),
        ("cart:{request.user.pk}", 403, "signed in"),
        ("cart:{request.user.email}", 403, "signed in"),
        ("cart:{request.user.username}", 403, "signed in"),
        (lambda request: request.user, 403, "signed in"),
        (lambda request: request.user.email, 403, "signed in"),
    ],
)
@pytest.mark.parametrize("decorator", [distributed_lock, run_once])
def test_missing_lock_name_value_returns_4xx(
    client, serve, decorator, view_factory, name, status, message
):
    serve(view_factory(decorator(name), fail_if_called))
    response = client.post("/?empty=&word=seven")
    assert (response.status_code, "Retry-After" in response) == (status, False)
    assert message.lower() in response.text.lower()


def test_missing_session_value_in_name_with_user_returns_400(admin_client, serve):
    lock = distributed_lock(lambda request: f"{request.user.pk}:{request.session['cart']}")
    serve(lock(fail_if_called))
    response = admin_client.post("/")
    assert (response.status_code, "session value cart" in response.text) == (400, True)


@pytest.mark.parametrize("body", [{}, {"sku": None}, ["sku"]], ids=str)
def test_missing_body_field_returns_400(client, serve, body):
    serve(
        views.create_drf_method_view(
            distributed_lock("{request.data[sku]}"), lambda request: Response()
        )
    )
    response = client.post("/", body, content_type="application/json")
    assert (response.status_code, "field sku" in response.text) == (400, True)


@pytest.mark.parametrize("is_authenticated", [False, True])
@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("{request.user.pkk}", ValueError),
        ("{request.haeders[X-Key]}", ValueError),
        ("{request.path}:{optional}", ValueError),
        (lambda request: {}[f"{request.user.pk}"], KeyError),
        (lambda request: None, TypeError),
    ],
)
def test_invalid_lock_name_definition_raises(admin_client, serve, name, error, is_authenticated):
    serve(distributed_lock(name)(lambda request, optional=None: HttpResponse()))
    with pytest.raises(error):
        (admin_client if is_authenticated else Client()).get("/")
