"""`@idempotent` fingerprints the request content without consuming the body stream."""

import tracemalloc
from hashlib import sha256

import pytest
from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.core.files.uploadedfile import SimpleUploadedFile
from django.http import HttpResponse
from django.test.client import encode_multipart
from rest_framework.parsers import FileUploadParser
from rest_framework.views import APIView

from distlock import idempotent
from tests.support import views

pytestmark = pytest.mark.django_db(transaction=True)

JSON, FORM = "application/json", "application/x-www-form-urlencoded"
HEADERS = {"Idempotency-Key": "k"}


def hash_stream(request):
    digest = sha256()
    while chunk := request.read(65536):
        digest.update(chunk)
    return HttpResponse(digest.hexdigest())


@pytest.mark.parametrize("view_factory", [views.create_function_view, views.create_drf_method_view])
@pytest.mark.parametrize(
    ("media_type", "original", "equivalent", "different"),
    [
        (JSON, '{"a":[1,2],"b":"é"}', '{ "b": "\\u00e9", "a": [1, 2] }', '{"a":[2,1],"b":"é"}'),
        ("application/vnd.api+json", "[10]", "[1.0e1]", '["10"]'),
        (JSON, "1", " 1", "true"),
        (JSON, f"0.{'1' * 40}", f"0.{'1' * 40}0", f"0.{'1' * 41}"),
        (JSON, "{malformed", "{malformed", "{ malformed"),
        (JSON, "1e99999999999999999999", "1e99999999999999999999", "1"),
        (FORM, "a=1&b=x+y&a=2", "b=x%20y&a=1&a=2", "a=2&b=x+y&a=1"),
        (FORM, "a=%FF&b=", "b=&a=%ff", "a=%FE&b="),
        ("text/plain", "a b", "a b", "a  b"),
    ],
)
def test_only_equivalent_content_is_replayed(
    client, serve, view_factory, media_type, original, equivalent, different
):
    serve(view_factory(idempotent(), hash_stream))
    first, retry, other = [
        client.post("/", body, media_type, headers=HEADERS)
        for body in (original, equivalent, different)
    ]
    assert first.text == retry.text == sha256(original.encode()).hexdigest()
    assert other.status_code == 422


def test_fingerprint_ignores_query_parameter_order(client, serve):
    serve(idempotent()(hash_stream))
    paths = ["/?a=1&b=2", "/?b=2&a=1", "/?a=2&b=1"]
    assert [client.post(path, "", JSON, headers=HEADERS).status_code for path in paths] == [
        200,
        200,
        422,
    ]


@pytest.mark.parametrize("method", ["POST", "PUT"])
@pytest.mark.parametrize("memory_limit", [None, 200])
def test_fingerprint_ignores_multipart_field_order(client, serve, settings, method, memory_limit):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = memory_limit
    serve(idempotent()(hash_stream))

    def send_form(boundary, content, step):
        fields = [("a", "1"), ("file", SimpleUploadedFile("f", content * 300))]
        body = encode_multipart(boundary, dict(fields[::step]))
        media_type = f"multipart/form-data; boundary={boundary}"
        return client.generic(method, "/", body, media_type, headers=HEADERS).status_code

    statuses = send_form("one", b"x", 1), send_form("two", b"x", -1), send_form("one", b"y", 1)
    assert statuses == (200, 200, 422)


@pytest.mark.parametrize("media_type", ["application/octet-stream", JSON])
@pytest.mark.parametrize("is_asgi", [False, True])
def test_body_over_memory_limit_is_streamed(
    client, async_client, serve, settings, media_type, is_asgi
):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE = 1000
    serve(idempotent()(hash_stream))
    post, body = async_to_sync(async_client.post) if is_asgi else client.post, b"x" * 200_000
    first, retry, other = [
        post("/", data, media_type, headers=HEADERS) for data in (body, body, body + b"y")
    ]
    assert first.text == retry.text == sha256(body).hexdigest()
    assert other.status_code == 422


def test_streamed_body_is_not_buffered_in_memory(rf, settings):
    settings.DATA_UPLOAD_MAX_MEMORY_SIZE, settings.FILE_UPLOAD_MAX_MEMORY_SIZE = None, 1000
    request = rf.put("/", b"x" * 8_000_000, headers=HEADERS)
    tracemalloc.start()
    try:
        idempotent()(hash_stream)(request)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()
        request.close()


def test_upload_parsed_by_drf_is_fingerprinted_by_content(client, serve):
    class UploadView(APIView):
        parser_classes = [FileUploadParser]

        def check_permissions(self, request):
            assert request.data

    serve(views.create_method_view(idempotent(), lambda request: HttpResponse(), UploadView))
    headers = HEADERS | {"Content-Disposition": "attachment; filename=f"}
    responses = [client.post("/", body, "text/csv", headers=headers) for body in "aab"]
    assert [response.status_code for response in responses] == [200, 200, 422]


def test_consumed_stream_raises_with_hint(client, serve):
    serve(lambda request: request.read() and idempotent()(hash_stream)(request))
    with pytest.raises(ImproperlyConfigured, match=r"request\.body"):
        client.post("/", "a", "text/plain", headers=HEADERS)
