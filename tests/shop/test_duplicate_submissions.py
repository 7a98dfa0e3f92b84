from functools import partial
from uuid import uuid4

from django.core.management import call_command
from django.db import connection
from django.db.migrations.loader import MigrationLoader

from scripts.lib.waiting import wait_until
from shop import purchases, stock, wallets
from shop.models import LedgerEntry, Order
from tests.batching.shop import count_queued_calls
from tests.shop.helpers import (
    add_to_cart,
    build_purchase,
    clone_client,
    create_paid_order,
    create_reserved_order,
    get_balance,
    get_cart_contents,
    get_cart_form_data,
    reload_instance,
    run_concurrently,
    submit_form,
)
from tests.support.locks import hold_in_thread


def submit_duplicates(client, view, *arguments, **fields):
    """Submit one form four times concurrently, and return the final paths after redirects."""
    fields.setdefault("key", uuid4())
    submissions = [
        partial(submit_form, clone_client(client), view, *arguments, **fields) for _ in range(4)
    ]
    return {page.request["PATH_INFO"] for page in run_concurrently(*submissions)}


def test_duplicate_purchases_create_one_order(client, padlock):
    assert submit_duplicates(client, "buy", padlock.pk, quantity=2) == {
        Order.objects.get().get_absolute_url()
    }
    assert reload_instance(padlock).stock == 3


def test_duplicate_purchases_in_one_batch_create_one_order(alice, bob, padlock, in_thread):
    duplicated, oversized = build_purchase(alice, padlock, 2), build_purchase(bob, padlock, 4)
    with hold_in_thread(padlock):
        calls = []
        for request in (duplicated, duplicated, oversized, build_purchase(bob, padlock, 3)):
            calls.append(in_thread(purchases.buy_product, padlock.pk, request))
            wait_until(lambda: count_queued_calls() == len(calls))
    first, duplicate_error, stock_error, last = (
        call.exception(30) or call.result() for call in calls
    )
    assert duplicate_error.url == first.get_absolute_url() and "only 3 left" in str(stock_error)
    assert set(Order.objects.all()) == {first, last} and reload_instance(padlock).stock == 0


def test_duplicate_purchase_of_last_unit_is_not_reported_as_sold_out(client, padlock):
    key = uuid4()
    submit_form(client, "buy", padlock.pk, quantity=5, key=key)
    submit_form(client, "buy", padlock.pk, quantity=1)
    assert stock.is_sold_out(padlock.pk)
    assert "already placed" in submit_form(client, "buy", padlock.pk, quantity=5, key=key).text


def test_same_key_for_two_products_creates_one_order(client, padlock, bolt):
    submit_purchase = partial(submit_form, quantity=1, key=uuid4())
    run_concurrently(
        *(
            partial(submit_purchase, clone_client(client), "buy", product.pk)
            for product in (padlock, bolt)
        )
    )
    assert Order.objects.count() == 1
    assert reload_instance(padlock).stock + reload_instance(bolt).stock == 9


def test_duplicate_cart_additions_apply_once(client, alice, padlock):
    assert submit_duplicates(client, "add_to_cart", padlock.pk, quantity=2) == {"/cart/"}
    assert get_cart_contents(alice) == {"Padlock": 2}


def test_duplicate_checkout_does_not_restore_cart_lines(client, alice, padlock):
    add_to_cart(alice, padlock)
    form = get_cart_form_data(client) | {"key": uuid4()}
    submit_form(client, "check_out", **form)
    assert "already placed" in submit_form(client, "check_out", **form).text
    assert get_cart_contents(alice) == {}


def test_duplicate_cancellations_restock_once(client, alice, padlock):
    submit_duplicates(client, "cancel", create_reserved_order(alice, padlock, 2).pk)
    assert reload_instance(padlock).stock == 5


def test_duplicate_checkouts_create_one_order(client, alice, padlock):
    add_to_cart(alice, padlock, 2)
    assert submit_duplicates(client, "check_out", **get_cart_form_data(client)) == {
        Order.objects.get().get_absolute_url()
    }
    assert reload_instance(padlock).stock == 3


def test_duplicate_payments_charge_once(client, alice, padlock):
    submit_duplicates(client, "pay", create_reserved_order(alice, padlock).pk)
    assert get_balance(alice) == "89.90"
    assert LedgerEntry.objects.filter(amount__lt=0).count() == 1


def test_duplicate_refunds_credit_once(client, alice, padlock):
    submit_duplicates(client, "refund", create_paid_order(alice, padlock).pk)
    assert (get_balance(alice), reload_instance(padlock).stock) == ("100.00", 5)


def test_duplicate_top_ups_credit_once(client, alice):
    assert submit_duplicates(client, "top_up", amount="5") == {"/wallet/"}
    assert get_balance(alice) == "105.00"


def test_duplicate_transfers_apply_once(client, alice, bob):
    assert submit_duplicates(client, "transfer", recipient="bob", amount="5") == {"/wallet/"}
    assert (get_balance(alice), get_balance(bob)) == ("95.00", "105.00")


def test_duplicates_of_reused_key_with_different_amount_apply_once(client, alice):
    submit_form(client, "top_up", amount="5", key=(key := uuid4()))
    submit_duplicates(client, "top_up", amount="6", key=key)
    assert get_balance(alice) == "111.00"


def test_key_used_before_migration_is_still_idempotent(client, alice):
    key, initial_migration = uuid4(), ("shop", "0001_initial")
    wallet = wallets.get_wallet(alice)
    try:
        call_command("migrate", *initial_migration, verbosity=0)
        historical_model = (
            MigrationLoader(connection)
            .project_state(initial_migration)
            .apps.get_model("shop.LedgerEntry")
        )
        historical_model.objects.create(wallet_id=wallet.pk, amount=5, memo="Top-up", key=key)
    finally:
        call_command("migrate", "shop", verbosity=0)
    entry_count = LedgerEntry.objects.count()
    assert "already sent" in submit_form(client, "top_up", amount="5", key=key).text
    assert LedgerEntry.objects.count() == entry_count
