"""`delay_on_commit` sends after the release, so that the task's lock is not busy."""

from unittest.mock import patch

import pytest
from celery import Celery
from django.db import transaction
from django.http import HttpResponse, StreamingHttpResponse
from rest_framework.response import Response

from distlock import Lock, distributed_lock
from distlock.celery import LockedTask
from distlock.celery._broker import CeleryBroker
from tests.support import views
from tests.support.locks import is_held

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@Celery(set_as_current=False).task(base=LockedTask, lock="x", shared=False, lazy=False)
def run_job():
    pass


@pytest.fixture
def is_held_at_send():
    lock_states = []
    with patch.object(CeleryBroker, "publish", lambda *args: lock_states.append(is_held("x"))):
        yield lock_states


@pytest.mark.parametrize("send", [run_job.delay_on_commit, run_job.apply_async_on_commit])
def test_lock_block_sends_after_release(is_held_at_send, send):
    with Lock("x", atomic=True):
        send()
    with transaction.atomic(), Lock("x"), Lock("y"):
        send()
    with Lock("x", atomic=True, using="sqlite"):
        send()
    assert is_held_at_send == [False, False, False]


@pytest.mark.parametrize(
    ("kind", "response"),
    [(views.create_function_view, HttpResponse), (views.create_drf_method_view, Response)],
)
def test_locked_view_sends_after_release(
    client, serve, is_held_at_send, kind, response, atomic_requests
):
    serve(kind(distributed_lock("x"), lambda request: run_job.delay_on_commit() or response()))
    client.post("/")
    assert is_held_at_send == [False]


def test_send_does_not_wait_for_lock_that_outlives_transaction(client, serve, is_held_at_send):
    with Lock("x"):
        with transaction.atomic():
            run_job.delay_on_commit()
        assert is_held_at_send == [True]
    serve(distributed_lock("x")(lambda r: run_job.delay_on_commit() or StreamingHttpResponse("a")))
    response = client.get("/")
    assert is_held_at_send == [True, True]
    response.close()


def test_task_is_sent_after_callback_failure_but_not_after_rollback(is_held_at_send):
    with pytest.raises(ZeroDivisionError), Lock("x", atomic=True):
        run_job.delay_on_commit()
        transaction.on_commit(lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError), Lock("x", atomic=True):
        run_job.delay_on_commit()
        raise ZeroDivisionError
    assert is_held_at_send == [False]
