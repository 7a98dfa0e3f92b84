from decimal import Decimal
from functools import partial

from shop import carts
from shop.errors import RequestRejectedError
from shop.models import Order
from tests.shop.helpers import (
    add_to_cart,
    check_out_current_cart,
    create_reserved_order,
    get_cart_contents,
    get_cart_form_data,
    reload_instance,
    run_concurrently,
    submit_form,
)
from tests.support.locks import hold_in_thread


def test_checkout_creates_one_order(client, alice, padlock, bolt):
    submit_form(client, "add_to_cart", padlock.pk, quantity=1)
    submit_form(client, "add_to_cart", padlock.pk, quantity=1)
    assert "$20.80" in submit_form(client, "add_to_cart", bolt.pk, quantity=3).text
    submit_form(client, "check_out", **get_cart_form_data(client))
    assert Order.objects.get().total == Decimal("20.80")
    assert (
        reload_instance(padlock).stock,
        reload_instance(bolt).stock,
        get_cart_contents(alice),
    ) == (3, 2, {})
    assert "cart is empty" in submit_form(client, "check_out", **get_cart_form_data(client)).text
    assert Order.objects.count() == 1


def test_insufficient_stock_of_one_product_rejects_whole_checkout(
    client, alice, bob, padlock, bolt
):
    add_to_cart(alice, padlock, 2)
    add_to_cart(alice, bolt, 3)
    create_reserved_order(bob, bolt, 4)
    assert (
        "Bolt has only 1 left"
        in submit_form(client, "check_out", **get_cart_form_data(client)).text
    )
    assert not Order.objects.filter(customer=alice).exists()
    assert (reload_instance(padlock).stock, get_cart_contents(alice)) == (
        5,
        {"Padlock": 2, "Bolt": 3},
    )


def test_rejected_checkout_lists_each_shortage(client, alice, bob, padlock, bolt):
    add_to_cart(alice, padlock, 6)
    add_to_cart(alice, bolt)
    create_reserved_order(bob, bolt, 5)
    page = submit_form(client, "check_out", **get_cart_form_data(client))
    assert "Padlock has only 5 left. Bolt is sold out." in page.text
    assert get_cart_contents(alice) == {"Padlock": 6, "Bolt": 1}


def test_busy_product_lock_returns_retryable_409(client, alice, padlock, settings):
    add_to_cart(alice, padlock)
    settings.DISTLOCK = {**settings.DISTLOCK, "WAIT": 0}
    with hold_in_thread(padlock):
        response = submit_form(client, "check_out", **get_cart_form_data(client))
    assert (response.status_code, response["Retry-After"]) == (409, "1")


def test_concurrent_checkouts_with_opposite_line_order_create_one_order(alice, bob, padlock, bolt):
    for customer, products in {alice: (padlock, bolt), bob: (bolt, padlock)}.items():
        for product in products:
            add_to_cart(customer, product, 3)
    results = run_concurrently(
        *(partial(check_out_current_cart, customer) for customer in (alice, bob))
    )
    assert {type(result) for result in results} == {Order, RequestRejectedError}
    assert (reload_instance(padlock).stock, reload_instance(bolt).stock) == (2, 2)


def test_concurrent_cart_additions_lose_no_updates(alice, padlock):
    run_concurrently(*[partial(add_to_cart, alice, padlock, 1)] * 5)
    assert get_cart_contents(alice) == {"Padlock": 5}


def test_cart_update_changes_and_removes_lines(client, alice, padlock, bolt):
    add_to_cart(alice, padlock, 1)
    add_to_cart(alice, bolt, 1)
    submit_form(client, "update_cart", **get_cart_form_data(client, {padlock: 4, bolt: 0}))
    assert get_cart_contents(alice) == {"Padlock": 4}


def test_cart_enforces_quantity_and_line_limits(client, alice, padlock, bolt, monkeypatch):
    monkeypatch.setattr(carts, "MAX_LINES", 1)
    add_to_cart(alice, padlock, 99)
    assert "at most 99" in submit_form(client, "add_to_cart", padlock.pk, quantity=1).text
    assert "at most 1 different" in submit_form(client, "add_to_cart", bolt.pk, quantity=1).text
    assert get_cart_contents(alice) == {"Padlock": 99}
