"""Stock updates, and the cached sold-out flag that rejects purchases without locking.

The flag is written after the commit, so it reflects committed stock. The product lock is held
during the write, so a delayed sold-out flag cannot overwrite the flag of a later restock.
"""

from collections.abc import Iterable, Mapping
from functools import partial

from django.core.cache import cache
from django.db import transaction

from shop.errors import RequestRejectedError
from shop.models import Product

# The TTL bounds the flag's staleness after an update that bypasses this module, such as raw SQL.
SOLD_OUT_TTL_SECONDS = 10


def is_sold_out(pk: int) -> bool:
    return bool(cache.get(_get_sold_out_key(pk)))


def deduct_stock(quantities: Mapping[Product, int]) -> None:
    """Deduct `quantities` in memory. If any product has too little stock, raise and change nothing.

    The caller must hold the product locks from loading the products until `save_stock()` returns.
    """
    if understocked := [
        product for product, quantity in quantities.items() if product.stock < quantity
    ]:
        raise RequestRejectedError(" ".join(map(format_shortage, understocked)))
    for product, quantity in quantities.items():
        product.stock -= quantity


def save_stock(products: Iterable[Product]) -> None:
    for product in products:
        product.save()
        transaction.on_commit(
            partial(_cache_sold_out_flag, product.pk, is_sold_out=product.stock == 0)
        )


def format_shortage(product: Product) -> str:
    if product.stock:
        return f"{product} has only {product.stock} left."
    return f"{product} is sold out."


def add_stock(product: Product, quantity: int) -> None:
    """Add `quantity`, which may be negative, to `product.stock`."""
    with product.locked():
        product.stock += quantity
        save_stock([product])


def _cache_sold_out_flag(pk: int, is_sold_out: bool) -> None:
    cache.set(_get_sold_out_key(pk), is_sold_out, SOLD_OUT_TTL_SECONDS)


def _get_sold_out_key(pk: int) -> str:
    return f"shop:sold-out:{pk}"
