"""Views that charge an order and send its fulfilment task. Neither step is idempotent."""

import asyncio
import os
import secrets
import time
from functools import partial
from typing import Any

from asgiref.sync import sync_to_async
from celery import Celery
from django.db import transaction
from django.db.models import F
from django.http import HttpRequest, HttpResponse
from django.urls import path

from distlock import idempotent
from distlock.celery import LockedTask

# Lazy, because Celery workers import this module before django.setup().
lazy from scripts.faults.site.models import Counter

#: Seconds of sleep inside each transaction, to widen the window for faults.
WORK_DURATION = 0.02

app = Celery("checkout", broker=os.environ["CHAOS_BROKER_URL"])
app.conf.update(task_ignore_result=True, worker_lost_wait=0.1, worker_enable_remote_control=False)
if app.conf.broker_url.startswith("redis"):
    app.conf.broker_transport_options = {"visibility_timeout": 1, "unacked_mutex_expire": 1}


def increment_counter(pk: int) -> None:
    """Increment counter `pk`. For order n, `pk` is 2n for charges and 2n + 1 for fulfilments."""
    Counter.objects.filter(pk=pk).update(value=F("value") + 1)


@app.task(
    name="fulfil",
    base=LockedTask,
    lock="fulfil:{order_id}",
    lock_once=True,
    acks_late=True,
    reject_on_worker_lost=True,
)
def fulfil_order(order_id: int) -> None:
    increment_counter(2 * order_id + 1)
    time.sleep(WORK_DURATION)


def charge_order(order_id: int) -> None:
    increment_counter(2 * order_id)
    task: Any = fulfil_order
    if os.environ["CHAOS_SENDER"] == "outbox":
        task.delay_on_commit(order_id)
    else:
        transaction.on_commit(partial(task.delay, order_id), robust=True)


@idempotent()
def handle_checkout(request: HttpRequest, order_id: int) -> HttpResponse:
    charge_order(order_id)
    time.sleep(WORK_DURATION)
    return HttpResponse(secrets.token_hex(8), status=201)


@idempotent()
async def ahandle_checkout(request: HttpRequest, order_id: int) -> HttpResponse:
    await sync_to_async(charge_order)(order_id)
    await asyncio.sleep(WORK_DURATION)
    return HttpResponse(secrets.token_hex(8), status=201)


urlpatterns = [
    path("sync/<int:order_id>", handle_checkout),
    path("async/<int:order_id>", ahandle_checkout),
]
