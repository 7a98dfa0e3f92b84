"""DRF authenticates the user and converts exceptions to responses inside its `dispatch()`."""

import base64

import pytest
from django.core.exceptions import ImproperlyConfigured
from rest_framework.decorators import api_view
from rest_framework.exceptions import ValidationError
from rest_framework.response import Response
from rest_framework.views import APIView

from distlock import distributed_lock
from tests.support import views
from tests.support.locks import is_held
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)


def decorate_above_api_view(lock, handler):
    return lock(api_view(["POST"])(handler))


def decorate_drf_dispatch(lock, handler):
    return views.create_dispatch_view(lock, handler, APIView)


INSIDE_DISPATCH = [
    views.create_drf_function_view,
    views.create_drf_method_view,
    views.create_drf_viewset,
]
OUTSIDE_DISPATCH = [decorate_above_api_view, decorate_drf_dispatch]


@pytest.mark.parametrize("view_factory", INSIDE_DISPATCH)
def test_lock_name_uses_drf_authenticated_user(client, serve, admin_user, view_factory):
    def handle_request(request):
        return Response(is_held(f"cart:{admin_user.pk}"))

    serve(view_factory(distributed_lock("cart:{request.user.pk}"), handle_request))
    credentials = base64.b64encode(b"admin:password").decode()
    assert client.post("/", headers={"Authorization": f"Basic {credentials}"}).json() is True


@pytest.mark.parametrize("view_factory", OUTSIDE_DISPATCH)
def test_user_in_lock_name_before_drf_authentication_is_rejected(admin_client, serve, view_factory):
    serve(view_factory(distributed_lock("cart:{request.user.pk}"), lambda request: Response()))
    with pytest.raises(ImproperlyConfigured, match="below @api_view"):
        admin_client.post("/")


@pytest.mark.parametrize("view_factory", INSIDE_DISPATCH + OUTSIDE_DISPATCH)
def test_validation_error_returns_400_and_rolls_back(client, serve, view_factory, atomic_requests):
    def handle_request(request):
        Item.objects.create()
        raise ValidationError("No.")

    serve(view_factory(distributed_lock("x"), handle_request))
    response = client.post("/")
    assert (response.status_code, response.json()) == (400, ["No."])
    assert not Item.objects.exists()
    assert not is_held("x")


def test_lock_name_uses_parsed_request_body(client, serve):
    lock = distributed_lock("{request.data[sku]}")
    serve(views.create_drf_method_view(lock, lambda request: Response(is_held("x"))))
    assert client.post("/", {"sku": "x"}, content_type="application/json").json() is True


@pytest.mark.parametrize("view_factory", INSIDE_DISPATCH + OUTSIDE_DISPATCH)
def test_lazy_response_data_is_evaluated_under_lock(client, serve, view_factory):
    def handle_request(request):
        return Response({"held": (is_held(name) for name in ["x"])})

    serve(view_factory(distributed_lock("x"), handle_request))
    assert client.post("/").json() == {"held": [True]}
