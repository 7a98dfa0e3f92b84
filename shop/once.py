"""Idempotent form submission, built on `run_once`."""

from collections.abc import Callable
from uuid import UUID, uuid5

from django.contrib.auth.models import User

from distlock import run_once
from shop.errors import DuplicateRequestError, FormReusedError
from shop.models import Order


def get_order_key(customer: User, form_key: UUID, quantities: object) -> UUID:
    """Derive `Order.key` from `form_key` and `quantities`, skipping the keys of closed orders."""
    key = uuid5(form_key, repr(quantities))
    closed_orders = Order.objects.filter(customer=customer).exclude(status__in=Order.LIVE)
    while closed_orders.filter(key=key).exists():
        key = _derive_next_key(key)
    return key


def submit_once_per_values(
    sender: User, key: UUID, operation: Callable[[], object], *, values: object
) -> None:
    """Like `submit_once()`, but a used `key` with different `values` is a new submission."""
    while True:
        try:
            return submit_once(sender, key, operation, values=values)
        except FormReusedError:
            key = _derive_next_key(key)


def submit_once(
    sender: User, key: UUID, operation: Callable[[], object], *, values: object
) -> None:
    """Call `operation` in a transaction, at most once per `sender` and `key`.

    Acquire the locks that `operation` needs first. A repeated `key` raises `DuplicateRequestError`
    if `values` equals the first submission's `values`, and `FormReusedError` otherwise.
    """
    has_run = False

    def run_operation() -> object:
        nonlocal has_run
        operation()
        has_run = True
        return values

    if _get_first_result(sender, key, run_operation) != values:
        raise FormReusedError(
            "This form was already used with other values, so these were not applied. "
            "To apply them as well, send them again."
        )
    if not has_run:
        raise DuplicateRequestError("You had already sent this form. It took effect only once.")


def _derive_next_key(key: UUID) -> UUID:
    # The derivation is deterministic, so that duplicates of the new submission share one key.
    return uuid5(key, "next")


@run_once("shop.form:{sender.pk}:{key}")
def _get_first_result(sender: User, key: UUID, operation: Callable[[], object]) -> object:
    return operation()
