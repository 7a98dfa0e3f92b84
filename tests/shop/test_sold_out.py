import time
from functools import partial

import pytest
from django.core.cache import cache
from django.test import Client

from scripts.lib.servers import RedisServer
from shop import catalogue, orders, stock, tasks
from shop.models import Order
from tests.shop.helpers import (
    clone_client,
    create_paid_order,
    create_reserved_order,
    get_cart_contents,
    get_url,
    mark_overdue,
    reload_instance,
    run_concurrently,
    submit_form,
)
from tests.support.locks import hold_in_thread


def test_concurrent_purchases_sell_exactly_the_stock(client, padlock):
    run_concurrently(
        *(
            partial(submit_form, clone_client(client), "buy", padlock.pk, quantity=1)
            for _ in range(12)
        )
    )
    assert (Order.objects.count(), reload_instance(padlock).stock) == (5, 0)


def test_sold_out_rejection_does_not_acquire_lock(client, bob, padlock):
    create_reserved_order(bob, padlock, 5)
    with hold_in_thread(padlock):
        assert "this is sold out" in submit_form(client, "buy", padlock.pk, quantity=1).text


def test_sold_out_product_cannot_be_added_to_cart(client, alice, bob, padlock):
    create_reserved_order(bob, padlock, 5)
    assert "Padlock is sold out" in submit_form(client, "add_to_cart", padlock.pk, quantity=1).text
    assert get_cart_contents(alice) == {}


def test_excessive_quantity_does_not_set_sold_out_flag(client, padlock):
    assert "only 5 left" in submit_form(client, "buy", padlock.pk, quantity=6).text
    submit_form(client, "buy", padlock.pk, quantity=5)
    assert reload_instance(padlock).stock == 0


def refund_order(order, padlock):
    orders.pay_order(order)
    orders.refund_order(order)


def expire_order(order, padlock):
    mark_overdue(order)
    tasks.lapse_unpaid()


def cancel_order(order, padlock):
    orders.cancel_order(order)


def add_stock(order, padlock):
    stock.add_stock(padlock, 5)


@pytest.mark.parametrize("restock", [refund_order, expire_order, cancel_order, add_stock])
def test_restock_clears_sold_out_flag_immediately(client, alice, bob, padlock, restock):
    order = create_reserved_order(bob, padlock, 5)
    submit_form(client, "buy", padlock.pk, quantity=1)
    assert stock.is_sold_out(padlock.pk)

    restock(order, padlock)

    submit_form(client, "buy", padlock.pk, quantity=1)
    assert Order.objects.filter(customer=alice).count() == 1
    assert reload_instance(padlock).stock == 4


def test_clearing_cache_does_not_oversell(client, bob, padlock):
    create_reserved_order(bob, padlock, 5)
    submit_form(client, "buy", padlock.pk, quantity=1)
    cache.clear()
    assert "sold out" in submit_form(client, "buy", padlock.pk, quantity=1).text
    assert Order.objects.count() == 1


def test_purchase_returns_503_during_redis_outage(client, padlock, settings):
    with RedisServer() as redis:
        settings.DISTLOCK = {"URL": redis.get_url(), "WAIT": 0}
        redis.stop()
        response = submit_form(client, "buy", padlock.pk, quantity=1)
    assert response.status_code == 503
    assert reload_instance(padlock).stock == 5


def test_concurrent_product_page_requests_run_one_query(alice, padlock, monkeypatch):
    create_paid_order(alice, padlock, 2)
    monkeypatch.setattr(catalogue, "CACHE_TTL_SECONDS", 60)
    queries = []
    load_product = catalogue.get_object_or_404

    def load_product_slowly(*args, **kwargs):
        queries.append(1)
        time.sleep(0.05)
        return load_product(*args, **kwargs)

    monkeypatch.setattr(catalogue, "get_object_or_404", load_product_slowly)
    pages = run_concurrently(
        *(partial(Client().get, get_url("product", padlock.pk)) for _ in range(10))
    )
    assert len(queries) == 1
    assert all("3 in stock" in page.text and "2 sold" in page.text for page in pages)
