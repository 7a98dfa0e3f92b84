from urllib.parse import quote_plus
from uuid import uuid4

from django.test import Client

from shop import carts, wallets
from shop.models import Order
from tests.shop.helpers import (
    add_to_cart,
    create_paid_order,
    create_reserved_order,
    get_balance,
    get_url,
    reload_instance,
    submit_form,
)


def test_other_customers_orders_return_404(client, bob, padlock):
    unpaid_order, paid_order = create_reserved_order(bob, padlock), create_paid_order(bob, padlock)
    assert client.get(get_url("order", unpaid_order.pk)).status_code == 404
    assert submit_form(client, "pay", unpaid_order.pk).status_code == 404
    assert submit_form(client, "cancel", unpaid_order.pk).status_code == 404
    assert client.get(get_url("confirm_cancel", unpaid_order.pk)).status_code == 404
    assert submit_form(client, "refund", paid_order.pk).status_code == 404
    assert "no orders yet" in client.get(get_url("orders")).text
    assert (reload_instance(unpaid_order).status, reload_instance(paid_order).status) == (
        "reserved",
        "paid",
    )


def test_other_customers_cart_and_ledger_are_inaccessible(client, bob, padlock):
    create_paid_order(bob, padlock)
    add_to_cart(bob, padlock, 1)
    assert "Payment" not in client.get(get_url("wallet")).text
    assert "Padlock" not in client.get(get_url("cart")).text
    row = {"product": padlock.pk, "price": 1, "shown": 1, "quantity": 0}
    submit_form(client, "update_cart", **{f"{padlock.pk}-{name}": row[name] for name in row})
    assert carts.get_lines(bob).count() == 1


def test_form_keys_are_scoped_to_customer(client, alice, bob, padlock):
    key = uuid4()
    for customer in (bob, alice):
        client.force_login(customer)
        submit_form(client, "buy", padlock.pk, quantity=1, key=key)
    assert Order.objects.filter(customer=alice).count() == 1
    wallets.top_up_wallet(bob, 1, key)
    submit_form(client, "top_up", amount=1, key=key)
    assert get_balance(alice) == "101.00"


def test_anonymous_requests_redirect_to_login(bob, padlock):
    order, anonymous_client = create_reserved_order(bob, padlock), Client()
    pages = [get_url(view) for view in ("cart", "orders", "wallet", "top_up", "transfer")]
    for page in [*pages, get_url("order", order.pk), get_url("confirm_refund", order.pk)]:
        assert anonymous_client.get(page).url == f"/sign-in/?reason=page&next={quote_plus(page)}"
    actions = [get_url("buy", padlock.pk), get_url("add_to_cart", padlock.pk), get_url("check_out")]
    actions += [get_url(view, order.pk) for view in ("pay", "cancel", "refund")]
    for action in [*actions, get_url("update_cart"), get_url("remove_from_cart")]:
        assert anonymous_client.post(action).url == "/sign-in/?reason=form&next="
        assert anonymous_client.get(action).status_code == 405
