"""A site for real web servers to run. Its locks are unfenced unless a view specifies otherwise."""

import asyncio
import os
import threading
import time
from types import SimpleNamespace

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.core.wsgi import get_wsgi_application
from django.http import HttpResponse
from django.urls import path

settings.ROOT_URLCONF = __name__
settings.MIDDLEWARE = ["distlock.middleware.LockErrorMiddleware"]
wsgi = get_wsgi_application()
asgi = get_asgi_application()

from django.core.cache import cache  # noqa: E402

from distlock import Lock, distributed_lock, idempotent  # noqa: E402
from tests.testapp.models import Item  # noqa: E402


def occupy_gil(seconds):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        pass


if os.environ.get("LOCK_BEFORE_FORK"):
    Lock("counter", using=None).acquire().release()
    MASTER_HOLD = Lock("master", using=None).acquire()
if os.environ.get("OCCUPY_GIL_DURING_FORK"):
    threading.Thread(target=occupy_gil, args=[3], daemon=True).start()

lock_counter = distributed_lock("counter", wait=60, using=None)


@lock_counter
def increment_counter(request):
    count = cache.get("count", 0)
    time.sleep(0.002)
    cache.set("count", count + 1)
    return HttpResponse(os.getpid())


@lock_counter
async def aincrement_counter(request):
    count = await cache.aget("count", 0)
    await asyncio.sleep(0.002)
    await cache.aset("count", count + 1)
    return HttpResponse(os.getpid())


@lock_counter
async def return_empty_response(request):
    return HttpResponse()


@distributed_lock("master", wait=0, using=None)
def acquire_master_lock(request):
    return HttpResponse()


def authenticate_from_header(get_response):
    def handle_request(request):
        request.user = SimpleNamespace(is_authenticated=True, pk=request.headers["User"])
        return get_response(request)

    return handle_request


@authenticate_from_header
@idempotent(wait=60)
def create_order(request):
    time.sleep(0.05)
    return HttpResponse(f"order {Item.objects.create().pk}", status=201)


def update_item_slowly(request, pk, mode):
    """Spend three leases between reading the item and committing the update."""
    lease = 1 if mode == "sleep" else 0.4
    with Item.get_locked(pk, lease=lease) as item:
        item.stock += 1
        if mode == "spin-after-saving":
            item.save()
        (time.sleep if mode == "sleep" else occupy_gil)(3 * lease)
        if mode != "spin-after-saving":
            item.save()
    return HttpResponse()


urlpatterns = [
    path("add", increment_counter),
    path("aadd", aincrement_counter),
    path("order", create_order),
    path("nothing", return_empty_response),
    path("master", acquire_master_lock),
    path("hold/<int:pk>/<mode>", update_item_slowly),
]
