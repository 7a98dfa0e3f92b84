"""A missing cache value is computed once for any number of concurrent callers."""

import asyncio
import threading

import pytest
from django.core.cache import cache, caches
from django.db import transaction

from distlock import Lock, LockBusy, LockLost, list_locks
from distlock.cache import aget_or_set, get_or_set
from distlock.testing import capture_locks, lose
from scripts.lib.waiting import wait_until
from tests.support.threads import start_thread

CALLER_COUNT = 25


def count_waiters():
    return sum(lock.waiters for lock in list_locks("cache:"))


@pytest.fixture(params=["sync", "async"])
def cache_getter(request):
    if request.param == "sync":
        return get_or_set
    return lambda *args, **kwargs: asyncio.run(aget_or_set(*args, **kwargs))


def compute_after_all_misses():
    cache.incr("computations")
    wait_until(lambda: count_waiters() == 4 * CALLER_COUNT - 1 or cache.get("computations") > 1)
    return "page"


def fetch_in_threads():
    callers = [
        start_thread(get_or_set, "key", compute_after_all_misses) for _ in range(CALLER_COUNT)
    ]
    return [caller.result(60) for caller in callers]


def fetch_in_tasks():
    async def fetch_values():
        callers = [aget_or_set("key", compute_value) for _ in range(CALLER_COUNT)]
        return await asyncio.gather(*callers)

    async def compute_value():
        return await asyncio.to_thread(compute_after_all_misses)

    return asyncio.run(fetch_values())


def test_concurrent_misses_across_processes_compute_once(spawn):
    cache.set("computations", 0)
    processes = [spawn(fetch_values) for fetch_values in (fetch_in_threads, fetch_in_tasks) * 2]
    assert [process.result(60) for process in processes] == [["page"] * CALLER_COUNT] * 4
    assert cache.get("computations") == 1


@pytest.mark.parametrize("value", [None, 0, "", [], len])
def test_any_value_is_cached_and_a_hit_acquires_no_lock(cache_getter, value):
    assert cache_getter("key", lambda: value) == value
    with capture_locks() as acquired_names:
        assert cache_getter("key", pytest.fail) == value
    assert acquired_names == []


def test_exception_is_not_cached_and_the_next_caller_computes(cache_getter, in_thread):
    computing = threading.Event()

    def raise_after_wait():
        computing.set()
        wait_until(count_waiters)
        raise ZeroDivisionError

    first = in_thread(cache_getter, "key", raise_after_wait)
    assert computing.wait(30)
    assert get_or_set("key", lambda: "second") == "second"
    with pytest.raises(ZeroDivisionError):
        first.result(30)
    assert list_locks() == []


def test_wait_times_out_and_other_keys_are_not_blocked(cache_getter, in_thread):
    def compute_value():
        with pytest.raises(LockBusy):
            in_thread(lambda: cache_getter("key", "late", wait=0.05)).result(30)
        assert in_thread(lambda: cache_getter("other", 1, wait=0)).result(30) == 1
        assert in_thread(lambda: cache_getter("key", 2, version=2, wait=0)).result(30) == 2
        return "first"

    assert get_or_set("key", compute_value) == "first"


def test_timeout_version_and_alias_are_passed_to_the_cache(cache_getter, settings):
    other = {**settings.CACHES["default"], "KEY_PREFIX": "other"}
    settings.CACHES = {**settings.CACHES, "other": other}
    assert cache_getter("key", "value", 1000, 7, alias="other") == "value"
    assert 900 < caches["other"].ttl("key", version=7) <= 1000
    assert caches["default"].get("key", version=7) is None


def test_key_may_exceed_the_maximum_lock_name_length(cache_getter):
    assert [cache_getter("k" * 5000 + suffix, suffix) for suffix in "ab"] == ["a", "b"]


def test_value_is_returned_if_the_cache_lock_is_lost(cache_getter):
    def compute_value():
        lose(list_locks()[0].name)
        return "value"

    assert cache_getter("key", compute_value) == "value"


def test_loss_of_an_inner_lock_propagates(cache_getter):
    def compute_value():
        with Lock("inner", using=None):
            lose("inner")

    with pytest.raises(LockLost, match="inner"):
        cache_getter("key", compute_value)


@pytest.mark.django_db(transaction=True)
def test_cache_lock_is_released_before_the_transaction_ends():
    with transaction.atomic():
        get_or_set("key", lambda: "value")
        assert list_locks() == []
