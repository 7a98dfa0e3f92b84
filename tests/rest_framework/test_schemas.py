"""The headers and statuses in drf-spectacular's schema. It fails if the patched method changes."""

import pytest
from django.urls import path
from drf_spectacular.generators import SchemaGenerator
from drf_spectacular.utils import OpenApiParameter, extend_schema
from drf_spectacular.validation import validate_schema
from rest_framework.decorators import api_view

from distlock import idempotent
from distlock.rest_framework import _schema
from tests.rest_framework import site


@pytest.fixture(autouse=True)
def _use_spectacular(settings):
    settings.REST_FRAMEWORK = {"DEFAULT_SCHEMA_CLASS": "drf_spectacular.openapi.AutoSchema"}
    _schema.install()  # the test settings do not list drf_spectacular


def generate_paths(patterns):
    schema = SchemaGenerator(patterns=patterns).get_schema(public=True)
    validate_schema(schema)
    return schema["paths"]


def summarize_operation(operation):
    headers = [item["name"] for item in operation.get("parameters", ()) if item["in"] == "header"]
    return sorted(headers), sorted(map(int, operation["responses"]))


def test_mixins_declare_headers_and_statuses():
    paths = generate_paths(site.urlpatterns)
    collection, detail = paths["/pk/"], paths["/pk/{id}/"]
    assert summarize_operation(collection["get"]) == ([], [200])
    assert summarize_operation(collection["post"]) == (
        ["Idempotency-Key"],
        [201, 400, 409, 422, 503],
    )
    assert summarize_operation(detail["get"]) == (["If-Match"], [200, 400, 412])
    assert summarize_operation(detail["patch"]) == (["If-Match"], [200, 400, 409, 412, 503])
    assert summarize_operation(paths["/pk/{id}/sell/"]["post"])[0] == [
        "Idempotency-Key",
        "If-Match",
    ]
    assert "ETag" in detail["get"]["responses"]["200"]["headers"]
    assert "description" not in detail["get"]


@pytest.mark.parametrize("parameters", [[], [OpenApiParameter("Idempotency-Key", str, "header")]])
def test_function_view_declares_header_once(parameters):
    @extend_schema(request=None, responses={201: None}, parameters=parameters)
    @api_view(["POST"])
    @idempotent()
    def create_order(request):
        pass

    operation = generate_paths([path("orders", create_order)])["/orders"]["post"]
    assert summarize_operation(operation) == (["Idempotency-Key"], [201, 400, 409, 422, 503])
