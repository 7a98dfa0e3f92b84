"""Concurrent callers share one transaction, and each receives its own result or exception."""

import threading
from functools import partial

import pytest
from django.db import IntegrityError, OperationalError, connection, transaction
from django.http import HttpResponse
from django.test import Client

from distlock import Lock, LockBusy, LockLost, LockUnavailable, batched
from distlock._batching import batch, batched_call
from distlock.testing import capture_locks, held_elsewhere, unavailable
from scripts.lib.waiting import wait_until
from tests.batching.shop import (
    batches,
    count_queued_calls,
    create_seller,
    get_buyers,
    get_outcomes,
    record_sales,
    sell_item,
)
from tests.support.databases import run_query
from tests.support.locks import get_queue_length, is_held, revoke_lock
from tests.support.threads import start_thread
from tests.testapp.models import Coupon, Sale, Ticket

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def raise_error():
    raise ZeroDivisionError


def test_single_caller_runs_immediately_under_lock_in_transaction():
    assert sell_item(1, lambda: (is_held("item:1"), connection.in_atomic_block)) == (True, True)
    assert sell_item(pk=1, buyers="a") == "A"
    assert not is_held("item:1")


def test_waiters_share_one_hold_in_fifo_order(hold_and_queue):
    with capture_locks() as acquired, hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in "abcde"]
        wait_until(lambda: get_queue_length("item:1") == 1)
    assert get_outcomes(futures) == list("ABCDE")
    assert batches == [list("abcde")] and get_buyers() == "abcde"
    assert len(acquired) <= 2


def test_batch_size_is_limited_to_max_size(hold_and_queue):
    sell_in_pairs = create_seller(max_size=2)
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_in_pairs, 1, buyer) for buyer in "abcde"]
    assert get_outcomes(futures) == list("ABCDE")
    assert batches == [["a", "b"], ["c", "d"], ["e"]]


def test_batch_keeps_queue_position_among_other_waiters(hold_and_queue, in_thread):
    def acquire_plain_lock():
        with Lock("item:1", wait=30):
            batches.append("plain")

    with hold_and_queue() as enqueue_call:
        first = enqueue_call(sell_item, 1, "a")
        wait_until(lambda: get_queue_length("item:1") == 1)
        other = in_thread(acquire_plain_lock)
        wait_until(lambda: get_queue_length("item:1") == 2)
    assert get_outcomes([first, other]) == ["A", None]
    assert batches == [["a"], "plain"]


def test_results_are_delivered_after_commit_and_callbacks(hold_and_queue):
    observed = []

    def register_callback():
        transaction.on_commit(lambda: observed.append([future.done() for future in futures]))

    def sell_and_get_buyers(buyer):
        sell_item(1, buyer)
        return get_buyers()

    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(sell_and_get_buyers, buyer) for buyer in ("a", register_callback, "b")
        ]
    assert get_outcomes(futures) == ["a?b"] * 3
    assert observed == [[False] * 3]


def test_exception_result_is_raised_only_in_its_caller(hold_and_queue):
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in ("a", KeyError, "b")]
    assert get_outcomes(futures) == ["A", KeyError, "B"]
    assert len(batches) == 1


def catch_database_error():
    try:
        Sale.objects.create(item_id=None)
    except IntegrityError:
        return "caught"


@pytest.mark.parametrize("index", [0, 3, 7])
@pytest.mark.parametrize(
    ("bad_item", "expected"),
    [
        (raise_error, ZeroDivisionError),
        (partial(Sale.objects.create, item_id=None), IntegrityError),
        (catch_database_error, transaction.TransactionManagementError),
        (partial(transaction.set_rollback, True), None),
    ],
)
def test_failing_item_fails_only_its_caller(hold_and_queue, index, bad_item, expected):
    buyers = [*"abcdefg"[:index], bad_item, *"abcdefg"[index:]]
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in buyers]
    assert get_outcomes(futures) == [*"ABCDEFG"[:index], expected, *"ABCDEFG"[index:]]
    assert get_buyers() == "abcdefg"


def test_slow_failing_item_runs_only_twice(hold_and_queue, monkeypatch):
    monkeypatch.setattr(batch, "SLOW_FAILURE", 0)
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in (raise_error, *"abcdefg")]
    assert get_outcomes(futures) == [ZeroDivisionError, *"ABCDEFG"]
    assert sum("?" in items for items in batches) == 2


def test_batch_is_not_retried_after_write_to_other_database(hold_and_queue):
    def write_to_other_database():
        Sale.objects.using("sqlite").create(item_id=1, buyer="x")

    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(sell_item, 1, buyer) for buyer in (write_to_other_database, raise_error)
        ]
    assert get_outcomes(futures) == [ZeroDivisionError] * 2
    assert (get_buyers(), get_buyers("sqlite")) == ("", "x")


@pytest.mark.parametrize(
    ("results", "error"),
    [([1], ValueError), ([1] * 3, ValueError), (None, TypeError), ({1: 1, 2: 2}, TypeError)],
)
def test_wrong_result_count_raises_and_rolls_back(hold_and_queue, results, error):
    @batched("item:{pk}", wait=30)
    def return_wrong_results(pk, buyers):
        record_sales(pk, buyers)
        return results

    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(return_wrong_results, 1, buyer) for buyer in "ab"]
    assert get_outcomes(futures) == [error] * 2
    assert "one result for each item" in str(futures[1].exception())
    assert get_buyers() == "" and len(batches) == 1


def test_generator_runs_inside_transaction():
    @batched()
    def generate_results(items):
        for _ in items:
            yield connection.in_atomic_block

    assert generate_results(None) is True


@pytest.mark.postgres
def test_deferred_foreign_key_violation_fails_only_its_caller(hold_and_queue):
    callbacks = []
    register_callback = partial(transaction.on_commit, partial(callbacks.append, "called"))
    buyers = ["a", register_callback, partial(Ticket.objects.create, item_id=404), "b"]
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in buyers]
    assert get_outcomes(futures) == ["A", None, IntegrityError, "B"]
    assert (get_buyers(), callbacks) == ("a?b", ["called"])


@pytest.mark.postgres
def test_deferred_trigger_error_fails_only_its_caller(hold_and_queue):
    run_query(
        "CREATE FUNCTION reject_sale() RETURNS trigger LANGUAGE plpgsql "
        "AS $$ BEGIN RAISE 'rejected'; END $$"
    )
    try:
        run_query(
            "CREATE CONSTRAINT TRIGGER reject_sale AFTER INSERT ON testapp_sale INITIALLY DEFERRED "
            "FOR EACH ROW WHEN (NEW.buyer = 'x') EXECUTE FUNCTION reject_sale()"
        )
        with hold_and_queue() as enqueue_call:
            futures = [enqueue_call(sell_item, 1, buyer) for buyer in "axb"]
        assert get_outcomes(futures)[::2] == ["A", "B"] and get_buyers() == "ab"
        assert "rejected" in str(futures[1].exception())
    finally:
        run_query("DROP FUNCTION reject_sale CASCADE")


def test_retry_does_not_reapply_changes_to_instance_argument(hold_and_queue):
    @batched("item:1", wait=30)
    def add_amounts(coupon, amounts):
        coupon.spent += sum(amounts)
        coupon.notes.extend(amounts)
        coupon.save()
        return [1 / amount for amount in amounts]

    pk = Coupon.objects.create().pk
    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(add_amounts, Coupon.objects.get(pk=pk), amount) for amount in (1, 0, 2, 4)
        ]
    assert get_outcomes(futures) == [1, ZeroDivisionError, 0.5, 0.25]
    assert Coupon.objects.values_list("spent", "notes").get() == (7, [1, 2, 4])


@pytest.mark.postgres
def test_commit_with_lost_reply_is_not_retried(hold_and_queue):
    def drop_commit_reply():
        def commit_and_raise(original_commit=connection._commit):
            original_commit()
            raise OperationalError

        connection._commit = commit_and_raise

    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in ("a", drop_commit_reply)]
    assert get_outcomes(futures) == [OperationalError] * 2
    assert get_buyers() == "a?" and len(batches) == 1


def test_callback_error_does_not_affect_results_or_other_callbacks(hold_and_queue, caplog):
    called = []
    buyers = [partial(transaction.on_commit, f) for f in (raise_error, partial(called.append, 1))]
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in buyers]
    assert get_outcomes(futures) == [None, None]
    assert called == [1] and "on_commit callback" in caplog.text


def test_lock_loss_rolls_back_batch_and_fails_all_callers(hold_and_queue):
    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(sell_item, 1, buyer)
            for buyer in ("a", partial(revoke_lock, "item:1"), "b")
        ]
    assert get_outcomes(futures) == [LockLost] * 3
    assert get_buyers() == "" and len(batches) == 1
    assert len({id(future.exception()) for future in futures}) == 3


def test_batch_is_not_retried_after_query_detects_lock_loss(hold_and_queue):
    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(sell_item, 1, buyer)
            for buyer in (partial(revoke_lock, "item:1"), get_buyers)
        ]
    assert get_outcomes(futures) == [LockLost] * 2 and len(batches) == 1


def test_lock_busy_in_batch_is_not_retried_per_item(hold_and_queue):
    def raise_busy():
        raise LockBusy("item:1")

    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in ("a", raise_busy)]
    assert get_outcomes(futures) == [LockBusy] * 2 and len(batches) == 1


def test_wait_statistics_include_every_caller(hold_and_queue, monkeypatch):
    waits = []
    monkeypatch.setattr(batched_call, "emit", lambda event: waits.append(event.source))
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in "abc"]
    assert get_outcomes(futures) == list("ABC")
    subjects = [(source.pattern, source.name, source.label) for source in waits]
    assert subjects == [("item:{pk}", "item:1", b"tests.batching.shop.record_sales")] * 2


@pytest.mark.postgres  # MySQL fences even a transaction with no query
def test_lock_loss_detected_at_release_raises_lock_lost(lock_redis):
    @batched("item:1")
    def flush_redis(items):
        lock_redis.flushall()
        return items

    with pytest.raises(LockLost):
        flush_redis(1)


def test_batch_is_fenced_against_later_holder(lock_redis):
    @batched("item:{pk}")
    def sell_after_successor(pk, buyers):
        lock_redis.flushall()
        start_thread(sell_item, 1, "b").result(30)
        return record_sales(pk, buyers)

    with pytest.raises(LockLost):
        sell_after_successor(1, "a")
    assert get_buyers() == "b"


def test_timed_out_callers_are_skipped_and_error_reports_holder(hold_and_queue):
    sell_with_timeout = create_seller(wait=0.2)
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_with_timeout, 1, buyer) for buyer in "abc"]
        assert get_outcomes(futures) == [LockBusy] * 3
        assert all("pid" in future.exception().holder for future in futures)
    assert sell_with_timeout(1, "d") == "D" and get_buyers() == "d"


def test_caller_timeout_is_ignored_after_batch_starts(hold_and_queue):
    proceed, sell_with_timeout = threading.Event(), create_seller(wait=1)
    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(sell_with_timeout, 1, buyer) for buyer in (partial(proceed.wait, 30), "a")
        ]
    wait_until(lambda: batches)
    with pytest.raises(LockBusy):  # the batched callers' `wait` also expires during this call
        sell_with_timeout(1, "late")
    proceed.set()
    assert get_outcomes(futures) == [True, "A"]


def test_redis_outage_raises_lock_unavailable_in_all_callers(in_thread):
    sell_with_timeout = create_seller(wait=0.3)
    with unavailable():
        assert (
            get_outcomes([in_thread(sell_with_timeout, 1, buyer) for buyer in "abc"])
            == [LockUnavailable] * 3
        )


def test_max_waiters_counts_batched_callers(hold_and_queue):
    sell_with_limit = create_seller(max_waiters=2)
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_with_limit, 1, buyer) for buyer in "abc"]
        assert get_outcomes(futures[2:]) == [LockBusy] and count_queued_calls() == 2
    assert get_outcomes(futures[:2]) == ["A", "B"]


def test_request_with_committed_item_gets_no_retry_response(hold_and_queue, serve, settings):
    def handle_request(request):
        sell_item(1, "b")
        with Lock("other", wait=0):
            return HttpResponse()

    settings.MIDDLEWARE = ["distlock.middleware.LockErrorMiddleware"]
    serve(handle_request)
    with held_elsewhere("other"):
        with hold_and_queue() as enqueue_call:
            futures = [enqueue_call(sell_item, 1, "a"), enqueue_call(Client().post, "/")]
        assert get_outcomes(futures) == ["A", LockBusy]
    assert futures[1].exception().after_commit


@pytest.mark.postgres
def test_waiters_return_pooled_connections(hold_and_queue, monkeypatch):
    monkeypatch.setitem(
        connection.settings_dict, "OPTIONS", {"pool": {"min_size": 1, "max_size": 1}}
    )

    def query_and_sell(buyer):
        Sale.objects.exists()
        return sell_item(1, buyer)

    connection.close()
    try:
        with hold_and_queue() as enqueue_call:
            futures = [enqueue_call(query_and_sell, buyer) for buyer in "abc"]
        assert get_outcomes(futures) == list("ABC")
    finally:
        connection.close_pool()


def test_method_calls_are_batched_per_instance(hold_and_queue):
    class Seller:
        pk = 1

        @batched("item:{self.pk}", wait=30)
        def sell_item(self, buyers):
            return record_sales(self.pk, buyers)

    first_seller, second_seller = Seller(), Seller()
    with hold_and_queue() as enqueue_call:
        futures = [
            enqueue_call(first_seller.sell_item, "a"),
            enqueue_call(second_seller.sell_item, "b"),
            enqueue_call(first_seller.sell_item, "c"),
        ]
    assert get_outcomes(futures) == list("ABC")
    assert sorted(batches) == [["a", "c"], ["b"]]


async def process_items_async(items): ...


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (lambda: batched(record_sales)(1, "a"), "needs its parentheses"),
        (lambda: batched(max_size=0), "max_size must be at least 1"),
        (lambda: batched(atomic=False), "one transaction"),
        (lambda: batched(using=None), "one transaction"),
        (lambda: batched()(process_items_async), "await its acall"),
        (lambda: batched()(lambda *items: items), "last positional parameter"),
        (lambda: batched("{buyers}")(record_sales), "besides its items, which has: pk"),
        (lambda: sell_item(1), "missing a required argument: 'buyers'"),
    ],
)
def test_misuse_raises_a_descriptive_error(invalid_call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        invalid_call()
