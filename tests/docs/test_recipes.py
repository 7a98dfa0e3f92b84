"""Runs each recipe with only its own imports, and asserts its documented behaviour."""

import hmac
import json
import os
import threading
from contextlib import nullcontext
from datetime import date
from decimal import Decimal
from itertools import groupby
from unittest.mock import Mock

import pytest
from celery import current_app
from django.core.cache import cache
from django.http import HttpResponse
from django.test import RequestFactory
from django.utils import timezone

from distlock import Lock, force_release
from distlock.testing import capture_locks
from scripts.lib.waiting import wait_until
from tests.batching.shop import count_queued_calls
from tests.docs import models
from tests.docs.pages import ROOT, compile_examples, execute_example
from tests.support.locks import find_lock, get_queue_length, is_held
from tests.support.threads import start_thread

pytestmark = pytest.mark.django_db(transaction=True)

post = RequestFactory().post
RECIPES = ROOT / "docs/recipes.md"


def run_concurrently(function, calls):
    futures = [start_thread(function, *arguments) for arguments in calls]
    return [future.result(60) for future in futures]


def test_flash_sale_recipe_does_not_oversell(run_page, admin_user, in_thread):
    page, request = run_page("recipes", "A flash sale"), post("/")
    request.user = admin_user
    with models.Product.get_locked(page.pk):
        buyers = [in_thread(page.buy_product, request, page.pk) for _ in range(8)]
        wait_until(lambda: count_queued_calls() == 8)
    responses = [buyer.result(30) for buyer in buyers]
    assert sorted(response.status_code for response in responses) == [201] * 3 + [410] * 5
    returned_order_ids = {json.loads(response.content).get("order") for response in responses}
    assert returned_order_ids == {None, *models.Order.objects.values_list("pk", flat=True)}
    assert models.Product.objects.get(pk=page.pk).stock == 0


def test_enrolment_recipe_does_not_exceed_seat_count(run_page):
    course = models.Course.objects.create(seats=2)
    run_concurrently(
        run_page("recipes", "Seats on a course").enrol_student,
        [(course.pk, student) for student in range(8)],
    )
    assert course.enrolments.count() == 2


def test_transfer_recipe_handles_opposite_transfers(run_page):
    first_pk, second_pk = (models.Wallet.objects.create(balance=10).pk for _ in range(2))
    run_concurrently(
        run_page("recipes", "A wallet transfer").transfer_money,
        [(first_pk, second_pk, Decimal(2)), (second_pk, first_pk, Decimal(1))] * 4,
    )
    assert [wallet.balance for wallet in models.Wallet.objects.order_by("pk")] == [6, 14]


def test_webhook_recipe_handles_duplicate_deliveries_once(run_page, settings):
    def build_webhook_arguments(secret):
        body = b'{"id": "evt_1"}'
        headers = {"Signature": hmac.new(secret, body, "sha256").hexdigest()}
        return (post("/", body, "application/json", headers=headers),)

    page, settings.WEBHOOK_SECRET = run_page("recipes", "A webhook that arrives twice"), b"secret"
    with capture_locks() as acquired:
        assert (
            page.receive_webhook(*build_webhook_arguments(b"forged")).status_code,
            acquired,
        ) == (
            403,
            [],
        )
    responses = run_concurrently(
        page.receive_webhook, [build_webhook_arguments(b"secret") for _ in range(8)]
    )
    assert {response.status_code for response in responses} == {200}
    page.apply_payment.assert_called_once_with({"id": "evt_1"})


def test_charge_recipe_reuses_idempotency_key_on_retry(run_page):
    page = run_page(
        "recipes",
        "An outside call that must happen once",
        create_charge=Mock(side_effect=[TimeoutError, "ch_1"]),
    )
    with pytest.raises(TimeoutError):
        page.charge_order(7, 10)
    assert [page.charge_order(7, 10), page.charge_order(7, 10)] == ["ch_1"] * 2
    assert [call.kwargs for call in page.create_charge.mock_calls] == [
        {"idempotency_key": "charge:7"}
    ] * 2


def test_receipt_recipe_sends_one_email_after_commit(run_page):
    current_app.conf.update(broker_url="memory://", task_default_queue="examples")
    page, pk = (
        run_page("recipes", "An email or a task after the commit"),
        models.Wallet.objects.create(balance=0).pk,
    )
    for _ in range(2):
        page.credit_wallet("evt_1", pk, 5)
    with current_app.connection() as broker, broker.SimpleQueue("examples", no_ack=True) as queue:
        [message] = [queue.get_nowait() for _ in range(queue.qsize())]
    for _ in range(2):
        page.email_receipt.apply(message.payload[0]).get()
    assert models.Wallet.objects.get().balance == 5
    page.send_receipt.assert_called_once_with("evt_1")


def run_leader():
    def run_due_jobs():
        models.Event.objects.create(key=os.getpid())

    namespace = {**vars(models), "run_due_jobs": run_due_jobs}
    for example in compile_examples(RECIPES, "A single leader"):
        execute_example(example, namespace)
    namespace["run_scheduler"]()


def get_leader_pids():
    """Return the pid of each successive leader, in chronological order."""
    pids = models.Event.objects.order_by("pk").values_list("key", flat=True)
    return [int(pid) for pid, _ in groupby(pids)]


def test_leader_recipe_fails_over_after_revocation_or_kill(spawn):
    first = spawn(run_leader)
    wait_until(get_leader_pids)
    second = spawn(run_leader)
    wait_until(lambda: get_queue_length("leader"))
    assert get_leader_pids() == [first.pid]

    assert force_release("leader", find_lock("leader").holders[0].fence)
    wait_until(lambda: get_leader_pids() == [first.pid, second.pid] and get_queue_length("leader"))

    second.kill()
    # `timeout` is half the lease, so this passes only if the crash is detected before expiry.
    wait_until(lambda: get_leader_pids() == [first.pid, second.pid, first.pid], timeout=15)


def test_semaphore_recipe_limits_concurrent_calls(run_page):
    calls, respond = [], threading.Event()
    page = run_page(
        "recipes",
        "A limit on calls to an outside API",
        call_geocoder=lambda address: (calls.append(address), respond.wait(30)),
    )
    callers = start_thread(
        run_concurrently, page.geocode_address, [(number,) for number in range(5)]
    )
    wait_until(lambda: get_queue_length("geocoder") == 2 and len(calls) == 3)
    respond.set()
    callers.result(60)
    assert len(calls) == 5


def test_migration_example_waits_for_legacy_cache_lock(run_page):
    page = run_page("recipes", "Moving from another lock")
    with cache.lock(f"product:{page.pk}", timeout=30):
        restock_future = start_thread(page.restock_product, page.pk)
        with pytest.raises(TimeoutError):
            restock_future.result(0.3)
    restock_future.result(30)
    assert models.Product.objects.get(pk=page.pk).stock == 4


def test_both_migration_stages_of_task_acquire_same_lock(namespace):
    held_states = []
    namespace["ship_order"] = lambda order_id: held_states.append(is_held(f"order:{order_id}"))
    for example in compile_examples(RECIPES, "Moving from another lock"):
        execute_example(example, namespace)
        if "fulfil_order" in namespace:
            namespace["fulfil_order"](7)
    assert held_states == [True, True]


def test_booking_recipe_rejects_only_overlapping_ranges(run_page):
    book_room = run_page("recipes", "Overlapping date ranges").book_room
    pk = models.Room.objects.create().pk
    ranges = [(pk, date(2030, 5, day), date(2030, 5, day + 10)) for day in range(5, 11)]
    [booking] = filter(None, run_concurrently(book_room, ranges))
    assert book_room(pk, date(2030, 5, 1), date(2030, 5, 30)) is None
    assert book_room(pk, date(2030, 5, 1), booking.start)
    assert book_room(pk, booking.end, date(2030, 5, 30))


@pytest.mark.parametrize("has_lock", [True, False])
def test_race_recipe_passes_only_if_view_has_lock(has_lock, run_page, serve, monkeypatch):
    book_room = run_page("recipes", "Overlapping date ranges").book_room
    if not has_lock:
        monkeypatch.setattr(
            models.Room, "get_locked", lambda pk: nullcontext(models.Room.objects.get(pk=pk))
        )

    def create_booking(request, pk):
        booking = book_room(pk, request.POST["start"], request.POST["end"])
        return HttpResponse(status=201 if booking else 409)

    serve(create_booking, "rooms/<int:pk>/bookings/")
    test_case = run_page("recipes", "Testing a view for races").BookingRaceTests()
    with nullcontext() if has_lock else pytest.raises(AssertionError, match="201"):
        try:
            test_case.test_concurrent_requests_create_one_booking()
        finally:
            test_case.doCleanups()


def run_billing_until_killed():
    def create_invoices(day):
        models.Event.objects.create(key="killed")
        with Lock("billing-started", using=None):
            threading.Event().wait(60)

    namespace = {"create_invoices": create_invoices}
    for example in compile_examples(RECIPES, "Cron on several hosts"):
        execute_example(example, namespace)
    namespace["run_daily_billing"]()


def test_cron_recipe_runs_once_on_another_host_after_crash(run_page, spawn, in_thread):
    page = run_page(
        "recipes",
        "Cron on several hosts",
        create_invoices=lambda day: models.Event.objects.create(key="completed"),
    )
    first_host = spawn(run_billing_until_killed)
    wait_until(Lock("billing-started").is_locked)
    other_hosts = [in_thread(page.run_daily_billing) for _ in range(2)]
    wait_until(lambda: get_queue_length(f"billing:{timezone.localdate()}") == 2)
    first_host.kill()
    for host in other_hosts:
        host.result(30)
    page.run_daily_billing()
    assert models.Event.objects.get().key == "completed"
