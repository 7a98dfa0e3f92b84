"""Runs all shop operations concurrently, in random order, from several processes."""

import random
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from uuid import uuid4

from django.contrib.auth.models import User
from django.test import override_settings

from distlock import Lock
from scripts.sale import audit
from shop import carts, orders, wallets
from shop.errors import RequestRejectedError
from shop.models import Order, Parcel, Product, Wallet
from tests.shop.helpers import check_out_current_cart, create_reserved_order, mark_overdue
from tests.support.processes import parent

PROCESS_COUNT = 4
ROUND_COUNT = 5
INITIAL_STOCK = 25


def run_random_operations(seed):
    """Run operations on random customers and recent orders, so that processes contend for locks."""
    rng = random.Random(seed)
    customers, products = list(User.objects.all()), list(Product.objects.all())

    def choose_recent_order(status):
        candidates = Order.objects.filter(status=status).order_by("-pk")[:2]
        if not candidates:
            raise RequestRejectedError
        return rng.choice(candidates)

    def buy_product():
        create_reserved_order(rng.choice(customers), rng.choice(products))

    def check_out_cart():
        customer = rng.choice(customers)
        for product in rng.sample(products, 2):
            carts.set_quantity(customer, product, 1)
        check_out_current_cart(customer)

    def pay_order():
        orders.pay_order(choose_recent_order("reserved"))

    def expire_order():
        mark_overdue(order := choose_recent_order("reserved"))
        orders.expire_order(order)

    def fulfil_order():
        with Lock(order := choose_recent_order("paid")):
            orders.fulfil_order(order.pk)

    def refund_order():
        orders.refund_order(choose_recent_order(rng.choice(["paid", "fulfilled"])))

    def transfer_funds():
        wallets.transfer_funds(*rng.sample(customers, 2), Decimal("7.77"), uuid4())

    operations = [
        buy_product,
        buy_product,
        check_out_cart,
        pay_order,
        pay_order,
        expire_order,
        fulfil_order,
        refund_order,
        transfer_funds,
        transfer_funds,
    ]
    success_counts = Counter()
    parent.send()
    parent.receive()
    with override_settings(SHOP_PAY_WITHIN=timedelta(minutes=30)):
        for _ in range(ROUND_COUNT):
            for operation in rng.sample(operations, len(operations)):
                with suppress(RequestRejectedError):
                    operation()
                    success_counts[operation.__name__] += 1
    return success_counts


def test_stock_and_balances_are_conserved(spawn, create_customer):
    customers = [create_customer(name) for name in ("alice", "bob", "carol")]
    products = [
        Product.objects.create(name=n, price=Decimal("1.10"), stock=INITIAL_STOCK) for n in "abc"
    ]
    processes = [spawn(run_random_operations, seed) for seed in range(PROCESS_COUNT)]
    for process in processes:
        process.receive()
    for process in processes:
        process.send()
    success_counts = sum((process.result(80) for process in processes), Counter())

    assert set(success_counts) == {
        "buy_product",
        "check_out_cart",
        "pay_order",
        "expire_order",
        "fulfil_order",
        "refund_order",
        "transfer_funds",
    }
    for product in products:
        product.refresh_from_db()
        assert product.stock + audit.count_sold_units(product) == INITIAL_STOCK
    assert audit.find_unbalanced_wallets() == []
    total_paid = sum(
        order.total for order in Order.objects.filter(status__in=["paid", "fulfilled"])
    )
    assert sum(wallet.balance for wallet in Wallet.objects.all()) + total_paid == 100 * len(
        customers
    )
    assert not Parcel.objects.filter(requests__gt=1).exists()
