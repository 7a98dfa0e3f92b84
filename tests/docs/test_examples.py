"""Runs the documentation examples, and asserts their documented behaviour."""

import pytest
from asgiref.sync import async_to_sync
from django.test import RequestFactory

from distlock import LockLost, list_locks
from distlock.testing import held_elsewhere
from scripts.lib.waiting import wait_until
from tests.batching.shop import count_queued_calls
from tests.docs import models
from tests.support.locks import hold_in_thread, revoke_lock

pytestmark = pytest.mark.django_db(transaction=True)

post = RequestFactory().post


def get_stock(page):
    return models.Product.objects.get(pk=page.pk).stock


def test_index_example_sells_one_unit(run_page):
    page = run_page("index")
    assert (page.is_sold, get_stock(page)) == (True, 2)


def test_locks_examples_run_and_release_all_locks(run_page):
    page = run_page("locks")
    assert page.send_report.call_args.kwargs["token"] > 0
    page.upload_export.assert_called_once_with()
    assert page.product_count == 2
    async_to_sync(page.clear_stock)()
    assert get_stock(page) == 0
    assert list_locks() == []


def test_views_examples_return_documented_responses(run_page):
    page = run_page("views")
    statuses = [page.buy_product(post("/"), pk=page.pk).status_code for _ in range(4)]
    assert (statuses, get_stock(page)) == ([200, 200, 200, 410], 0)
    assert page.RestockView.as_view()(post("/"), pk=page.pk).status_code == 200
    assert async_to_sync(page.refresh_feed)(post("/")).status_code == 200
    assert page.issue_invoice(7) == models.Event.objects.get()
    with held_elsewhere(f"shop.product:{page.pk}"):
        assert page.buy_product(post("/"), pk=page.pk).status_code == 409


def test_models_examples_update_stock(run_page):
    page = run_page("models")
    assert (page.total_stock, get_stock(page)) == (12, 5)
    async_to_sync(page.restock_product)(page.pk)
    assert get_stock(page) == 6


def test_models_example_records_failure_after_lock_lost(run_page):
    def import_rows():
        revoke_lock("import")
        models.Event.objects.create(key="row")

    with pytest.raises(LockLost):
        run_page(
            "models",
            import_rows=import_rows,
            record_failure=lambda: models.Event.objects.create(key="failed"),
        )
    assert models.Event.objects.get().key == "failed"


def test_batches_example_returns_result_or_error_per_caller(run_page, in_thread):
    page, pk = run_page("batches"), models.Wallet.objects.create(balance=10).pk
    callers = []
    with hold_in_thread(f"wallet:{pk}"):
        for pay, amount in [
            (page.pay_amount, 4),
            (page.pay_amount, 7),
            (async_to_sync(page.apay_amount), 5),
        ]:
            callers.append(in_thread(pay, pk, amount))
            wait_until(lambda: count_queued_calls() == len(callers))
    assert [callers[0].result(30), callers[2].result(30)] == [6, 1]
    assert isinstance(callers[1].exception(30), ValueError)
    assert [call.args for call in page.send_receipt.delay_on_commit.mock_calls] == [
        (pk, 4),
        (pk, 5),
    ]
    assert models.Wallet.objects.get().balance == 1


def test_once_examples_are_idempotent(run_page):
    page = run_page("once")
    assert [page.record_payment({"id": 1, "amount": 5}) for _ in range(2)] == [
        models.Event.objects.get().pk
    ] * 2
    assert page.charge_order(7) == page.charge_order(7)
    first, replay = (page.create_order(post("/", headers={"Idempotency-Key": "k"})) for _ in "12")
    assert (first.content, replay["Idempotent-Replayed"]) == (replay.content, "true")
    assert models.Event.objects.count() == 3


def test_scope_example_separates_accounts(run_page, admin_user):
    page = run_page("once")
    for account in ("a", "b", "a"):
        request = post("/", headers={"Idempotency-Key": "k", "X-Account": account})
        request.user = admin_user
        assert page.create_payment(request).status_code == 201
    assert models.Event.objects.count() == 2


def test_key_function_example_prefixes_tenant(run_page):
    page = run_page("deployment", CACHES={})
    page.tenant.set("acme")
    assert page.add_tenant_prefix("a") == "acme/a"
