from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.core.paginator import Page, Paginator
from django.db.models import QuerySet
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect, render
from django.urls import reverse
from django.views.decorators.cache import never_cache

from distlock import distributed_lock
from shop import carts, catalogue, forms, orders, purchases, stock, wallets
from shop.decorators import (
    AuthenticatedRequest,
    cache_for_history,
    handle_form_post,
    require_sign_in,
)
from shop.errors import DuplicateRequestError, RequestRejectedError
from shop.models import CartLine, Order, Product
from shop.once import get_order_key
from shop.purchases import Item, Purchase

PAGE_SIZE = 20


def list_products(request: HttpRequest) -> HttpResponse:
    return render(request, "shop/products.html", {"products": catalogue.list_products()})


@cache_for_history
def show_product(request: HttpRequest, pk: int) -> HttpResponse:
    product = catalogue.get_product(pk)
    initial = {"price": product.price, "quantity": request.GET.get("quantity", 1)}
    if (key_form := forms.IdempotentForm(request.GET)).is_valid():
        initial["key"] = key_form.cleaned_data["key"]
    context = {"product": product, "form": forms.BuyForm(initial=initial)}
    return render(request, "shop/product.html", context)


@handle_form_post(error_view="shop:product")
def buy_product(request: AuthenticatedRequest, pk: int) -> HttpResponse:
    """Place a flash-sale order for product `pk`. Concurrent purchases are batched in FIFO order."""
    data = forms.BuyForm(request.POST).get_validated_data()
    key = get_order_key(request.user, data["key"], data["quantity"])
    if stock.is_sold_out(pk):  # reject without waiting for the product lock
        # A duplicate of the request that bought the last unit must redirect to its order.
        purchases.reject_duplicate_order(request.user, key)
        raise RequestRejectedError("Sorry, this is sold out.")
    purchase = Purchase(request.user, key, {pk: Item(data["quantity"], data["price"])})
    try:
        return redirect(purchases.buy_product(pk, purchase))
    except Product.DoesNotExist:
        raise Http404("There is no such product.") from None


@handle_form_post(error_view="shop:product", duplicate_view="shop:cart")
def add_to_cart(request: AuthenticatedRequest, pk: int) -> HttpResponse:
    data = forms.AddToCartForm(request.POST).get_validated_data()
    carts.add_product(request.user, get_object_or_404(Product, pk=pk), **data)
    return redirect("shop:cart")


@never_cache
@require_sign_in
def show_cart(request: AuthenticatedRequest) -> HttpResponse:
    lines = list(carts.get_lines(request.user))
    # Keep a row for each removed product, so that a double click cannot remove the next product.
    if lines and (form := forms.RemovedProductsForm(request.GET)).is_valid():
        removed_products = set(form.cleaned_data["removed"]) - {line.product for line in lines}
        lines += [CartLine(product=product, quantity=0) for product in removed_products]
        lines.sort(key=lambda line: line.product_id)
    rows = [(line, forms.CartRowForm.from_line(line)) for line in lines]
    context = {
        "rows": rows,
        "total": sum(line.total for line in lines),
        "key": forms.IdempotentForm()["key"],
    }
    return render(request, "shop/cart.html", context)


@handle_form_post(error_view="shop:cart")
@distributed_lock("shop.cart:{request.user.pk}")
def update_cart(request: AuthenticatedRequest) -> HttpResponse:
    carts.update_quantities(request.user, forms.CartRowForm.parse_rows(request.POST))
    return redirect("shop:cart")


@handle_form_post(error_view="shop:cart")
@distributed_lock("shop.cart:{request.user.pk}")
def remove_from_cart(request: AuthenticatedRequest) -> HttpResponse:
    product = forms.RemovalForm(request.POST).get_validated_data()["product"]
    rows = forms.CartRowForm.parse_rows(request.POST, skip_invalid=True)
    carts.update_quantities(request.user, rows)
    carts.set_quantity(request.user, product, 0)
    removed_pks = [*request.GET.getlist("removed"), product.pk]
    return redirect(reverse("shop:cart", query={"removed": removed_pks}))


@handle_form_post(error_view="shop:cart")
def check_out_cart(request: AuthenticatedRequest) -> HttpResponse:
    key = forms.IdempotentForm(request.POST).get_validated_data()["key"]
    rows = forms.CartRowForm.parse_rows(request.POST)
    return redirect(carts.check_out_cart(request.user, rows, key))


@never_cache
@require_sign_in
def list_orders(request: AuthenticatedRequest) -> HttpResponse:
    page = _get_page(request, _get_customer_orders(request))
    return render(request, "shop/orders.html", {"page": page})


@never_cache
@require_sign_in
def show_order(request: AuthenticatedRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(_get_customer_orders(request), pk=pk)
    wallet = wallets.get_wallet(request.user)
    return render(request, "shop/order.html", {"order": order, "wallet": wallet})


@handle_form_post(error_view="shop:order")
def pay_order(request: AuthenticatedRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(
        Order.objects.select_related("customer"), customer=request.user, pk=pk
    )
    orders.pay_order(order)
    return redirect(order)


@never_cache
@require_sign_in
def confirm_action(request: AuthenticatedRequest, pk: int, action: str) -> HttpResponse:
    """Render the confirmation page for the irreversible `action`: "cancel" or "refund"."""
    order = get_object_or_404(_get_customer_orders(request), pk=pk)
    check_status = {"cancel": orders.check_cancellable, "refund": orders.check_order_refundable}[
        action
    ]
    try:
        check_status(order)
    except RequestRejectedError as error:
        messages.info(request, str(error))
        return redirect(order)
    return render(request, f"shop/confirm_{action}.html", {"order": order})


@handle_form_post(error_view="shop:order")
def cancel_order(request: AuthenticatedRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(Order, customer=request.user, pk=pk)
    orders.cancel_order(order)
    return redirect(order)


@handle_form_post(error_view="shop:order")
def refund_order(request: AuthenticatedRequest, pk: int) -> HttpResponse:
    order = get_object_or_404(Order, customer=request.user, pk=pk)
    orders.refund_order(order)
    return redirect(order)


@never_cache
@require_sign_in
def show_wallet(request: AuthenticatedRequest) -> HttpResponse:
    wallet = wallets.get_wallet(request.user)
    page = _get_page(request, wallet.entries.all())
    return render(request, "shop/wallet.html", {"wallet": wallet, "page": page})


@require_sign_in
@cache_for_history
def top_up_wallet(request: AuthenticatedRequest) -> HttpResponse:
    return _handle_wallet_form(request, "Top up", forms.TopUpForm, wallets.top_up_wallet)


@require_sign_in
@cache_for_history
def transfer_funds(request: AuthenticatedRequest) -> HttpResponse:
    return _handle_wallet_form(request, "Send money", forms.TransferForm, wallets.transfer_funds)


def _handle_wallet_form(
    request: AuthenticatedRequest,
    title: str,
    form_class: type[forms.IdempotentForm],
    operation: Callable[..., None],
) -> HttpResponse:
    form = form_class(request.POST or None)
    if form.is_valid():
        try:
            operation(request.user, **form.cleaned_data)
        except DuplicateRequestError as error:
            messages.info(request, str(error))
            return redirect("shop:wallet")
        except RequestRejectedError as error:
            form.add_error(None, str(error))
        else:
            return redirect("shop:wallet")
    return render(request, "shop/move_money.html", {"title": title, "form": form})


def _get_customer_orders(request: AuthenticatedRequest) -> QuerySet[Order]:
    return Order.objects.filter(customer=request.user).prefetch_related("lines__product")


def _get_page(request: HttpRequest, rows: QuerySet[Any]) -> Page[Any]:
    return Paginator(rows.order_by("-pk"), PAGE_SIZE).get_page(request.GET.get("page"))
