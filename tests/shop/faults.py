"""Celery worker fault: SIGKILL between booking and commit, if the order's pk ends in 00."""

import os
import signal

from celery.signals import task_received
from django.conf import settings
from redis import Redis

from shop import carrier
from shop.models import Parcel

original_book_parcel = carrier.book_parcel
broker = Redis.from_url(settings.CELERY_BROKER_URL)


def book_parcel_then_crash(*, reference, idempotency_key):
    is_first_request = not Parcel.objects.filter(reference=reference).exists()
    tracking_number = original_book_parcel(reference=reference, idempotency_key=idempotency_key)
    if is_first_request and reference.endswith("00"):
        os.kill(os.getpid(), signal.SIGKILL)
    return tracking_number


carrier.book_parcel = book_parcel_then_crash


@task_received.connect
def record_received_task(request, **kwargs):
    broker.sadd("received", request.id)
