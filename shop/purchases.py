"""Order creation, for batched flash-sale purchases and for cart checkout."""

from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

from django.conf import settings
from django.contrib.auth.models import User
from django.db import IntegrityError
from django.utils import timezone

from distlock import batched
from shop import stock
from shop.errors import DuplicateRequestError, RequestRejectedError
from shop.models import Order, OrderLine, Product


class Item(NamedTuple):
    """The requested `quantity` of a product, and the unit `price` that the page displayed."""

    quantity: int
    price: Decimal


class Purchase(NamedTuple):
    customer: User
    #: The form's idempotency key. A duplicate submission resolves to the same order.
    key: UUID
    #: The requested items, keyed by the product's primary key.
    items: Mapping[int, Item]


def buy_product(pk: int, purchase: Purchase) -> Order:
    """Place `purchase` for product `pk`, batched with concurrent purchases from all processes."""
    quantity, price = purchase.items[pk]
    order_id = _sell_product(pk, (purchase.customer.pk, purchase.key, quantity, price))
    return Order.objects.get(pk=order_id)


@batched("shop.product:{pk}", distributed=True)
def _sell_product(
    pk: int, requests: list[tuple[int, UUID, int, Decimal]]
) -> list[int | RequestRejectedError]:
    """Return an order id or an error for each of `requests`. Both types are serializable."""
    purchases = [
        Purchase(User(pk=customer_id), key, {pk: Item(quantity, price)})
        for customer_id, key, quantity, price in requests
    ]
    results = _place_orders(purchases, {pk: Product.objects.get(pk=pk)})
    return [result.pk if isinstance(result, Order) else result for result in results]


def place_order(purchase: Purchase) -> Order:
    """Place one order for all of `purchase.items`, atomically."""
    with Product.get_many_locked(purchase.items) as products:
        [result] = _place_orders([purchase], products)
        if isinstance(result, RequestRejectedError):
            raise result
        return result


def reject_duplicate_order(customer: User, key: UUID) -> None:
    """Raise `DuplicateRequestError` if `customer` already has an order with `key`."""
    if order := Order.objects.filter(customer=customer, key=key).first():
        raise _create_duplicate_error(order)


def _place_orders(
    purchases: Sequence[Purchase], products: Mapping[int, Product]
) -> list[Order | RequestRejectedError]:
    """Return an order or error for each of `purchases`.

    Requires an open transaction, and the locks of `products`.
    """
    customers = [purchase.customer for purchase in purchases]
    keys = [purchase.key for purchase in purchases]
    existing_orders = Order.objects.filter(customer__in=customers, key__in=keys)
    orders_by_key = {(order.customer_id, order.key): order for order in existing_orders}
    new_orders: list[Order] = []
    lines: list[OrderLine] = []
    results: list[Order | RequestRejectedError] = []
    duplicates: dict[int, Order] = {}
    for index, purchase in enumerate(purchases):
        # `orders_by_key` includes new orders, because a batch may contain duplicate submissions.
        if order := orders_by_key.get(form_key := (purchase.customer.pk, purchase.key)):
            duplicates[index] = order
        else:
            try:
                order, order_lines = _build_order(purchase, products)
            except RequestRejectedError as error:
                results.append(error)
                continue
            orders_by_key[form_key] = order
            new_orders.append(order)
            lines += order_lines
        results.append(order)
    _save_orders(new_orders, lines)
    stock.save_stock(products.values())
    for index, order in duplicates.items():  # `order.pk` is set only after the insert
        results[index] = _create_duplicate_error(order)
    return results


def _build_order(
    purchase: Purchase, products: Mapping[int, Product]
) -> tuple[Order, list[OrderLine]]:
    """Deduct `purchase` from `products` in memory, and return the unsaved order and its lines."""
    items = {products[pk]: item for pk, item in purchase.items.items()}
    price_changes = [
        f"The price of {product} has changed from ${item.price:,.2f} to ${product.price:,.2f}."
        for product, item in items.items()
        if item.price != product.price
    ]
    if price_changes:
        raise RequestRejectedError(" ".join([*price_changes, "Nothing was ordered."]))
    stock.deduct_stock({product: item.quantity for product, item in items.items()})
    expires_at = timezone.now() + settings.SHOP_PAY_WITHIN
    order = Order(customer=purchase.customer, key=purchase.key, expires_at=expires_at)
    lines = [
        OrderLine(order=order, product=product, quantity=quantity, total=price * quantity)
        for product, (quantity, price) in items.items()
    ]
    order.total = sum(line.total for line in lines)
    return order, lines


def _save_orders(orders: list[Order], lines: list[OrderLine]) -> None:
    try:
        Order.objects.bulk_create(orders)
    except IntegrityError as error:
        # A concurrent purchase of another product, under another lock, used the same `key`.
        raise RequestRejectedError("This form was already used for another order.") from error
    OrderLine.objects.bulk_create(lines)


def _create_duplicate_error(order: Order) -> DuplicateRequestError:
    return DuplicateRequestError(
        "You have already placed this order. To place another, start from the products.",
        order.get_absolute_url(),
    )
