"""A view that `ATOMIC_REQUESTS` prevents from sharing batches is logged once, with the fix."""

from types import ModuleType

import pytest
from django.db import connection, transaction
from django.http import HttpResponse
from django.urls import path
from ninja import NinjaAPI
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter
from rest_framework.viewsets import ViewSet

from distlock._batching import atomic_requests
from distlock._holds.work_units import labels
from tests.batching.shop import sell_item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def create_django_patterns():
    return [path("sales/", lambda request: HttpResponse(sell_item(1, "a")))]


def create_drf_patterns():
    class SaleViewSet(ViewSet):
        authentication_classes = permission_classes = ()

        def create(self, request):
            return Response(sell_item(1, "a"))

    (router := SimpleRouter()).register("sales", SaleViewSet, basename="sale")
    return router.urls


def create_ninja_patterns():
    api = NinjaAPI(urls_namespace="batches")
    api.post("sales/")(lambda request: sell_item(1, "a"))
    return api.urls[0]


@pytest.fixture(autouse=True)
def _enable_atomic_requests(monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    monkeypatch.setattr(atomic_requests, "_reported_views", set())


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize(
    "create_patterns", [create_django_patterns, create_drf_patterns, create_ninja_patterns]
)
def test_view_is_logged_once_unless_fixed(client, settings, caplog, create_patterns, is_fixed):
    urlconf = ModuleType("urls")
    urlconf.urlpatterns = create_patterns()
    for pattern in urlconf.urlpatterns if is_fixed else ():
        transaction.non_atomic_requests(pattern.callback)
    settings.ROOT_URLCONF = urlconf

    assert [client.post("/sales/").status_code for _ in range(2)] == [200, 200]
    assert caplog.text.count("non_atomic_requests") == (0 if is_fixed else 1)


def test_transaction_in_task_is_not_logged(caplog):
    with labels.set(("", "shop.tasks.sell")), transaction.atomic():
        assert sell_item(1, "a") == "A"
    assert "ATOMIC_REQUESTS" not in caplog.text
