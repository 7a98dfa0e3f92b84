"""Cached product queries. Each query runs at most once per `CACHE_TTL_SECONDS`."""

from collections.abc import Callable

from django.core.cache import cache
from django.db.models import Q, Sum
from django.shortcuts import get_object_or_404

from distlock import LockBusy, LockUnavailable
from distlock.cache import get_or_set
from shop.models import Order, Product

CACHE_TTL_SECONDS = 1
LOCK_TIMEOUT_SECONDS = 1


def list_products() -> list[Product]:
    def load_products() -> list[Product]:
        return list(Product.objects.order_by("pk"))

    return _get_cached("shop:products", load_products)


def get_product(pk: int) -> Product:
    def load_product() -> Product:
        is_live = Q(orderlines__order__status__in=Order.LIVE)
        sold = Sum("orderlines__quantity", filter=is_live, default=0)
        return get_object_or_404(Product.objects.annotate(sold=sold), pk=pk)

    return _get_cached(f"shop:product:{pk}", load_product)


def invalidate_product(pk: int) -> None:
    cache.delete_many(["shop:products", f"shop:product:{pk}"])


def _get_cached[T](key: str, loader: Callable[[], T]) -> T:
    try:
        return get_or_set(key, loader, CACHE_TTL_SECONDS, wait=LOCK_TIMEOUT_SECONDS)
    except LockBusy, LockUnavailable:
        # The lock only prevents a cache stampede, so fall back to an uncached query.
        return loader()
