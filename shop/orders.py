"""Order status transitions. Each transition reloads the order under its lock, so retries are safe.

reserved -> paid -> shipping -> fulfilled
   |         |                      |
lapsed or    +-----> refunded <-----+
cancelled
"""

from collections.abc import Iterator
from contextlib import contextmanager

from distlock import Lock
from shop import carrier, stock, wallets
from shop.errors import DuplicateRequestError, RequestRejectedError
from shop.models import Order, OrderLine, Wallet
lazy from shop import tasks  # `tasks` imports this module

Status = Order.Status


def pay_order(order: Order) -> None:
    """Charge `order.total` to the customer's wallet, and enqueue the `fulfil` task."""
    wallet = wallets.get_wallet(order.customer)
    with Lock(order, wallet, atomic=True):
        if order.status == Status.LAPSED or order.is_overdue:
            raise RequestRejectedError("The time to pay has run out. You have not been charged.")
        if order.status in (Status.CANCELLED, Status.REFUNDED):
            raise RequestRejectedError(f"This order has been {order.status}.")
        if order.status == Status.RESERVED:
            wallet.post_entry(-order.total, f"Payment for order {order.pk}")
            _set_status(order, Status.PAID)
            # The outbox row commits with the payment, so a crash cannot lose the task.
            tasks.fulfil.delay_on_commit(order.pk)


def fulfil_order(pk: int) -> None:
    """Book the parcel of order `pk` once. Requires the order lock and no open transaction.

    The lock prevents concurrent runs, and `status` prevents a later duplicate run. `shipping_key`
    covers the remaining case: a worker crash between the booking and the final commit.
    """
    with Order.get_locked(pk) as order:
        if order.status not in Order.AWAITING_FULFILMENT:
            return
        # Commit SHIPPING before booking, so that a refund cannot restock a shipped order.
        _set_status(order, Status.SHIPPING)

    tracking_number = carrier.book_parcel(reference=str(order), idempotency_key=order.shipping_key)

    with order.locked():
        order.tracking_number = tracking_number
        _set_status(order, Status.FULFILLED)


def expire_order(order: Order) -> None:
    """Restock `order` and set LAPSED if overdue, unless a payment acquired the lock first."""
    with _lock_order_and_products(order) as lines:
        if order.is_overdue:
            _restock_lines(lines)
            _set_status(order, Status.LAPSED)


def cancel_order(order: Order) -> None:
    """Restock a reserved `order` and set CANCELLED, unless a payment acquired the lock first."""
    with _lock_order_and_products(order) as lines:
        check_cancellable(order)
        _restock_lines(lines)
        _set_status(order, Status.CANCELLED)


def refund_order(order: Order) -> None:
    """Credit `order.total` to the customer's wallet, and restock the order's lines."""
    wallet = wallets.get_wallet(order.customer)
    with _lock_order_and_products(order, wallet) as lines:
        check_order_refundable(order)
        _restock_lines(lines)
        wallet.post_entry(order.total, f"Refund of order {order.pk}")
        _set_status(order, Status.REFUNDED)


def check_cancellable(order: Order) -> None:
    if order.status == Status.CANCELLED:
        raise DuplicateRequestError(f"{order} has already been cancelled.")
    if order.status != Status.RESERVED:
        raise RequestRejectedError(f"{order} cannot be cancelled, because it is {order.status}.")


def check_order_refundable(order: Order) -> None:
    if order.status == Status.REFUNDED:
        raise DuplicateRequestError(f"{order} has already been refunded.")
    if not order.is_refundable:
        raise RequestRejectedError(f"{order} cannot be refunded while it is {order.status}.")


@contextmanager
def _lock_order_and_products(order: Order, *extra_wallets: Wallet) -> Iterator[list[OrderLine]]:
    lines = list(order.lines.select_related("product"))
    with Lock(order, *(line.product for line in lines), *extra_wallets, atomic=True):
        yield lines


def _restock_lines(lines: list[OrderLine]) -> None:
    for line in lines:
        stock.add_stock(line.product, line.quantity)


def _set_status(order: Order, status: Status) -> None:
    order.status = status
    order.save()
