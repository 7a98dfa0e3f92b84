"""The shop's admin, which updates stock and balances with the same locks as the views."""

import re
from typing import Any
from urllib.parse import urlencode
from uuid import uuid4

from django import forms
from django.contrib import admin, messages
from django.db import transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import URLPattern

from distlock import LockBusy, LockError
from distlock.admin import LockableAdminMixin
from shop import catalogue, orders, stock
from shop.decorators import cache_for_history
from shop.errors import DuplicateRequestError, FormReusedError, RequestRejectedError
from shop.forms import IdempotentForm, PlainDecimalField, PlainIntegerField
from shop.models import LedgerEntry, Order, OrderLine, Parcel, Product, Wallet
from shop.once import submit_once


class ReadOnlyMixin:
    def has_add_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: Any = None) -> bool:
        return False


class ProductForm(IdempotentForm, forms.ModelForm):
    # `add_stock` is a delta: an absolute `stock` would conflict with every concurrent sale.
    add_stock = PlainIntegerField(
        max_value=1_000_000, required=False, help_text="A negative number takes stock off sale."
    )

    class Meta:
        field_classes = {"price": PlainDecimalField}

    def clean_add_stock(self) -> int:
        quantity: int = self.cleaned_data["add_stock"] or 0
        if self.instance.stock + quantity < 0:
            raise forms.ValidationError(f"Only {self.instance.stock} can be taken off sale.")
        return quantity


@admin.register(Product)
class ProductAdmin(LockableAdminMixin, admin.ModelAdmin):
    form = ProductForm
    fields = ["name", "description", "price", "stock", "add_stock", "key"]
    readonly_fields = ["stock"]
    list_display = ["name", "price", "stock", "locked_by"]
    search_fields = ["name"]

    def get_urls(self) -> list[URLPattern]:
        patterns = super().get_urls()
        for pattern in patterns:
            if pattern.name in ("shop_product_add", "shop_product_change"):
                pattern.callback = cache_for_history(pattern.callback)
        return patterns

    def render_change_form(self, request: Any, *args: Any, **kwargs: Any) -> HttpResponse:
        # `cache_for_history` requires an action URL that differs from the page's.
        kwargs["form_url"] = "?" + urlencode({**request.GET.dict(), "submit": uuid4()})
        return super().render_change_form(request, *args, **kwargs)

    def changeform_view(self, request: Any, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return super().changeform_view(request, *args, **kwargs)
        except DuplicateRequestError:
            self.message_user(request, "The product was saved successfully.", messages.SUCCESS)
            return redirect("admin:shop_product_changelist")
        except FormReusedError as error:
            self.message_user(request, str(error), messages.WARNING)
            # Without `key`, the form is rendered again with the submitted values and a new key.
            request.POST = request.POST.copy()
            del request.POST["key"]
            return super().changeform_view(request, *args, **kwargs)

    def save_model(self, request: Any, obj: Product, form: Any, change: bool) -> None:
        def save_product() -> None:
            obj.save()
            if quantity := form.cleaned_data["add_stock"]:
                stock.add_stock(obj, quantity)

        submit_once(request.user, form.cleaned_data["key"], save_product, values=form.cleaned_data)
        # Invalidate the cache, so that a buyer rejected for a stale price sees the current `price`.
        transaction.on_commit(lambda: catalogue.invalidate_product(obj.pk))


class OrderLineInline(ReadOnlyMixin, admin.TabularInline):
    model = OrderLine


@admin.register(Order)
class OrderAdmin(ReadOnlyMixin, LockableAdminMixin, admin.ModelAdmin):
    list_display = ["__str__", "customer", "status", "total", "placed_at", "locked_by"]
    list_filter = ["status"]
    search_fields = ["customer__username", "tracking_number"]
    inlines = [OrderLineInline]
    search_help_text = "An order's number, a customer's name or a tracking number."
    actions = ["refund_orders"]
    # `Order.get_absolute_url()` returns 404 to every user except the order's customer.
    view_on_site = False

    def get_search_results(
        self, request: HttpRequest, queryset: QuerySet[Order], search_term: str
    ) -> tuple[QuerySet[Order], bool]:
        results, has_duplicates = super().get_search_results(request, queryset, search_term)
        if match := re.fullmatch(r"(?i)(?:order)?\s*#?(\d{1,18})", search_term.strip()):
            # An exact `pk` match takes precedence: a short number is a substring of many values.
            exact_match = queryset.filter(pk=int(match[1]))
            results = exact_match if exact_match.exists() else results
        return results, has_duplicates

    def has_refund_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("shop.change_order")

    @admin.action(description="Refund selected orders", permissions=["refund"])
    def refund_orders(self, request: HttpRequest, queryset: QuerySet[Order]) -> None:
        for order in queryset:
            try:
                orders.refund_order(order)
            except RequestRejectedError as error:
                self.message_user(request, str(error), messages.ERROR)
            except LockError as error:
                if error.after_commit:
                    raise
                cause = "busy" if isinstance(error, LockBusy) else "unavailable"
                message = f"{order} was not refunded, because a lock is {cause}. Try again."
                self.message_user(request, message, messages.ERROR)
            else:
                self.log_change(request, order, "Refunded.")
                self.message_user(request, f"{order} is refunded.", messages.SUCCESS)


@admin.register(Wallet)
class WalletAdmin(ReadOnlyMixin, LockableAdminMixin, admin.ModelAdmin):
    list_display = ["customer", "balance", "locked_by"]
    search_fields = ["customer__username"]


@admin.register(LedgerEntry)
class LedgerEntryAdmin(ReadOnlyMixin, admin.ModelAdmin):
    list_display = ["posted_at", "wallet", "memo", "amount"]
    list_select_related = ["wallet__customer"]
    search_fields = ["wallet__customer__username", "memo"]


@admin.register(Parcel)
class ParcelAdmin(ReadOnlyMixin, admin.ModelAdmin):
    list_display = ["__str__", "reference", "requests"]
