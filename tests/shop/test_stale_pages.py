"""An order is rejected if the submitted prices or cart lines differ from the database."""

import pytest

from shop import carts
from shop.models import Order, Product
from tests.shop.helpers import (
    add_to_cart,
    get_cart_contents,
    get_cart_form_data,
    reload_instance,
    submit_form,
)


@pytest.mark.parametrize(("price", "formatted_price"), [(1300, "$1,300.00"), (1, "$1.00")])
def test_purchase_with_stale_price_is_rejected(client, padlock, price, formatted_price):
    Product.objects.update(price=price)
    page = submit_form(client, "buy", padlock.pk, quantity=2, price="10.10")
    assert f"changed from $10.10 to {formatted_price}" in page.text
    assert (Order.objects.count(), reload_instance(padlock).stock) == (0, 5)

    submit_form(client, "buy", padlock.pk, **{f.name: f.value() for f in page.context["form"]})
    assert Order.objects.get().total == 2 * price


def test_checkout_with_stale_prices_is_rejected(client, alice, padlock, bolt):
    add_to_cart(alice, padlock)
    add_to_cart(alice, bolt)
    form = get_cart_form_data(client)
    Product.objects.update(price=7)
    page = submit_form(client, "check_out", **form)
    assert "Padlock has changed from $10.10" in page.text
    assert "Bolt has changed from $0.20" in page.text
    assert (Order.objects.count(), get_cart_contents(alice)) == (0, {"Padlock": 1, "Bolt": 1})


@pytest.mark.parametrize("new_quantities", [(2, 1), (1, 0)], ids=["more", "removed"])
def test_checkout_with_stale_cart_lines_is_rejected(client, alice, padlock, bolt, new_quantities):
    add_to_cart(alice, padlock)
    add_to_cart(alice, bolt)
    form = get_cart_form_data(client)
    for product, quantity in zip((padlock, bolt), new_quantities, strict=True):
        carts.set_quantity(alice, product, quantity)
    assert "cart has changed" in submit_form(client, "check_out", **form).text
    assert not Order.objects.exists()


def test_cart_update_preserves_concurrent_change_to_other_line(client, alice, padlock, bolt):
    add_to_cart(alice, padlock)
    add_to_cart(alice, bolt)
    form = get_cart_form_data(client, {padlock: 3})
    carts.set_quantity(alice, bolt, 4)
    submit_form(client, "update_cart", **form)
    assert get_cart_contents(alice) == {"Padlock": 3, "Bolt": 4}
