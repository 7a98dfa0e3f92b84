import threading
import time
from contextlib import contextmanager
from uuid import uuid4

from django.db.models.signals import pre_save
from django.test import Client
from django.urls import reverse
from django.utils import timezone

from shop import carts, orders, purchases
from shop.errors import RequestRejectedError
from shop.models import Order, Product, Wallet
from tests.support.threads import start_thread


def get_url(view, *arguments):
    return reverse(f"shop:{view}", args=arguments)


def submit_form(client, view, *arguments, **fields):
    """POST a form and follow redirects. `key` defaults to a new UUID, `price` to the current."""
    if view == "buy" and (product := Product.objects.filter(pk=arguments[0]).first()):
        fields.setdefault("price", product.price)
    return client.post(get_url(view, *arguments), {"key": uuid4(), **fields}, follow=True)


def get_cart_form_data(client, quantities=None):
    """Return the cart form's current fields, overridden by `quantities`: `{product: quantity}`."""
    rows = client.get(get_url("cart")).context["rows"]
    fields = {field.html_name: field.value() for _, row in rows for field in row}
    return fields | {
        f"{product.pk}-quantity": quantity for product, quantity in (quantities or {}).items()
    }


def add_to_cart(customer, product, quantity=1):
    carts.add_product(customer, product, quantity, uuid4())


def get_cart_contents(customer):
    return {line.product.name: line.quantity for line in carts.get_lines(customer)}


def check_out_current_cart(customer):
    lines = carts.get_lines(customer)
    rows = [
        carts.Row(line.product, line.product.price, line.quantity, line.quantity) for line in lines
    ]
    return carts.check_out_cart(customer, rows, uuid4())


def clone_client(client):
    new_client = Client()
    new_client.cookies["sessionid"] = client.cookies["sessionid"].value
    return new_client


def reload_instance(instance):
    return type(instance).objects.get(pk=instance.pk)


def get_balance(customer):
    return str(Wallet.objects.get(customer=customer).balance)


def build_purchase(customer, product, quantity=1):
    items = {product.pk: purchases.Item(quantity, product.price)}
    return purchases.Purchase(customer, uuid4(), items)


def create_reserved_order(customer, product, quantity=1):
    return purchases.place_order(build_purchase(customer, product, quantity))


def create_paid_order(customer, product, quantity=1):
    order = create_reserved_order(customer, product, quantity)
    orders.pay_order(order)
    return order


def mark_overdue(order):
    Order.objects.filter(pk=order.pk).update(expires_at=timezone.now())


@contextmanager
def delay_writes():
    """Delay each `save()`, to widen the read-modify-write race that a missing lock would allow."""

    def delay_save(**kwargs):
        time.sleep(0.02)

    pre_save.connect(delay_save)
    try:
        yield
    finally:
        pre_save.disconnect(delay_save)


def run_concurrently(*calls):
    """Run `calls` in parallel threads, and return each result or `RequestRejectedError`."""
    barrier = threading.Barrier(len(calls))

    def run_call(call):
        barrier.wait(30)
        try:
            return call()
        except RequestRejectedError as error:
            return error

    with delay_writes():
        return [future.result(30) for future in [start_thread(run_call, call) for call in calls]]
