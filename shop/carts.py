"""Cart operations. A cart has no database row, so its lock uses a string name."""

from collections.abc import Sequence
from decimal import Decimal
from typing import NamedTuple
from uuid import UUID

from django.contrib.auth.models import User
from django.db import transaction
from django.db.models import QuerySet

from distlock import distributed_lock
from shop import purchases, stock
from shop.errors import RequestRejectedError
from shop.models import CartLine, Order, Product
from shop.once import get_order_key, submit_once_per_values
from shop.purchases import Item, Purchase

MAX_LINES = 50
MAX_QUANTITY = 99
CART_CHANGED_MESSAGE = "Your cart has changed, so nothing was ordered. Check the new total first."

cart_lock = distributed_lock("shop.cart:{customer.pk}")


class Row(NamedTuple):
    """A submitted cart line: `shown` is the rendered quantity, and `quantity` is the input."""

    product: Product
    price: Decimal
    shown: int
    quantity: int


def get_lines(customer: User) -> QuerySet[CartLine]:
    return CartLine.objects.filter(customer=customer).select_related("product").order_by("product")


@cart_lock
@transaction.atomic
def add_product(customer: User, product: Product, quantity: int, key: UUID) -> None:
    line, _ = CartLine.objects.get_or_create(
        customer=customer, product=product, defaults={"quantity": 0}
    )

    def increase_quantity() -> None:
        if product.stock == 0:
            raise RequestRejectedError(stock.format_shortage(product))
        line.quantity += quantity
        _save_line(line)

    # Removal, editing and checkout change `line.pk`, so a reused `key` is then a new submission.
    submit_once_per_values(customer, key, increase_quantity, values=(line.pk, quantity))


@cart_lock
@transaction.atomic
def set_quantity(customer: User, product: Product, quantity: int) -> None:
    """Replace the line of `product` with a new row, or remove it if `quantity` is 0."""
    get_lines(customer).filter(product=product).delete()
    if quantity:
        _save_line(CartLine(customer=customer, product=product, quantity=quantity))


def update_quantities(customer: User, rows: Sequence[Row]) -> None:
    """Save the changed quantities in `rows`. The caller must hold the cart lock."""
    for row in rows:
        # Saving an unchanged row would overwrite an update from another tab.
        if row.quantity != row.shown:
            set_quantity(customer, row.product, row.quantity)


@cart_lock
def check_out_cart(customer: User, rows: Sequence[Row], key: UUID) -> Order:
    """Create an order from the cart of `customer`, if the cart still matches the posted `rows`."""
    key = get_order_key(customer, key, [(row.product.pk, row.quantity) for row in rows])
    purchases.reject_duplicate_order(customer, key)
    if any(row.quantity != row.shown for row in rows):
        update_quantities(customer, rows)
        raise RequestRejectedError(CART_CHANGED_MESSAGE)

    cart_quantities = {line.product_id: line.quantity for line in get_lines(customer)}
    if not cart_quantities:
        raise RequestRejectedError("Your cart is empty.")
    if cart_quantities != {row.product.pk: row.shown for row in rows}:
        raise RequestRejectedError(CART_CHANGED_MESSAGE)

    items = {row.product.pk: Item(row.shown, row.price) for row in rows}
    with Product.get_many_locked(items):
        get_lines(customer).delete()
        return purchases.place_order(Purchase(customer, key, items))


def _save_line(line: CartLine) -> None:
    if line.quantity > MAX_QUANTITY:
        raise RequestRejectedError(f"A cart holds at most {MAX_QUANTITY} of a product.")
    if get_lines(line.customer).exclude(product=line.product).count() >= MAX_LINES:
        raise RequestRejectedError(f"A cart holds at most {MAX_LINES} different products.")
    line.save()
