"""Template responses render, and streaming responses iterate, after the view has returned."""

import asyncio
import time

import pytest
from asgiref.sync import async_to_sync
from django.http import HttpResponse, StreamingHttpResponse
from django.template import engines
from django.template.response import TemplateResponse
from django.views.decorators.cache import cache_page

from distlock import Lock, LockLost, distributed_lock
from scripts.lib.waiting import wait_until
from tests.support import views
from tests.support.locks import is_held, revoke_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)

parametrize_sync_views = pytest.mark.parametrize(
    "view_factory",
    [views.create_function_view, views.create_method_view, views.create_drf_method_view],
)


def create_template_view(value):
    template = engines["django"].from_string("{{ value }}")
    return lambda request: TemplateResponse(request, template, {"value": value})


def create_streaming_view(generate_chunks):
    return lambda request: StreamingHttpResponse(generate_chunks())


def stream_lock_status():
    yield f"{is_held('x')} "
    yield f"{is_held('x')}"


@pytest.mark.parametrize("view_factory", views.SYNC + views.ASYNC)
def test_template_is_rendered_under_lock(client, serve, view_factory):
    serve(view_factory(distributed_lock("x"), create_template_view(lambda: is_held("x"))))
    assert client.post("/").text == "True"
    assert not is_held("x")


@parametrize_sync_views
def test_template_error_releases_lock(client, serve, view_factory):
    serve(view_factory(distributed_lock("x"), create_template_view(lambda: 1 / 0)))
    with pytest.raises(ZeroDivisionError):
        client.post("/")
    assert not is_held("x")


@parametrize_sync_views
def test_stream_is_consumed_under_lock(client, serve, view_factory, atomic_requests):
    serve(view_factory(distributed_lock("x"), create_streaming_view(stream_lock_status)))
    assert client.post("/").getvalue() == b"True True"
    assert not is_held("x")


@parametrize_sync_views
@pytest.mark.parametrize("chunks_read", [0, 1])
def test_client_disconnect_releases_lock(client, serve, view_factory, chunks_read):
    serve(view_factory(distributed_lock("x"), create_streaming_view(stream_lock_status)))
    response = client.post("/")
    if chunks_read:
        next(response.streaming_content)
    assert is_held("x")
    response.close()
    assert not is_held("x")


def test_stream_error_releases_lock(client, serve):
    def generate_chunks():
        yield "first"
        raise ZeroDivisionError

    serve(distributed_lock("x")(create_streaming_view(generate_chunks)))
    with pytest.raises(ZeroDivisionError):
        client.get("/").getvalue()
    assert not is_held("x")


def test_stream_can_reenter_its_lock(client, serve):
    def generate_chunks():
        with Lock("x", wait=0):
            yield "inside"

    serve(distributed_lock("x")(create_streaming_view(generate_chunks)))
    assert client.get("/").getvalue() == b"inside"
    assert not is_held("x")


def test_stream_query_after_lock_loss_raises_lock_lost(client, serve):
    def generate_chunks():
        yield "first"
        revoke_lock("x")
        Item.objects.create()

    serve(distributed_lock("x")(create_streaming_view(generate_chunks)))
    with pytest.raises(LockLost):
        client.get("/").getvalue()
    assert not Item.objects.exists()


def test_view_writes_stay_committed_after_disconnect(client, serve):
    def handle_request(request):
        Item.objects.create()
        return StreamingHttpResponse(stream_lock_status())

    serve(distributed_lock("x")(handle_request))
    client.get("/").close()
    assert Item.objects.exists()


@pytest.mark.parametrize("view_factory", [views.create_function_view, *views.ASYNC])
def test_async_stream_is_consumed_under_lock(async_client, serve, view_factory):
    async def generate_chunks():
        for chunk in stream_lock_status():
            yield chunk

    async def read_response():
        response = await async_client.post("/")
        return [chunk async for chunk in response.streaming_content]

    serve(view_factory(distributed_lock("x"), create_streaming_view(generate_chunks)))
    assert async_to_sync(read_response)() == [b"True ", b"True"]
    wait_until(lambda: not is_held("x"), timeout=5)


class TemplateContextMiddleware:
    def __init__(self, get_response):
        self.get_response = get_response

    def __call__(self, request):
        response = self.get_response(request)
        response["Held-Afterwards"] = is_held("x")
        return response

    def process_template_response(self, request, response):
        response.context_data["value"] = f"from middleware {is_held('x')}"
        return response


@pytest.mark.parametrize("view_factory", views.SYNC + views.ASYNC)
def test_template_middleware_runs_before_rendering(client, serve, settings, view_factory):
    settings.MIDDLEWARE = [f"{__name__}.TemplateContextMiddleware"]
    serve(view_factory(distributed_lock("x"), create_template_view("from the view")))
    response = client.post("/")
    assert (response.text, response["Held-Afterwards"]) == ("from middleware True", "False")


def test_outer_decorator_can_modify_and_cache_template_response(client, serve):
    def override_context(request):
        response = distributed_lock("x")(create_template_view("from the view"))(request)
        response.context_data["value"] = next(numbers)
        return response

    numbers = iter(range(2))
    serve(cache_page(60)(override_context))
    assert [client.get("/").text, client.get("/").text] == ["0", "0"]


def test_template_query_after_lock_loss_returns_503(client, serve):
    serve(
        distributed_lock("x")(
            create_template_view(lambda: revoke_lock("x") or Item.objects.create())
        )
    )
    assert client.get("/").status_code == 503
    assert not Item.objects.exists()


def create_not_modified_middleware(get_response):
    def process_request(request):
        request.discarded_response = get_response(request)  # prevents garbage collection
        return HttpResponse(status=304)

    return process_request


@pytest.mark.parametrize(
    "view_factory",
    [views.create_function_view, views.create_drf_method_view, views.create_async_function_view],
)
def test_discarded_stream_releases_lock_at_request_end(client, serve, settings, view_factory):
    settings.MIDDLEWARE = [f"{__name__}.create_not_modified_middleware"]
    serve(view_factory(distributed_lock("x"), create_streaming_view(stream_lock_status)))
    response = client.post("/")
    assert (response.status_code, is_held("x")) == (304, False)


def test_unrendered_template_releases_lock_at_request_end(client, serve):
    serve(create_not_modified_middleware(distributed_lock("x")(create_template_view("unused"))))
    response = client.post("/")
    assert (response.status_code, is_held("x")) == (304, False)


def test_request_cancellation_after_view_releases_lock(rf):
    responses = []

    async def handle_and_cancel():
        locked_view = views.create_async_function_view(
            distributed_lock("x"), create_template_view("unused")
        )
        responses.append(await locked_view(rf.get("/")))
        asyncio.current_task().cancel()
        await asyncio.sleep(30)

    async def main():
        await asyncio.wait([asyncio.create_task(handle_and_cancel())])

    asyncio.run(main())
    wait_until(lambda: not is_held("x"), timeout=10)
    assert responses


def test_stream_unread_for_one_lease_loses_lock(client, serve):
    serve(distributed_lock("x", lease=0.5)(create_streaming_view(lambda: iter("abc"))))
    chunks = client.get("/").streaming_content
    next(chunks)
    wait_until(lambda: not is_held("x"), timeout=10)
    with pytest.raises(LockLost, match="no progress"):
        next(chunks)


def test_slowly_consumed_stream_keeps_lock(client, serve):
    def generate_chunks():
        time.sleep(2)  # time inside the generator does not count as a stall
        yield from "abcdefgh"

    serve(distributed_lock("x", lease=1)(create_streaming_view(generate_chunks)))
    for _ in client.get("/").streaming_content:
        time.sleep(0.25)
        assert is_held("x")
