"""`LockedObjectMixin`: its lookups, permissions, transactions and preconditions."""

from contextlib import contextmanager
from uuid import uuid4

import pytest
from django.contrib.auth.models import Group
from django.core.exceptions import ImproperlyConfigured
from django.db import connection
from django.http import Http404
from rest_framework import generics
from rest_framework.decorators import action
from rest_framework.response import Response
from rest_framework.routers import SimpleRouter
from rest_framework.test import APIClient
from rest_framework.viewsets import ModelViewSet

from distlock import Lock, signals
from distlock.rest_framework import LockedObjectMixin
from distlock.testing import capture_locks, held_elsewhere, lose
from tests.rest_framework.site import SpecimenSerializer, SpecimenViewSet
from tests.support.locks import is_held
from tests.testapp.models import Coupon, Item, Sale, Specimen

pytestmark = [
    pytest.mark.django_db(transaction=True),
    pytest.mark.urls("tests.rest_framework.site"),
]


@pytest.fixture
def client():
    client = APIClient()
    client.default_format = "json"
    return client


@pytest.fixture
def specimen():
    return Specimen.objects.create(uuid=uuid4(), slug="kettle")


@pytest.fixture
def url(specimen):
    return f"/pk/{specimen.pk}/"


@pytest.fixture
def serve_viewset(settings):
    def serve_viewset(**attributes):
        router = SimpleRouter()
        router.register("pk", type("ViewSet", (SpecimenViewSet,), attributes))
        settings.ROOT_URLCONF = type("Urls", (), {"urlpatterns": router.urls})

    return serve_viewset


@contextmanager
def run_on_acquisition(function):
    """Call `function` between the first lookup and the lookup under the lock."""

    def call_function(**kwargs):
        function()

    signals.lock_acquired.connect(call_function)
    try:
        yield
    finally:
        signals.lock_acquired.disconnect(call_function)


@pytest.mark.parametrize("user", ["banned", "stranger"])
def test_user_without_permission_does_not_wait_for_lock(client, specimen, url, user):
    headers = {"X-User": user, "If-Match": '"0"'}
    with capture_locks() as acquired:
        assert client.post(f"{url}increment/", headers=headers).status_code == 403
    assert not acquired
    with held_elsewhere(specimen):
        assert client.patch(url, headers=headers).status_code == 403
        assert client.patch(url).json()["code"] == "lock_busy"
        assert client.get(url).status_code == client.options(url).status_code == 200


@pytest.mark.parametrize("path", ["pk/x", f"pk/{'9' * 30}", "uuid/7", "slug/%00", "slug/other"])
@pytest.mark.parametrize("method", ["get", "patch"])
def test_malformed_lookup_returns_404(client, specimen, path, method):
    assert getattr(client, method)(f"/{path}/").status_code == 404


@pytest.mark.parametrize("has_own_lookup", [False, True])
@pytest.mark.parametrize(
    ("change", "status"),
    [
        ({"integer": 5}, 200),
        ({"char": "other"}, 403),
        ({"boolean": True}, 404),
        ({"slug": "x"}, 404),
    ],
)
def test_lookup_and_permissions_are_repeated_under_lock(
    client, specimen, serve_viewset, change, status, has_own_lookup
):
    override = {"get_object": lambda self: SpecimenViewSet.get_object(self)}
    serve_viewset(lookup_field="slug", **override if has_own_lookup else {})
    with run_on_acquisition(lambda: Specimen.objects.update(**change)):
        assert client.post("/pk/kettle/increment/").status_code == status
    assert Specimen.objects.get().integer == (6 if status == 200 else 0)


def test_cached_plain_instance_is_refreshed_in_generic_view(client, serve):
    cached = Group.objects.create(name="a")

    class GroupView(LockedObjectMixin, generics.UpdateAPIView):
        def get_object(self):
            return cached

        def update(self, request, partial):
            (group := self.get_object()).name += "c"
            group.save()
            return Response(is_held(f"auth.group:{group.pk}") and connection.in_atomic_block)

    serve(GroupView.as_view())
    Group.objects.update(name="b")
    assert client.patch("/").json() is True
    assert Group.objects.get().name == "bc"


def test_exception_rolls_back_action(client, specimen, url, atomic_requests):
    assert client.post(f"{url}increment/", {"fail": 1}).status_code == 400
    assert Specimen.objects.get().integer == 0
    assert not specimen.is_locked()


def test_lost_lock_rolls_back_and_returns_503(
    client, specimen, url, serve_viewset, atomic_requests
):
    serve_viewset(perform_update=lambda self, serializer: (serializer.save(), lose(specimen)))
    response = client.patch(url, {"integer": 1})
    assert (response.status_code, response.json()["code"]) == (503, "lock_unavailable")
    assert Specimen.objects.get().integer == 0


def test_atomic_requests_opens_after_wait(client, url, serve_viewset, atomic_requests):
    serve_viewset(list=lambda self, request: Response(connection.in_atomic_block))
    states = []
    with run_on_acquisition(lambda: states.append(connection.in_atomic_block)):
        client.patch(url)
    assert states == [False]
    assert client.get("/pk/").json() is atomic_requests


@pytest.mark.django_db
def test_error_response_does_not_break_testcase_transaction(client, specimen, url, atomic_requests):
    assert client.patch(url, {"integer": "x"}).status_code == 400
    assert client.patch(url, headers={"If-Match": '"0"'}).status_code == 412
    with held_elsewhere(specimen):
        assert client.patch(url).status_code == 409
    assert client.patch(url, {"integer": 1}).status_code == 200


def test_handler_may_create_missing_row(client, serve_viewset):
    def update_or_create(self, request, pk):
        with pytest.raises(Http404):
            self.get_object()
        return Response(Item.objects.create(pk=pk).pk, 201)

    serve_viewset(update=update_or_create)
    assert client.put("/pk/7/").status_code == 201


def test_action_without_lock_options_is_not_locked(client, specimen, url, serve_viewset):
    @action(detail=True, methods=["post"], lock_options=None)
    def inspect_lock(self, request, pk):
        return Response(Lock(self.get_object()).is_held())

    serve_viewset(inspect_lock=inspect_lock)
    assert client.post(f"{url}inspect_lock/").json() is False


def test_get_object_outside_detail_route_is_rejected(client, serve_viewset):
    @action(detail=False, methods=["post"])
    def update_own(self, request):
        self.get_object()

    serve_viewset(update_own=update_own)
    with pytest.raises(ImproperlyConfigured, match="detail=True"):
        client.post("/pk/update_own/")


def test_mixin_after_view_class_is_rejected():
    with pytest.raises(TypeError, match="Put it first"):
        type("ViewSet", (ModelViewSet, LockedObjectMixin), {})


@pytest.mark.parametrize("method", ["patch", "delete", "get"])
def test_outdated_if_match_returns_412(client, url, method):
    headers = {"If-Match": client.get(url)["ETag"]}
    assert client.patch(url, {"integer": 1}, headers=headers).status_code == 200
    response = getattr(client, method)(url, {"integer": 2}, headers=headers)
    assert (response.status_code, response.json()["code"]) == (412, "precondition_failed")
    assert Specimen.objects.get().integer == 1


def test_if_match_is_compared_under_lock(client, url):
    headers = {"If-Match": client.get(url)["ETag"]}
    with run_on_acquisition(lambda: Specimen.objects.update(integer=5)):
        assert client.delete(url, headers=headers).status_code == 412


def test_many_to_many_change_invalidates_etag(client, specimen, url):
    headers = {"If-Match": client.get(url)["ETag"]}
    specimen.coupons.add(Coupon.objects.create())
    assert client.patch(url, {"coupons": []}, headers=headers).status_code == 412


@pytest.mark.parametrize("template", ["{}", "W/{}", '"other", {}', "*"])
def test_etag_of_each_response_matches_next_request(client, url, serve_viewset, template):
    serve_viewset(queryset=Specimen.objects.defer("text"))
    response = client.get(url, headers={"Accept": "text/html"})
    for method, path in [("patch", url), ("post", f"{url}increment/"), ("delete", url)]:
        headers = {"If-Match": template.format(response["ETag"])}
        response = getattr(client, method)(path, {"decimal": "1.5"}, headers=headers)
        assert response.status_code < 300
    assert "ETag" not in response


def test_etag_of_unconditional_patch_matches_stored_row(client, url, serve_viewset):
    class FullSerializer(SpecimenSerializer):
        class Meta(SpecimenSerializer.Meta):
            fields = "__all__"

    serve_viewset(serializer_class=FullSerializer)
    data = {"datetime": "2030-01-01T10:00+02:00", "json": {"bb": 1, "a": [1.5]}, "integer": 2}
    data |= {"float": 1, "decimal": 1, "duration": "1", "time": "10:00", "date": "2030-01-01"}
    headers = {"If-Match": client.patch(url, data)["ETag"]}
    assert client.delete(url, headers=headers).status_code == 204


@pytest.mark.parametrize("value", ["", "abc", '"a" "b"', '"a', '*, "a"'])
def test_malformed_if_match_returns_400_without_wait(client, specimen, url, value):
    with held_elsewhere(specimen):
        response = client.patch(url, headers={"If-Match": value})
    assert (response.status_code, response.json()["code"]) == (400, "if_match_invalid")


def test_if_none_match_detects_change_outside_row(client, url, serve_viewset, settings):
    class CountSerializer(SpecimenSerializer):
        def to_representation(self, instance):
            return {"count": Item.objects.count()}

    settings.MIDDLEWARE = ["django.middleware.http.ConditionalGetMiddleware"]
    serve_viewset(serializer_class=CountSerializer)
    headers = {"If-None-Match": client.get(url)["ETag"]}
    assert client.get(url, headers=headers).status_code == 304
    Item.objects.create()
    assert client.get(url, headers=headers).status_code == 200


def test_retry_with_outdated_if_match_is_replayed(client, url):
    headers = {"If-Match": client.get(url)["ETag"], "Idempotency-Key": "a"}
    first = client.post(f"{url}sell/", headers=headers)
    client.patch(url, {"integer": 5})
    retry = client.post(f"{url}sell/", headers=headers)
    assert (retry.status_code, retry["ETag"]) == (201, first["ETag"])
    for path in ("sell", "increment"):
        response = client.post(f"{url}{path}/", headers=headers | {"Idempotency-Key": "b"})
        assert response.status_code == 412
    assert Sale.objects.count() == 1


def test_browsable_api_renders_success_and_errors(client, specimen, url):
    headers = {"Accept": "text/html"}
    assert client.patch(url, {"integer": 1}, headers=headers).status_code == 200
    with held_elsewhere(specimen):
        assert "lock_busy" in client.patch(url, headers=headers).text
