import pytest
from rest_framework.generics import CreateAPIView
from rest_framework.response import Response
from rest_framework.viewsets import GenericViewSet

from distlock import idempotent
from distlock.rest_framework import IdempotentCreateMixin
from tests.testapp.models import Item, Specimen

pytestmark = pytest.mark.django_db(transaction=True)

HEADERS = {"Idempotency-Key": "k"}


def create_item(self, request):
    return Response(Item.objects.create().pk, 201)


@pytest.mark.urls("tests.rest_framework.site")
def test_create_is_replayed_after_permission_check(client, atomic_requests):
    first, retry = (client.post("/pk/", {"slug": "a"}, headers=HEADERS) for _ in range(2))
    assert (first.status_code, retry.status_code, retry.json()) == (201, 201, first.json())
    assert (
        client.post("/pk/", {"slug": "a"}, headers=HEADERS | {"X-User": "banned"}).status_code
        == 403
    )
    assert client.post("/pk/").json()["code"] == "idempotency_key_missing"
    assert len(client.get("/pk/").json()) == Specimen.objects.count() == 1


@pytest.mark.parametrize("create", [create_item, idempotent()(create_item)])
@pytest.mark.parametrize(
    ("base", "args"), [(CreateAPIView, []), (GenericViewSet, [{"post": "create"}])]
)
def test_overridden_create_runs_once(client, serve, base, args, create):
    serve(type("View", (IdempotentCreateMixin, base), {"create": create}).as_view(*args))
    assert {client.post("/", headers=HEADERS).json() for _ in range(2)} == {Item.objects.get().pk}


def test_idempotency_options_are_applied(client, serve):
    class View(IdempotentCreateMixin, CreateAPIView):
        idempotency_options = {"required": False, "scope": "{request.headers[X-Shop]}"}
        create = create_item

    serve(View.as_view())
    for headers in [{}, *(HEADERS | {"X-Shop": shop} for shop in "aab")]:
        assert client.post("/", headers=headers).status_code == 201
    assert Item.objects.count() == 3
