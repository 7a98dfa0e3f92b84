from functools import partial
from uuid import uuid4

from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission
from django.urls import reverse

from scripts.lib.waiting import wait_until
from shop import orders, stock
from shop.models import LedgerEntry, Parcel, Product
from tests.shop.helpers import (
    clone_client,
    create_paid_order,
    create_reserved_order,
    get_balance,
    get_url,
    reload_instance,
    run_concurrently,
    submit_form,
)
from tests.support.locks import get_queue_length, hold_in_thread

FIELDS = {"name": "Renamed", "price": "1.00"}


def edit_product(admin_client, product, **fields):
    return admin_client.post(
        reverse("admin:shop_product_change", args=[product.pk]), FIELDS | {"key": uuid4()} | fields
    )


def run_refund_action(client, *selected_orders):
    fields = {
        "action": "refund_orders",
        "_selected_action": [order.pk for order in selected_orders],
    }
    return client.post(reverse("admin:shop_order_changelist"), fields, follow=True)


def test_product_edit_preserves_concurrent_sale(admin_client, alice, padlock, in_thread):
    with padlock.locked():
        create_reserved_order(alice, padlock, 2)
        edit_future = in_thread(edit_product, admin_client, padlock)
        wait_until(lambda: edit_future.done() or get_queue_length(padlock.lock_name))
    edit_future.result(30)
    assert (reload_instance(padlock).name, reload_instance(padlock).stock) == ("Renamed", 3)


def test_adding_stock_clears_sold_out_flag(admin_client, client, bob, padlock):
    create_reserved_order(bob, padlock, 5)
    submit_form(client, "buy", padlock.pk, quantity=1)
    edit_product(admin_client, padlock, add_stock=3)
    assert (reload_instance(padlock).stock, stock.is_sold_out(padlock.pk)) == (3, False)


def test_duplicate_submissions_add_stock_once(admin_client, padlock):
    form = {"add_stock": 100, "key": uuid4()}
    run_concurrently(
        *(partial(edit_product, clone_client(admin_client), padlock, **form) for _ in range(3))
    )
    assert reload_instance(padlock).stock == 105
    assert "Key" not in LogEntry.objects.get().get_change_message()


def test_reused_form_is_rendered_with_submitted_values(admin_client, padlock):
    form = {"add_stock": 100, "key": uuid4()}
    edit_product(admin_client, padlock, **form)
    page = edit_product(admin_client, padlock, **form, description="Typed at length")
    assert "already used" in page.text
    assert (reload_instance(padlock).description, reload_instance(padlock).stock) == ("", 105)
    resubmitted_fields = {field.name: field.value() for field in page.context["adminform"].form}
    edit_product(admin_client, padlock, **resubmitted_fields | {"add_stock": ""})
    assert (reload_instance(padlock).description, reload_instance(padlock).stock) == (
        "Typed at length",
        105,
    )


def test_negative_stock_delta_cannot_exceed_stock(admin_client, padlock):
    assert "Only 5 can be taken off" in edit_product(admin_client, padlock, add_stock=-6).text
    edit_product(admin_client, padlock, add_stock=-2)
    assert reload_instance(padlock).stock == 3


def test_python_number_literals_are_rejected(admin_client, padlock):
    page = edit_product(admin_client, padlock, price="1e3", add_stock="1_0")
    assert set(page.context["adminform"].form.errors) == {"price", "add_stock"}


def test_price_change_invalidates_cache(admin_client, padlock, monkeypatch):
    monkeypatch.setattr("shop.catalogue.CACHE_TTL_SECONDS", 60)
    assert "$10.10" in admin_client.get(get_url("product", padlock.pk)).text
    edit_product(admin_client, padlock)
    assert "$1.00" in admin_client.get(get_url("product", padlock.pk)).text


def test_duplicate_submissions_create_one_product(admin_client):
    form, add_url = FIELDS | {"add_stock": 7, "key": uuid4()}, reverse("admin:shop_product_add")
    run_concurrently(*(partial(clone_client(admin_client).post, add_url, form) for _ in range(3)))
    assert Product.objects.get().stock == 7


def test_refund_action_reports_each_order(admin_client, alice, padlock):
    paid_order, unpaid_order = (
        create_paid_order(alice, padlock),
        create_reserved_order(alice, padlock),
    )
    page = run_refund_action(admin_client, paid_order, unpaid_order)
    assert f"{paid_order} is refunded" in page.text
    assert f"{unpaid_order} cannot be refunded" in page.text
    assert get_balance(alice) == "100.00"


def test_refund_action_logs_only_successful_refunds(admin_client, alice, padlock, settings):
    busy, refunded, paid_order = (create_paid_order(alice, padlock) for _ in range(3))
    orders.refund_order(refunded)
    settings.DISTLOCK = {**settings.DISTLOCK, "WAIT": 0}
    with hold_in_thread(busy):
        page = run_refund_action(admin_client, busy, refunded, paid_order)
    assert f"{busy} was not refunded, because a lock is busy" in page.text
    assert f"{refunded} has already been refunded" in page.text
    assert LogEntry.objects.get().object_repr == str(paid_order)


def test_order_search_matches_primary_key(admin_client, alice, padlock):
    def search_orders(search_term):
        page = admin_client.get(reverse("admin:shop_order_changelist"), {"q": search_term})
        return set(page.context["cl"].result_list)

    order, other = create_reserved_order(alice, padlock), create_reserved_order(alice, padlock)
    for search_term in [order.pk, f" #{order.pk} ", str(order)]:
        assert search_orders(search_term) == {order}
    assert search_orders("alice") == {order, other}
    assert search_orders("9" * 18) == search_orders("9" * 50) == set()
    page = admin_client.get(reverse("admin:shop_order_change", args=[order.pk]))
    assert "View on site" not in page.text


def test_view_permission_does_not_allow_refund(client, alice, padlock):
    alice.is_staff = True
    alice.save()
    alice.user_permissions.add(
        Permission.objects.get(content_type__app_label="shop", codename="view_order")
    )
    order = create_paid_order(alice, padlock)
    run_refund_action(client, order)
    assert reload_instance(order).status == "paid"


def test_orders_ledger_wallets_and_parcels_are_read_only(admin_client, alice, padlock):
    order = create_paid_order(alice, padlock)
    orders.fulfil_order(order.pk)
    entry = LedgerEntry.objects.first()
    for record in (order, entry, entry.wallet, Parcel.objects.get()):
        view = f"admin:shop_{record._meta.model_name}"
        assert admin_client.get(reverse(f"{view}_changelist"), {"q": "alice"}).status_code == 200
        page = reverse(f"{view}_change", args=[record.pk])
        assert admin_client.get(page).status_code == 200
        assert admin_client.post(page).status_code == 403
