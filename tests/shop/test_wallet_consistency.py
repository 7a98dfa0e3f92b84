from decimal import Decimal
from functools import partial
from uuid import uuid4

import pytest

from scripts.sale import audit
from shop import orders, wallets
from shop.errors import RequestRejectedError
from shop.models import Product
from tests.shop.helpers import (
    create_paid_order,
    create_reserved_order,
    get_balance,
    reload_instance,
    run_concurrently,
    submit_form,
)


def test_opposite_transfers_do_not_deadlock_or_lose_updates(alice, bob):
    def create_transfer_call(sender, recipient, amount):
        return lambda: wallets.transfer_funds(sender, recipient, Decimal(amount), uuid4())

    assert (
        run_concurrently(
            *[create_transfer_call(alice, bob, "0.10"), create_transfer_call(bob, alice, "0.30")]
            * 4
        )
        == [None] * 8
    )
    assert (get_balance(alice), get_balance(bob)) == ("100.80", "99.20")
    assert audit.find_unbalanced_wallets() == []


def test_concurrent_debits_cannot_overdraw_wallet(alice, bob):
    product = Product.objects.create(name="Safe", price=60, stock=2)
    results = run_concurrently(
        partial(orders.pay_order, create_reserved_order(alice, product)),
        partial(orders.pay_order, create_reserved_order(alice, product)),
        partial(wallets.transfer_funds, alice, bob, Decimal(60), uuid4()),
    )
    assert results.count(None) == 1
    assert get_balance(alice) == "40.00"
    assert audit.find_unbalanced_wallets() == []


def test_concurrent_payments_and_refunds_keep_ledger_consistent(alice, padlock, bolt):
    refunds = [partial(orders.refund_order, create_paid_order(alice, padlock)) for _ in range(3)]
    payments = [partial(orders.pay_order, create_reserved_order(alice, bolt)) for _ in range(3)]
    assert run_concurrently(*refunds, *payments) == [None] * 6
    assert (get_balance(alice), reload_instance(padlock).stock) == ("99.40", 5)
    assert audit.find_unbalanced_wallets() == []


def test_payment_with_insufficient_balance_is_rejected(client, alice, enqueue_mock):
    order = create_reserved_order(alice, Product.objects.create(name="Safe", price=101, stock=1))
    assert "takes $101.00, and your wallet has $100.00" in submit_form(client, "pay", order.pk).text
    assert (reload_instance(order).status, get_balance(alice)) == ("reserved", "100.00")
    enqueue_mock.assert_not_called()


def test_refund_credits_original_price(alice, padlock):
    order = create_paid_order(alice, padlock)
    Product.objects.update(price=99)
    orders.refund_order(order)
    with pytest.raises(RequestRejectedError, match="has been refunded"):
        orders.pay_order(order)
    assert get_balance(alice) == "100.00"


def test_unpaid_order_cannot_be_refunded(client, alice, padlock):
    page = submit_form(client, "refund", create_reserved_order(alice, padlock).pk)
    assert "cannot be refunded while it is reserved" in page.text
    assert (get_balance(alice), reload_instance(padlock).stock) == ("100.00", 4)


def test_transfer_creates_missing_recipient_wallet(alice, django_user_model):
    recipient = django_user_model.objects.create_user("carol")
    wallets.transfer_funds(alice, recipient, Decimal(1), uuid4())
    assert get_balance(recipient) == "1.00"
