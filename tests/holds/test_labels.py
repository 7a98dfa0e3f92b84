"""A plain `Lock` is labelled with the current view or task, without configuration."""

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from celery import Celery
from django.http import HttpResponse

from distlock import Lock
from distlock._holds import work_units
from tests.support.locks import find_lock

app = Celery(set_as_current=False)


def get_label():
    with Lock("job", using=None):
        return find_lock("job").holders[0].label


@app.task(name="reports.export")
def export_report():
    return get_label()


def handle_request(request):
    return HttpResponse(f"{export_report.apply().get()} {get_label()}")


async def ahandle_request(request):
    return await sync_to_async(handle_request)(request)


@pytest.mark.parametrize("function", [handle_request, ahandle_request])
@pytest.mark.parametrize("server", ["wsgi", "asgi"])
def test_label_is_the_innermost_view_or_task_and_is_reset_on_exit(
    function, server, serve, client, async_client
):
    work_units.install()  # a worker imports Celery before `django.setup()`
    serve(function)
    send_get = client.get if server == "wsgi" else async_to_sync(async_client.get)
    assert send_get("/").text == f"reports.export {__name__}.{function.__name__}"
    assert get_label() == ""
