"""`@distributed_lock` on function, class-based, DRF and async views."""

import socket
from contextlib import nullcontext, suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import connection, connections, transaction
from django.http import Http404, HttpResponse, JsonResponse
from django.test import Client
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.csrf import csrf_exempt

from distlock import Lock, LockBusy, LockLost, distributed_lock, list_locks
from scripts.lib.ports import HOST, find_free_port
from scripts.lib.waiting import wait_until
from tests.support import views
from tests.support.locks import find_lock, get_queue_length, hold_in_thread, is_held, revoke_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

parametrize_views = pytest.mark.parametrize("view_factory", views.SYNC + views.ASYNC)
parametrize_sync_views = pytest.mark.parametrize("view_factory", views.SYNC)


def get_lock_status(request):
    return JsonResponse(is_held("x"), safe=False)


def fail_if_called(request):
    pytest.fail("The view must not be called.")


@parametrize_views
def test_lock_name_uses_url_parameter(client, serve, view_factory):
    serve(view_factory(distributed_lock("{name}"), get_lock_status), "<name>/")
    assert client.post("/x/").json() is True
    assert not is_held("x")


@parametrize_views
def test_lock_busy_returns_409_with_retry_after(client, serve, view_factory):
    serve(view_factory(distributed_lock("x", wait=0), fail_if_called))
    with hold_in_thread("x"):
        response = client.post("/")
    assert response.status_code == 409
    assert int(response["Retry-After"]) >= 1
    assert socket.gethostname() not in response.text


@parametrize_views
def test_busy_response_overrides_default_response(client, serve, view_factory):
    def create_busy_response(request, error):
        assert isinstance(error, LockBusy)
        return HttpResponse(request.path, status=429)

    serve(
        view_factory(
            distributed_lock("x", wait=0, busy_response=create_busy_response), fail_if_called
        )
    )
    with hold_in_thread("x"):
        response = client.post("/")
    assert (response.status_code, response.text) == (429, "/")


@parametrize_views
def test_unreachable_redis_returns_503(client, serve, settings, view_factory):
    settings.DISTLOCK = {"URL": f"redis://:hunter2@{HOST}:{find_free_port()}/1"}
    serve(view_factory(distributed_lock("x", wait=0), fail_if_called))
    response = client.post("/")
    assert response.status_code == 503
    assert "hunter2" not in response.text


@parametrize_views
def test_view_exception_propagates_and_releases_lock(client, serve, view_factory):
    def raise_not_found(request):
        raise Http404

    serve(view_factory(distributed_lock("x"), raise_not_found))
    assert client.post("/").status_code == 404
    assert not is_held("x")


@parametrize_views
def test_oversized_lock_name_returns_400(client, serve, view_factory):
    serve(view_factory(distributed_lock("{name}"), fail_if_called), "<name>/")
    assert client.post(f"/{'x' * 4097}/").status_code == 400


def test_too_many_lock_names_return_400(client, serve):
    serve(distributed_lock(lambda request: request.GET["names"].split(","))(fail_if_called))
    assert client.get("/", {"names": ",".join(map(str, range(1001)))}).status_code == 400


@pytest.mark.parametrize("view_factory", views.ASYNC)
def test_lock_loss_in_async_view_returns_503(client, serve, view_factory):
    def lose_lock(request):
        revoke_lock("x")
        Item.objects.create()

    serve(view_factory(distributed_lock("x"), lose_lock))
    assert client.post("/").status_code == 503
    assert not Item.objects.exists()


@pytest.mark.parametrize(
    "view_factory", [views.create_function_view, views.create_drf_method_view, *views.ASYNC]
)
def test_view_holds_lock_under_asgi(async_client, serve, view_factory):
    serve(view_factory(distributed_lock("x"), get_lock_status))
    assert async_to_sync(async_client.post)("/").json() is True
    assert not is_held("x")


@parametrize_sync_views
def test_view_exception_rolls_back(client, serve, view_factory, atomic_requests):
    def write_and_raise(request):
        Item.objects.create()
        raise ZeroDivisionError

    serve(view_factory(distributed_lock("x"), write_and_raise))
    with pytest.raises(ZeroDivisionError):
        client.post("/")
    assert not Item.objects.exists()
    assert not is_held("x")


@parametrize_sync_views
def test_lock_is_released_after_commit_and_callbacks(
    client, serve, view_factory, atomic_requests, monkeypatch
):
    held = {}

    def create_item(request):
        Item.objects.create()
        # Patch `_commit()`, because distlock may wrap `connection.commit()`.
        commit = connection._commit
        monkeypatch.setattr(
            connection, "_commit", lambda: (held.update(commit=is_held("x")), commit())
        )
        transaction.on_commit(lambda: held.update(callback=is_held("x")))
        return HttpResponse()

    serve(view_factory(distributed_lock("x"), create_item))
    client.post("/")
    assert held == {"commit": True, "callback": True}
    assert not is_held("x")


@parametrize_sync_views
@pytest.mark.parametrize("is_suppressed", [False, True], ids=["raised", "suppressed"])
def test_lock_loss_returns_503_and_rolls_back(
    client, serve, view_factory, atomic_requests, is_suppressed
):
    def lose_lock(request):
        Item.objects.create()
        revoke_lock("x")
        with suppress(LockLost) if is_suppressed else nullcontext():
            Item.objects.count()
        return HttpResponse()

    serve(view_factory(distributed_lock("x"), lose_lock))
    assert client.post("/").status_code == 503
    assert not Item.objects.exists()


@pytest.mark.parametrize(
    "view_factory",
    [views.create_function_view, views.create_method_view, views.create_drf_method_view],
)
def test_status_matches_commit_outcome_after_late_lock_loss(
    client, serve, view_factory, atomic_requests
):
    def lose_lock(request):
        Item.objects.create()
        revoke_lock("x")
        return HttpResponse()

    serve(view_factory(distributed_lock("x"), lose_lock))
    assert (client.post("/").status_code, Item.objects.count()) in [(200, 1), (503, 0)]


def test_lock_busy_rolls_back_earlier_request_writes(client, serve, monkeypatch):
    class MeteredView(View):
        def dispatch(self, request):
            Item.objects.create()
            return super().dispatch(request)

        @distributed_lock("x", wait=0)
        def post(self, request):
            fail_if_called(request)

    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    serve(MeteredView.as_view())
    with hold_in_thread("x"):
        assert client.post("/").status_code == 409
    assert not Item.objects.exists()


def test_response_after_commit_omits_retry_after(serve):
    def handle_request(request):
        Item.objects.create()
        transaction.on_commit(Lock("other", wait=0).acquire)
        return HttpResponse()

    serve(distributed_lock("x")(handle_request))
    with hold_in_thread("other"):
        response = Client(raise_request_exception=False).post("/")
    assert Item.objects.exists()
    assert "Retry-After" not in response


def test_atomic_false_disables_transaction(client, serve):
    def handle_request(request):
        return JsonResponse(connection.in_atomic_block, safe=False)

    serve(distributed_lock("x", atomic=False)(handle_request))
    assert client.get("/").json() is False


@pytest.mark.parametrize("options", [{"methods": ["POST"]}, {"using": None}, {"using": "sqlite"}])
def test_atomic_requests_applies_where_lock_opens_no_transaction(
    client, serve, monkeypatch, options
):
    def handle_request(request):
        return JsonResponse(connection.in_atomic_block, safe=False)

    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    serve(distributed_lock("x", **options)(handle_request))
    assert client.get("/").json() is True


def test_decorator_does_not_mutate_non_atomic_requests_of_original_view(client, serve, monkeypatch):
    @transaction.non_atomic_requests(using="sqlite")
    def handle_request(request):
        return JsonResponse(connection.in_atomic_block, safe=False)

    distributed_lock("x")(handle_request)
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    serve(handle_request)
    assert client.get("/").json() is True


def test_waiting_function_view_has_no_open_transaction(client, serve, atomic_requests, in_thread):
    serve(distributed_lock("x", wait=30)(get_lock_status))

    def send_request():
        waiter_connections.append(connections["default"])
        return client.get("/").json()

    waiter_connections = []
    with hold_in_thread("x"):
        future = in_thread(send_request)
        wait_until(lambda: get_queue_length("x") == 1)
        assert not waiter_connections[0].in_atomic_block
    assert future.result() is True


@pytest.mark.parametrize("methods", [["POST"], ("post", "put")])
def test_only_listed_http_methods_acquire_lock(client, serve, methods):
    serve(distributed_lock("x", methods=methods)(get_lock_status))
    assert client.post("/").json() is True
    assert client.get("/").json() is False


def test_lock_name_uses_authenticated_user(admin_client, admin_user, serve):
    def handle_request(request):
        return JsonResponse(is_held(f"cart:{admin_user.pk}"), safe=False)

    serve(distributed_lock("cart:{request.user.pk}")(handle_request))
    assert admin_client.get("/").json() is True


def test_async_view_lock_name_uses_authenticated_user(admin_client, admin_user, serve):
    def handle_request(request):
        return JsonResponse(is_held(f"cart:{admin_user.pk}"), safe=False)

    serve(
        views.create_async_function_view(distributed_lock("cart:{request.user.pk}"), handle_request)
    )
    assert admin_client.get("/").json() is True


def test_holder_label_contains_view_name(client, serve):
    def create_order(request):
        return HttpResponse(find_lock("x").holders[0].label)

    serve(distributed_lock("x")(create_order))
    assert "create_order" in client.get("/").text


def test_decorator_preserves_csrf_exempt_attribute(serve):
    serve(distributed_lock("x")(csrf_exempt(get_lock_status)))
    assert Client(enforce_csrf_checks=True).post("/").status_code == 200


def test_default_lock_name_contains_view_class_name(client, serve):
    @method_decorator(distributed_lock(), name="dispatch")
    class LockNamesView(View):
        def get(self, request):
            return JsonResponse([lock.name for lock in list_locks()], safe=False)

    serve(LockNamesView.as_view())
    [name] = client.get("/").json()
    assert "Names" in name
