"""One purchase view for each locking strategy."""

from collections.abc import Callable

from django.db import IntegrityError, transaction
from django.db.models import F
from django.http import HttpRequest, HttpResponse

from distlock import batched, distributed_lock

from ..definitions import Library, RedisEndpoint
from .models import Product, Sale

View = Callable[[HttpRequest, int], HttpResponse]
#: Builds the view in each web process.
ViewFactory = Callable[[RedisEndpoint], View]


def _sell_product(product: Product) -> HttpResponse:
    if product.stock < 1:
        return HttpResponse(status=410)
    product.stock -= 1
    product.save()
    Sale.objects.create(product=product)
    return HttpResponse()


def create_distlock_view(endpoint: RedisEndpoint) -> View:
    @distributed_lock("product:{pk}")
    def buy_product(request: HttpRequest, pk: int) -> HttpResponse:
        return _sell_product(Product.objects.get(pk=pk))

    return buy_product


def sell_batch(pk: int, purchases: list[int | None]) -> list[bool]:
    """Sell a unit for each product id in `purchases`. A `None` id raises `IntegrityError`."""
    product = Product.objects.get(pk=pk)
    sold = purchases[: product.stock]
    product.stock -= len(sold)
    product.save()
    Sale.objects.bulk_create(Sale(product_id=purchase) for purchase in sold)
    return [index < len(sold) for index in range(len(purchases))]


sell_batched = batched("product:{pk}")(sell_batch)


def create_batched_view(endpoint: RedisEndpoint) -> View:
    def buy_product(request: HttpRequest, pk: int) -> HttpResponse:
        try:
            is_sold = sell_batched(pk, None if request.META["QUERY_STRING"] else pk)
        except IntegrityError:
            return HttpResponse(status=422)
        return HttpResponse(status=200 if is_sold else 410)

    return buy_product


sell_distributed = batched("product:{pk}", distributed=True)(sell_batch)


def create_distributed_view(endpoint: RedisEndpoint) -> View:
    def buy_product(request: HttpRequest, pk: int) -> HttpResponse:
        return HttpResponse(status=200 if sell_distributed(pk, pk) else 410)

    return buy_product


def create_peer_view(library: Library, endpoint: RedisEndpoint) -> View:
    create_lock = library(endpoint)

    def buy_product(request: HttpRequest, pk: int) -> HttpResponse:
        with create_lock(f"product:{pk}"), transaction.atomic():
            return _sell_product(Product.objects.get(pk=pk))

    return buy_product


def create_select_for_update_view(endpoint: RedisEndpoint) -> View:
    @transaction.atomic
    def buy_product(request: HttpRequest, pk: int) -> HttpResponse:
        return _sell_product(Product.objects.select_for_update().get(pk=pk))

    return buy_product


def create_conditional_update_view(endpoint: RedisEndpoint) -> View:
    @transaction.atomic
    def buy_product(request: HttpRequest, pk: int) -> HttpResponse:
        if not Product.objects.filter(pk=pk, stock__gt=0).update(stock=F("stock") - 1):
            return HttpResponse(status=410)
        Sale.objects.create(product_id=pk)
        return HttpResponse()

    return buy_product


def create_update_last_view(endpoint: RedisEndpoint) -> View:
    """Return a view that runs its UPDATE last, so the row is locked only during the commit."""

    @transaction.atomic
    def buy_product(request: HttpRequest, pk: int) -> HttpResponse:
        Sale.objects.create(product_id=pk)
        if Product.objects.filter(pk=pk, stock__gt=0).update(stock=F("stock") - 1):
            return HttpResponse()
        transaction.set_rollback(True)
        return HttpResponse(status=410)

    return buy_product
