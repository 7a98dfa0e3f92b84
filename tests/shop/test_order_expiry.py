import threading
from functools import partial

import pytest
from django.db.models.signals import pre_save
from django.utils import timezone

from scripts.lib.waiting import wait_until
from shop import orders, tasks
from shop.errors import RequestRejectedError
from shop.models import Order
from tests.shop.helpers import (
    create_paid_order,
    create_reserved_order,
    get_balance,
    mark_overdue,
    reload_instance,
    run_concurrently,
)
from tests.support.locks import get_queue_length, hold_in_thread


def get_status_balance_and_stock(order, product):
    return (
        reload_instance(order).status,
        get_balance(order.customer),
        reload_instance(product).stock,
    )


def test_payment_holding_lock_at_expiry_succeeds(alice, padlock, in_thread, monkeypatch):
    order = create_reserved_order(alice, padlock)
    payment_started, resume_payment = threading.Event(), threading.Event()

    def pause_payment(instance, **kwargs):
        if instance.status == "paid":
            payment_started.set()
            resume_payment.wait(30)

    pre_save.connect(pause_payment, Order)
    try:
        payment = in_thread(orders.pay_order, reload_instance(order))
        assert payment_started.wait(30)
        monkeypatch.setattr(timezone, "now", lambda: order.expires_at)
        sweep = in_thread(tasks.lapse_unpaid)
        wait_until(lambda: get_queue_length(order.lock_name) == 1)
    finally:
        resume_payment.set()
        pre_save.disconnect(pause_payment, Order)
    payment.result(30)
    sweep.result(30)
    assert get_status_balance_and_stock(order, padlock) == ("paid", "89.90", 4)


def test_payment_waiting_for_lock_past_expiry_is_rejected(alice, padlock, in_thread):
    order = create_reserved_order(alice, padlock)
    with hold_in_thread(order):
        payment = in_thread(orders.pay_order, reload_instance(order))
        wait_until(lambda: get_queue_length(order.lock_name) == 1)
        mark_overdue(order)
    with pytest.raises(RequestRejectedError, match="run out"):
        payment.result(30)
    tasks.lapse_unpaid()
    assert get_status_balance_and_stock(order, padlock) == ("lapsed", "100.00", 5)


def test_concurrent_expirations_restock_once(alice, padlock):
    order = create_reserved_order(alice, padlock, 2)
    mark_overdue(order)
    run_concurrently(
        *(
            partial(operation, reload_instance(order))
            for operation in (orders.expire_order, orders.pay_order, orders.expire_order)
        )
    )
    assert get_status_balance_and_stock(order, padlock) == ("lapsed", "100.00", 5)


def test_concurrent_payment_and_cancellation_are_mutually_exclusive(alice, padlock):
    order = create_reserved_order(alice, padlock)
    results = run_concurrently(
        *(
            partial(operation, reload_instance(order))
            for operation in (orders.pay_order, orders.cancel_order)
        )
    )
    assert results.count(None) == 1
    assert get_status_balance_and_stock(order, padlock) in [
        ("paid", "89.90", 4),
        ("cancelled", "100.00", 5),
    ]


def test_payment_and_cancellation_are_rejected_after_each_other(alice, padlock):
    orders.cancel_order(cancelled := create_reserved_order(alice, padlock))
    with pytest.raises(RequestRejectedError, match="has been cancelled"):
        orders.pay_order(cancelled)
    with pytest.raises(RequestRejectedError, match="because it is paid"):
        orders.cancel_order(create_paid_order(alice, padlock))
    assert get_status_balance_and_stock(cancelled, padlock) == ("cancelled", "89.90", 4)


def test_sweep_expires_only_overdue_unpaid_orders(alice, padlock):
    overdue, unexpired, paid_order = (
        create_reserved_order(alice, padlock),
        create_reserved_order(alice, padlock),
        create_paid_order(alice, padlock),
    )
    mark_overdue(overdue)
    mark_overdue(paid_order)
    tasks.lapse_unpaid()
    assert [reload_instance(o).status for o in (overdue, unexpired, paid_order)] == [
        "lapsed",
        "reserved",
        "paid",
    ]
    assert reload_instance(padlock).stock == 3


def test_sweep_skips_order_with_busy_lock(alice, padlock, bolt, settings):
    busy, unlocked = create_reserved_order(alice, padlock), create_reserved_order(alice, bolt)
    mark_overdue(busy)
    mark_overdue(unlocked)
    settings.DISTLOCK = {**settings.DISTLOCK, "WAIT": 0}
    with hold_in_thread(padlock):
        tasks.lapse_unpaid()
    assert (reload_instance(busy).status, reload_instance(unlocked).status) == (
        "reserved",
        "lapsed",
    )
