"""`distributed=True`: callers share batches through Redis, and the database decides outcomes."""

import asyncio
import os
import time
from decimal import Decimal
from functools import partial

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core.exceptions import ImproperlyConfigured, ValidationError
from django.db import OperationalError, connections, transaction
from django.utils import timezone, translation

from distlock import LockBusy, LockError, LockUnavailable, batched
from distlock._batching.distributed import call, records
from distlock._batching.distributed.call import DistributedCall
from distlock.models import BatchRecord
from distlock.testing import held_elsewhere, unavailable
from scripts.lib.cluster import Cluster
from scripts.lib.waiting import wait_until
from tests.batching.shop import batches, count_queued_calls, get_buyers, get_outcomes, record_sales
from tests.support.locks import hold_in_thread
from tests.testapp.models import Sale

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


class SoldOutError(Exception):
    def __init__(self, name, url):
        super().__init__(f"{name} is sold out")
        self.url = url


def raise_error(error):
    raise error


#: By buyer, a callable that returns the result.
ACTIONS = {
    "raise": lambda: raise_error(KeyError("k", 7)),
    "raise-object": lambda: raise_error(KeyError(object())),
    "sold-out": lambda: SoldOutError("Tea", "/tea/"),
    "invalid": lambda: ValidationError(translation.gettext_lazy("Too many"), code="limit"),
    "missing": lambda: Sale.objects.get(pk=-1),
    "object": object,
    "large": lambda: "x" * 100_000,
    "oversized": lambda: "x" * 2_000_000,
    "rollback": lambda: transaction.set_rollback(True) or "undone",
    "pid": os.getpid,
    "locale": lambda: (translation.get_language(), timezone.get_current_timezone_name()),
}


def sell_batch(pk, buyers):
    return record_sales(pk, [ACTIONS.get(buyer, buyer) for buyer in buyers])


def create_seller(**options):
    return batched("item:{pk}", distributed=True, **{"wait": 30, **options})(sell_batch)


sell_item = create_seller()


@batched("echo", distributed=True)
def echo_items(argument, items):
    return items


def get_leader_pid():
    return sell_item(1, "pid")


@pytest.fixture(autouse=True)
def _shorten_poll_interval(monkeypatch):
    monkeypatch.setattr(call, "POLL_INTERVAL", 0.05)
    connections.close_all()  # an earlier test's raw SQL would prevent shared batches


@pytest.fixture
def copy_queues(lock_redis):
    """Return a function that saves the queues, and returns a function that restores them."""

    def copy_queues():
        queues = {key: lock_redis.hgetall(key) for key in lock_redis.keys("*:batch:*")}
        assert queues
        return lambda: [lock_redis.hset(key, mapping=fields) for key, fields in queues.items()]

    return copy_queues


def test_callers_share_one_batch_in_fifo_order(hold_and_queue, lock_redis):
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in "abcde"]
        [key] = lock_redis.keys("*:batch:*")
        assert lock_redis.ttl(key) > 0
    assert get_outcomes(futures) == list("ABCDE")
    assert batches == [list("abcde")] and get_buyers() == "abcde"
    wait_until(lambda: not lock_redis.keys("*:batch:*"))


def test_callers_in_different_processes_have_one_leader(spawn, lock_redis):
    with hold_in_thread("item:1"):
        children = [spawn(get_leader_pid) for _ in range(2)]
        wait_until(
            lambda: [lock_redis.hget(k, "count") for k in lock_redis.keys("*:batch:*")] == [b"2"]
        )
    [leader_pid] = {child.result() for child in children}
    assert leader_pid in [child.pid for child in children]


def test_batch_size_is_limited_to_max_size(hold_and_queue):
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(create_seller(max_size=2), 1, buyer) for buyer in "abcde"]
    assert get_outcomes(futures) == list("ABCDE")
    assert batches == [["a", "b"], ["c", "d"], ["e"]]


def test_max_waiters_counts_queued_items(hold_and_queue):
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(create_seller(max_waiters=2), 1, buyer) for buyer in "abc"]
    assert get_outcomes(futures) == ["A", "B", LockBusy]


def test_callers_with_different_contexts_do_not_share(hold_and_queue):
    def sell_in_locale(language, zone):
        with translation.override(language), timezone.override(zone):
            return sell_item(1, "locale")

    locales = [("de", "UTC"), ("fr", "UTC"), ("de", "Asia/Tokyo"), ("de", "UTC")]
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_in_locale, *locale) for locale in locales]
    assert get_outcomes(futures) == locales
    assert sorted(map(len, batches)) == [1, 1, 2]


@pytest.mark.parametrize(
    ("buyer", "error_class", "message"),
    [
        ("raise", KeyError, "('k', 7)"),
        ("missing", Sale.DoesNotExist, "does not exist"),
        ("raise-object", TypeError, "object in the KeyError's arguments cannot be stored"),
        ("object", TypeError, "object in the result cannot be stored"),
        ("oversized", ValueError, "at most 1 MB"),
    ],
)
def test_bad_item_fails_only_its_caller(hold_and_queue, buyer, error_class, message):
    with hold_and_queue() as enqueue_call:
        first, bad, last = (enqueue_call(sell_item, 1, name) for name in ("a", buyer, "b"))
    assert get_outcomes([first, last]) == ["A", "B"]
    assert isinstance(error := bad.exception(30), error_class) and message in str(error)
    assert "Traceback" in str(error.__cause__)
    assert get_buyers() == "ab"


def test_follower_receives_returned_exceptions_and_large_results(hold_and_queue):
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, b) for b in ("a", "sold-out", "invalid", "large")]
    sold_out, invalid = futures[1].exception(30), futures[2].exception(30)
    assert type(sold_out) is SoldOutError
    assert (sold_out.args, sold_out.url) == (("Tea is sold out",), "/tea/")
    assert (invalid.messages, invalid.code) == (["Too many"], "limit")
    assert futures[3].result(30) == "x" * 100_000


def test_item_that_requests_rollback_returns_its_result(hold_and_queue):
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in ("a", "rollback", "b")]
    assert get_outcomes(futures) == ["A", "undone", "B"]
    assert get_buyers() == "ab"


def test_in_memory_redis_supports_distributed_batches(settings):
    settings.DISTLOCK = {"URL": "memory://"}
    assert sell_item(1, "a") == "A"
    assert BatchRecord.objects.get().result


@pytest.mark.slow
def test_callers_share_batch_on_cluster(settings, in_thread):
    with Cluster() as cluster, cluster.create_client() as client:
        settings.DISTLOCK = cluster.get_settings()
        with hold_in_thread("item:1"):
            futures = [in_thread(sell_item, 1, buyer) for buyer in "abc"]
            get_keys = partial(client.keys, "*:batch:*", target_nodes=client.PRIMARIES)
            wait_until(lambda: [client.hget(key, "count") for key in get_keys()] == [b"3"])
        assert get_outcomes(futures) == list("ABC")
        assert len(batches) == 1


def test_values_are_serialized_also_inside_transaction():
    item = {"price": Decimal("1.50"), 7: (b"x", None)}
    assert echo_items(1, item) == item
    with transaction.atomic():
        assert (result := echo_items(1, item)) == item and result is not item
        with pytest.raises(TypeError, match=r"Sale in the item for .*Pass its primary key"):
            echo_items(1, Sale())
        with pytest.raises(TypeError, match="object in the arguments of"):
            echo_items(object(), 1)
        with pytest.raises(ValueError, match="at most 1 MB"):
            echo_items(1, "x" * 2_000_000)


def test_invalid_declarations_are_rejected():
    with pytest.raises(TypeError, match="top level"):
        batched(distributed=True)(lambda items: items)
    with pytest.raises(ValueError, match="exclusive"):
        batched(distributed=True, shared=True)
    with pytest.raises(TypeError, match="True or False"):
        batched(distributed="yes")


def test_test_helpers_raise_lock_errors_without_waiting():
    with held_elsewhere("item:1"), pytest.raises(LockBusy):
        sell_item(1, "a")
    with unavailable(), pytest.raises(LockUnavailable):
        sell_item(1, "a")
    assert get_buyers() == ""


def test_items_are_queued_again_after_redis_loses_them(hold_and_queue, lock_redis):
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in "abc"]
        lock_redis.delete(*lock_redis.keys("*:batch:*"))
    assert get_outcomes(futures) == list("ABC")
    assert sorted(get_buyers()) == list("abc")


def test_lost_replies_are_recovered_from_database(hold_and_queue, monkeypatch):
    def drop_replies_once(self, mailbox, replies):
        monkeypatch.undo()

    monkeypatch.setattr(DistributedCall, "_send_replies", drop_replies_once)
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in "abc"]
    assert get_outcomes(futures) == list("ABC")
    assert batches == [list("abc")] and get_buyers() == "abc"


def test_committed_items_are_not_applied_again_after_redis_rolls_back(hold_and_queue, copy_queues):
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in "ab"]
        restore_queues = copy_queues()
    assert get_outcomes(futures) == ["A", "B"]
    restore_queues()
    assert sell_item(1, "c") == "C"
    assert batches[1] == list("abc") and get_buyers() == "abc"


def test_timed_out_items_are_never_applied_after_redis_rolls_back(hold_and_queue, copy_queues):
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(create_seller(wait=0.5), 1, buyer) for buyer in "ab"]
        restore_queues = copy_queues()
        assert get_outcomes(futures) == [LockBusy, LockBusy]
        wait_until(lambda: not count_queued_calls())
    restore_queues()
    assert sell_item(1, "c") == "C"
    assert get_buyers() == "c"


def test_caller_outlasts_its_wait_once_its_batch_has_begun(hold_and_queue, monkeypatch):
    monkeypatch.setitem(ACTIONS, "slow", lambda: time.sleep(1.3))
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(create_seller(wait=0.7), 1, buyer) for buyer in ("slow", "b")]
    assert get_outcomes(futures) == [None, "B"]
    assert len(batches) == 1


def test_callers_get_results_if_reply_to_commit_is_lost(hold_and_queue, monkeypatch):
    def lose_commit_reply():
        database = transaction.get_connection()
        commit = database._commit

        def commit_and_fail():
            del database._commit
            commit()
            raise OperationalError("the connection was closed")

        database._commit = commit_and_fail

    monkeypatch.setitem(ACTIONS, "lose", lose_commit_reply)
    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in ("a", "lose")]
    assert get_outcomes(futures) == ["A", None]
    assert get_buyers() == "a?"


def test_async_callers_share_batch_and_cancelled_item_is_never_applied(copy_queues):
    async def sell_concurrently():
        with hold_in_thread("item:1"):
            tasks = []
            for buyer in "abc":
                tasks.append(asyncio.create_task(sell_item.acall(1, buyer)))
                await asyncio.to_thread(wait_until, lambda: count_queued_calls() == len(tasks))
            restore_queues = await sync_to_async(copy_queues)()
            tasks[0].cancel()
            await asyncio.wait(tasks[:1])
            restore_queues()
        return tasks[0].cancelled(), await asyncio.gather(*tasks[1:])

    assert async_to_sync(sell_concurrently)() == (True, ["B", "C"])
    assert get_buyers() == "bc"


def test_expired_item_is_rolled_back(monkeypatch):
    monkeypatch.setattr(records, "ITEM_TTL", -1)
    with pytest.raises(TimeoutError, match="rolled back"):
        sell_item(1, "a")
    assert get_buyers() == ""


def test_outcome_is_unknown_after_its_record_may_have_been_pruned():
    with pytest.raises(LockError, match="unknown") as raised:
        records.withdraw_item("default", "id", int(time.time()) - records.MAX_CLOCK_SKEW - 1)
    assert raised.value.after_commit


def test_leader_prunes_expired_records(monkeypatch):
    monkeypatch.setattr(records, "_prune_at", {})
    BatchRecord.objects.create(id="old", expires_at=1, result=b"")
    BatchRecord.objects.create(id="recent", expires_at=int(time.time()) - 1, result=b"")
    sell_item(1, "a")
    assert list(BatchRecord.objects.filter(result=b"").values_list("id", flat=True)) == ["recent"]


def test_missing_table_error_names_the_fix(monkeypatch):
    monkeypatch.setattr(records, "_INSERT", records._INSERT.replace("batchrecord", "absent"))
    with pytest.raises(ImproperlyConfigured, match="migrate"):
        sell_item(1, "a")
    assert get_buyers() == ""
