import pytest
from asgiref.sync import async_to_sync
from django.http import HttpResponse

from distlock import Lock
from scripts.lib.ports import HOST, find_free_port
from tests.support.locks import hold_in_thread, revoke_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True)
def _install_middleware(settings):
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, "distlock.middleware.LockErrorMiddleware"]


def acquire_in_view(request):
    with Lock("x", wait=0):
        return HttpResponse()


async def acquire_in_async_view(request):
    async with Lock("x", wait=0):
        return HttpResponse()


def test_uncontended_lock_returns_200(client, serve):
    serve(acquire_in_view)
    assert client.get("/").status_code == 200


def test_lock_busy_returns_409_with_retry_after(client, serve):
    serve(acquire_in_view)
    with hold_in_thread("x"):
        response = client.get("/")
    assert response.status_code == 409
    assert int(response["Retry-After"]) >= 1


def test_lock_busy_returns_409_under_asgi(async_client, serve):
    serve(acquire_in_async_view)
    with hold_in_thread("x"):
        assert async_to_sync(async_client.get)("/").status_code == 409


def test_unreachable_redis_returns_503(client, serve, settings):
    settings.DISTLOCK = {"URL": f"redis://{HOST}:{find_free_port()}/1"}
    serve(acquire_in_view)
    assert client.get("/").status_code == 503


def test_lock_loss_returns_503_and_rolls_back(client, serve, atomic_requests):
    def handle_request(request):
        with Lock("x", atomic=True):
            Item.objects.create()
            revoke_lock("x")
            Item.objects.count()

    serve(handle_request)
    assert client.get("/").status_code == 503
    assert not Item.objects.exists()


def test_oversized_lock_name_returns_400(client, serve):
    serve(lambda request, name: Lock(name), "<name>/")
    assert client.get(f"/{'x' * 4097}/").status_code == 400


def test_other_exceptions_propagate(client, serve):
    serve(lambda request: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        client.get("/")
