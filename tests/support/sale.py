"""One unsynchronized read-modify-write purchase, wrapped in each locking API."""

import threading
from contextlib import suppress

from django.conf import settings
from django.core.cache import cache
from django.db import transaction
from django.http import HttpResponse
from django.urls import path
from django.views import View
from redis.exceptions import LockNotOwnedError

from distlock import Lock, distributed_lock
from tests.testapp.models import Item, Sale

SOLD, SOLD_OUT = 201, 410

buyer_state = threading.local()


def run_after_read_hook():
    """Do nothing. Tests replace this hook to run between the read and the write of `stock`."""


def sell_item(item):
    run_after_read_hook()
    if item.stock < 1:
        return HttpResponse(status=SOLD_OUT)
    item.stock -= 1
    item.save()
    Sale.objects.create(item=item)
    buyer_state.has_bought = True
    return HttpResponse(status=SOLD)


def sell_with_lock(request, pk):
    with Lock(f"testapp.item:{pk}"), transaction.atomic():
        return sell_item(Item.objects.get(pk=pk))


def sell_with_mixin(request, pk):
    with Item.get_locked(pk) as item:
        return sell_item(item)


@distributed_lock("testapp.item:{pk}")
def sell_with_decorator(request, pk):
    return sell_item(Item.objects.get(pk=pk))


class ClassView(View):
    @distributed_lock("testapp.item:{pk}")
    def post(self, request, pk):
        return sell_item(Item.objects.get(pk=pk))


def sell_with_cache_lock(request, pk):
    lease = settings.DISTLOCK.get("LEASE", 30)
    lock = cache.lock(f"testapp.item:{pk}", timeout=lease, sleep=0.001)
    with suppress(LockNotOwnedError), lock, transaction.atomic():
        response = sell_item(Item.objects.get(pk=pk))
    return response


urlpatterns = [
    path("lock/<int:pk>", sell_with_lock),
    path("mixin/<int:pk>", sell_with_mixin),
    path("function-view/<int:pk>", sell_with_decorator),
    path("class-view/<int:pk>", ClassView.as_view()),
    path("cache-lock/<int:pk>", sell_with_cache_lock),
]
