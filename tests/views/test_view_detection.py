"""On `LockBusy`, a view returns 409. A helper with a `request` parameter raises to its caller."""

import pytest
from django.contrib import admin
from django.contrib.auth.decorators import login_required
from django.http import HttpResponse
from django.urls import path
from django.views import View
from ninja import NinjaAPI
from rest_framework import generics

from distlock import LockBusy, distributed_lock
from distlock.testing import held_elsewhere
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)

lock = distributed_lock("x")


@pytest.fixture(autouse=True)
def _hold_lock():
    with held_elsewhere("x"):
        yield


@lock
def run_helper(request):
    pass


class Service:
    @lock
    def create(self, request):
        pass


class ViewWithHelper(View):
    def post(self, request):
        self.reserve_stock(request)
        return HttpResponse()

    @lock
    def reserve_stock(self, request):
        pass


@lock
async def run_async_helper(request):
    pass


async def call_async_helper(request):
    await run_async_helper(request)
    return HttpResponse()


@pytest.mark.parametrize(
    "view",
    [
        lambda request: run_helper(request) and HttpResponse(),
        lambda request: Service().create(request) and HttpResponse(),
        ViewWithHelper.as_view(),
        call_async_helper,
    ],
    ids=["function", "service", "view method", "async"],
)
def test_busy_helper_raises_lock_busy(client, serve, view):
    serve(view)
    with pytest.raises(LockBusy):
        client.post("/")


def decorate_without_wraps(view):
    return lambda request, *args, **kwargs: view(request, *args, **kwargs)


@lock
def handle_annotated_request(request) -> HttpResponse:
    pass


class GenericCreateView(generics.CreateAPIView):
    @lock
    def create(self, request):
        pass


@pytest.mark.parametrize(
    "view",
    [
        login_required(run_helper),
        decorate_without_wraps(run_helper),
        lambda request: handle_annotated_request(request),
        GenericCreateView.as_view(),
    ],
    ids=["decorated", "without wraps", "return annotation", "generic"],
)
def test_busy_view_returns_409(admin_client, serve, view):
    serve(view)
    assert admin_client.post("/").status_code == 409


api = NinjaAPI()


@api.post("/sync")
@lock
def run_sync_operation(request):
    pass


@api.post("/async")
@lock
async def run_async_operation(request):
    pass


class ItemAdmin(admin.ModelAdmin):
    actions = ["restock_items"]

    def get_urls(self):
        return [
            path("report/", self.admin_site.admin_view(self.render_report)),
            *super().get_urls(),
        ]

    @lock
    def render_report(self, request):
        pass

    @lock
    def restock_items(self, request, queryset):
        pass

    @lock
    def history_view(self, request, object_id):
        pass

    @lock
    def save_model(self, request, obj, form, change):
        pass


site = admin.AdminSite(name="locked")
site.register(Item, ItemAdmin)
urlpatterns = [path("api/", api.urls), path("", site.urls)]


@pytest.mark.urls(__name__)
@pytest.mark.parametrize(
    "url",
    [
        "/api/sync",
        "/api/async",
        *(f"/testapp/item/{suffix}" for suffix in ["report/", "1/history/", ""]),
    ],
)
def test_busy_ninja_and_admin_views_return_409(admin_client, url):
    Item.objects.create(pk=1)
    action = {"action": "restock_items", "index": 0, "_selected_action": 1}
    assert admin_client.post(url, action).status_code == 409


@pytest.mark.urls(__name__)
def test_busy_save_model_raises_lock_busy(admin_client):
    with pytest.raises(LockBusy):
        admin_client.post("/testapp/item/add/", {"stock": 1})
