import os
import subprocess
import sys
from unittest.mock import Mock, patch
from uuid import uuid4

import pytest
from django.utils import timezone

from distlock._tasks.claims import list_claims
from distlock._tasks.outbox.broker import BrokerUnavailable
from distlock.celery._broker import CeleryBroker
from distlock.models import OutboxMessage
from scripts.lib.waiting import wait_until
from scripts.sale import site
from shop import carrier, orders, tasks
from shop.errors import RequestRejectedError
from shop.models import Order, Parcel
from tests.shop.helpers import (
    create_paid_order,
    create_reserved_order,
    get_balance,
    mark_overdue,
    reload_instance,
)

ORDER_COUNT = 40
PROCESS_COUNT = 2


def test_repeated_task_sends_no_second_carrier_request(alice, padlock):
    order = create_paid_order(alice, padlock)
    tasks.fulfil(order.pk)
    tasks.fulfil(order.pk)
    parcel = Parcel.objects.get()
    assert (parcel.requests, reload_instance(order).tracking_number) == (1, str(parcel))


def test_retry_after_carrier_timeout_reuses_parcel(alice, padlock, monkeypatch):
    order = create_paid_order(alice, padlock)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(carrier, "time", Mock(sleep=Mock(side_effect=TimeoutError)))
        tasks.fulfil(order.pk)
    tasks.fulfil(order.pk)
    assert [(p.requests, str(p)) for p in Parcel.objects.all()] == [
        (2, reload_instance(order).tracking_number)
    ]


def test_unpaid_and_refunded_orders_are_not_shipped(alice, padlock):
    refunded = create_paid_order(alice, padlock)
    orders.refund_order(refunded)
    for order in (refunded, create_reserved_order(alice, padlock)):
        tasks.fulfil(order.pk)
    assert not Parcel.objects.exists()


def test_refund_is_rejected_while_status_is_shipping(alice, padlock, monkeypatch):
    order = create_paid_order(alice, padlock)
    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(carrier, "book_parcel", Mock(side_effect=TimeoutError))
        tasks.fulfil(order.pk)
    with pytest.raises(RequestRejectedError, match="while it is shipping"):
        orders.refund_order(order)
    tasks.fulfil(order.pk)
    orders.refund_order(order)
    assert (get_balance(alice), reload_instance(padlock).stock) == ("100.00", 5)


def test_payment_commits_during_broker_outage(alice, padlock, site_env, tmp_path):
    """Beat and a worker then fulfil the paid order from the outbox, and expire an overdue order."""
    order, overdue = create_reserved_order(alice, padlock), create_reserved_order(alice, padlock)
    mark_overdue(overdue)
    with patch.object(CeleryBroker, "publish", side_effect=BrokerUnavailable):
        orders.pay_order(order)
    assert OutboxMessage.objects.get().task_name == "shop.tasks.fulfil"
    beat = site.create_celery_process("beat", f"--schedule={tmp_path / 'schedule'}", env=site_env)
    with site.create_worker("one", 1, site_env) as worker, beat:
        wait_until(lambda: reload_instance(order).status == "fulfilled", 60)
        wait_until(lambda: reload_instance(overdue).status == "lapsed")
        worker.kill()
        beat.kill()
    assert reload_instance(padlock).stock == 4


def enqueue_all_orders(site_env, duplicate_count):
    """Call `delay()` for each order, and publish `duplicate_count` messages that bypass its claim.

    Every fifth order's duplicates follow it immediately, to run concurrently. The rest come last.
    """
    script = f"""
from shop.models import Order
from shop.tasks import fulfil

def publish_duplicates(pk):
    for _ in range({duplicate_count}):
        fulfil.app.send_task(fulfil.name, [pk])

pks = sorted(Order.objects.values_list("pk", flat=True))
for pk in pks:
    fulfil.delay(pk)
    if pk % 5 == 0:
        publish_duplicates(pk)
for pk in pks:
    if pk % 5 != 0:
        publish_duplicates(pk)
"""
    command = [sys.executable, "-c", f"import django; django.setup(){script}"]
    subprocess.run(command, env=os.environ | site_env, check=True)


@pytest.mark.postgres
@pytest.mark.slow
def test_duplicate_deliveries_and_worker_kills_book_one_parcel_per_order(
    alice, site_env, redis_server
):
    Order.objects.bulk_create(
        Order(pk, customer=alice, key=uuid4(), status="paid", total=1, expires_at=timezone.now())
        # `tests.shop.faults` kills the worker after it books pks 100 and 200.
        for pk in [100, 200, *range(201, 199 + ORDER_COUNT)]
    )
    fulfilled = Order.objects.filter(status="fulfilled")
    workers = [site.create_worker(name, PROCESS_COUNT, site_env) for name in ("one", "two")]
    for worker in workers:
        worker.command.append("--include=tests.shop.faults")

    with redis_server.create_client() as broker:
        enqueue_all_orders(site_env, duplicate_count=2)
        assert broker.llen("celery") == 3 * ORDER_COUNT
        with workers[0], workers[1]:
            for worker, threshold in zip(
                workers, (ORDER_COUNT // 4, ORDER_COUNT // 2), strict=True
            ):
                wait_until(lambda threshold=threshold: fulfilled.count() >= threshold, 120)
                worker.kill()
                worker.start()
            wait_until(lambda: fulfilled.count() == ORDER_COUNT, 120)
            wait_until(lambda: not broker.exists("celery", "unacked"), 120)
            wait_until(
                lambda: not any(broker.sismember("received", c.task_id) for c in list_claims()),
                description="the claims of all received messages to be released",
            )
            for worker in workers:
                worker.kill()

        # The Redis broker loses a message that is in transit when its worker is killed. That
        # message's claim is never released, and expires after `lock_unique_ttl`.
        lost_message_count = len(list_claims())
        assert lost_message_count <= len(workers)
        enqueue_all_orders(site_env, duplicate_count=0)
        assert broker.llen("celery") == ORDER_COUNT - lost_message_count

    parcels = list(Parcel.objects.all())
    assert sorted((parcel.reference, str(parcel)) for parcel in parcels) == sorted(
        (str(order), order.tracking_number) for order in fulfilled
    )
    # A carrier request is repeated only if a process was killed before it committed the response.
    retried = {parcel.reference for parcel in parcels if parcel.requests > 1}
    killed_after_booking = {str(order) for order in fulfilled if order.pk % 100 == 0}
    assert killed_after_booking <= retried
    assert len(retried - killed_after_booking) <= len(workers) * PROCESS_COUNT
