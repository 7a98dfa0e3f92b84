"""Equivalent forms of a primary key in a URL map to one lock name. A blank value is rejected."""

from uuid import UUID

import pytest
from django.http import HttpResponse

from distlock import batched, distributed_lock, forget, run_once
from distlock.testing import held_elsewhere
from tests.support import views
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)

KEY = UUID("abcdef01-2345-4678-9abc-def012345678")
DECIMAL_KEY = UUID("12345678-1234-4678-9012-123456789012")


def create_item(request):
    return HttpResponse(Item.objects.create().pk)


@pytest.mark.parametrize("decorator", [distributed_lock, run_once])
@pytest.mark.parametrize(
    ("canonical", "variants"),
    [
        (7, ["7", "07", "+7", " 7", "0_7", "\N{ARABIC-INDIC DIGIT SEVEN}"]),
        (KEY, [KEY, str(KEY).upper(), KEY.hex, KEY.urn, f"{{{KEY}}}"]),
        (DECIMAL_KEY, [DECIMAL_KEY.hex]),
        ("07", ["07"]),  # the name that 0.2.0 locks
    ],
    ids=str,
)
def test_equivalent_key_forms_conflict_with_canonical_lock(
    client, serve, decorator, canonical, variants
):
    serve(views.create_drf_method_view(decorator("card:{pk}"), create_item), "<pk>/")
    with held_elsewhere(f"card:{canonical}"):
        assert {client.post(f"/{pk}/").status_code for pk in variants} == {409}
        assert client.post("/70/").status_code == 200


@pytest.mark.parametrize(
    "view_factory", [views.create_function_view, views.create_async_function_view]
)
def test_every_template_field_is_normalized(client, serve, view_factory):
    serve(
        view_factory(distributed_lock("{shop}/{pk}/{request.GET[n]}"), create_item), "<shop>/<pk>/"
    )
    with held_elsewhere("Acme/7/1"):
        assert client.post("/Acme/007/?n=01").status_code == 409
        assert client.post("/acme/007/?n=01").status_code == 200


def test_string_ids_keep_separate_run_records(client, serve):
    serve(views.create_function_view(run_once("event:{pk}"), create_item), "<pk>/")

    def post_events():
        return [client.post(f"/{pk}/").text for pk in ("07", "7", "007")]

    first_results = post_events()
    assert (len(set(first_results)), post_events()) == (3, first_results)
    assert forget("event:07", using="default")
    assert [old == new for old, new in zip(first_results, post_events(), strict=True)] == [
        False,
        True,
        True,
    ]


@batched("secret:{pk}")
def create_items(pk, requests):
    return map(create_item, requests)


@pytest.mark.parametrize("has_middleware", [False, True])
@pytest.mark.parametrize(
    "view",
    [
        views.create_function_view(distributed_lock("secret:{pk}"), create_item),
        views.create_drf_method_view(run_once("secret:{pk}"), create_item),
        views.create_async_function_view(run_once("secret:{pk}"), create_item),
        lambda request, pk: run_once("secret:{pk}")(lambda pk: Item.objects.create())(pk),
        lambda request, pk: create_items(pk, request),
    ],
    ids=["distributed_lock", "run_once", "async", "run_once function", "batched"],
)
def test_blank_url_parameter_returns_400(client, serve, settings, view, has_middleware):
    settings.MIDDLEWARE = ["distlock.middleware.LockErrorMiddleware"] * has_middleware
    serve(view, "<pk>/")
    response = client.post("/%20/")
    assert (response.status_code, "secret" in response.text) == (400, False)
    assert not Item.objects.exists()
