"""Each test fails if Celery or kombu changes a target of `distlock._patches.celery`."""

import inspect
import subprocess
import sys
from unittest.mock import Mock, patch

import pydantic
import pytest
from celery import signals
from celery.app.control import Control
from celery.worker.control import Panel
from celery.worker.request import Request
from kombu import Exchange, Queue

from distlock._patches.celery import (
    clear_binding_cache,
    create_argument_converter,
    expose_content_type,
    patch_revoke,
)


@pytest.fixture
def revoked_ids(monkeypatch):
    monkeypatch.setattr(Control, "revoke", inspect.unwrap(Control.revoke))
    monkeypatch.setitem(Panel.data, "revoke", inspect.unwrap(Panel.data["revoke"]))
    patch_revoke((task_ids := []).extend)
    return task_ids


def test_revoke_targets_have_task_id_as_second_parameter():
    for target in (Control.revoke, Panel.data["revoke"]):
        assert list(inspect.signature(target).parameters)[1] == "task_id"


def test_client_revocation_calls_callback(local_app, revoked_ids):
    local_app.AsyncResult("a").revoke()
    local_app.control.revoke(task_id=["b", "c"])
    assert revoked_ids == ["a", "b", "c"]


def test_worker_revoke_command_calls_callback_before_task_revoked_signal(revoked_ids):
    with patch.object(signals.task_revoked, "send") as send_signal:
        Panel.data["revoke"](Mock(), task_id="scheduled")
    assert (revoked_ids, send_signal.called) == (["scheduled"], False)


def test_request_properties_have_content_type_only_after_patch(define_task, local_app, drain_queue):
    task = define_task()
    task.delay(7)
    request = Request(*drain_queue(), app=local_app, task=task)
    assert "content_type" not in request.request_dict["properties"]
    expose_content_type(request)
    assert request.request_dict["properties"]["content_type"] == "application/json"


def test_kombu_rebinds_queue_only_after_cache_is_cleared(local_app):
    with local_app.connection() as connection:
        channel = connection.default_channel
        bound_queue = Queue(local_app.main, Exchange(local_app.main, "topic"), "key")(channel)
        bound_queue.declare()
        with patch.object(channel, "_queue_bind") as bind_queue:
            bound_queue.declare()
            assert not bind_queue.called
            clear_binding_cache(channel, bound_queue.name)
            bound_queue.declare()
            assert bind_queue.called


@pytest.mark.parametrize("uses_pydantic", [True, False])
def test_argument_converter_exists_only_for_pydantic_task(define_task, uses_pydantic):
    class Order(pydantic.BaseModel):
        id: int

    def ship_order(order: Order): ...

    task = define_task(ship_order, base=None, pydantic=uses_pydantic)
    convert_arguments = create_argument_converter(task, task.run)
    if uses_pydantic:
        assert convert_arguments({"id": "7"}) == ((Order(id=7),), {})
    else:
        assert convert_arguments is None


def test_distlock_and_task_policy_do_not_import_celery():
    code = """
import django, pkgutil, sys
django.setup()
import distlock._tasks
for module in pkgutil.walk_packages(distlock._tasks.__path__, "distlock._tasks."):
    __import__(module.name)
assert "distlock._tasks.runs" in sys.modules
assert not {"celery", "kombu", "billiard"} & sys.modules.keys()
"""
    setup = "from django.conf import settings; settings.configure(INSTALLED_APPS=['distlock'])"
    subprocess.run([sys.executable, "-c", setup + code], check=True)
