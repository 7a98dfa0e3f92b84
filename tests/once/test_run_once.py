"""`run_once` commits the function's writes with its record, and replays the result on a repeat."""

import threading
from collections import OrderedDict, namedtuple
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import uuid4

import pytest
import time_machine
from asgiref.sync import async_to_sync
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from distlock import Lock, LockBusy, LockError, distributed_lock, forget, run_once
from distlock._once import results, run_records
from distlock.models import RunRecord
from distlock.testing import capture_locks, held_elsewhere, unavailable
from scripts.lib.waiting import wait_until
from tests.support.locks import get_queue_length
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@run_once("make:{key}")
def create_item(key, result=None, error=None):
    pk = Item.objects.create().pk
    if error:
        raise error
    return pk if result is None else result


@run_once("make:{key}")
async def acreate_item(key):
    return (await Item.objects.acreate()).pk


class ItemFactory:
    @run_once("make:{key}")
    def create_item(self, key):
        return Item.objects.create().pk

    @run_once("make:{key}")
    async def acreate_item(self, key):
        return (await Item.objects.acreate()).pk


def create_item_in_transaction(key):
    with transaction.atomic():
        return create_item(key)


CALL_VARIANTS = {
    "function": create_item,
    "method": ItemFactory().create_item,
    "async function": async_to_sync(acreate_item),
    "async method": async_to_sync(ItemFactory().acreate_item),
    "in a transaction": create_item_in_transaction,
    "inside a lock": distributed_lock("outer", atomic=True, wait=30)(lambda key: create_item(key)),
    "inside its own lock": distributed_lock("make:{key}", wait=30)(lambda key: create_item(key)),
}


@pytest.mark.parametrize("call", CALL_VARIANTS.values(), ids=CALL_VARIANTS)
def test_concurrent_and_later_calls_return_first_result(call, in_thread):
    first = {future.result(30) for future in [in_thread(call, 1) for _ in range(6)]}
    assert first == {call(1)} == {Item.objects.get().pk}
    assert call(2) not in first


def test_duplicate_runs_one_query_and_first_run_adds_two():
    def count_queries(function):
        with CaptureQueriesContext(connection) as queries:
            function(1)
        return len(queries)

    locked = distributed_lock("other", atomic=True)(create_item.__wrapped__)
    assert count_queries(create_item) == count_queries(locked) + 2
    with unavailable(), capture_locks() as acquired:
        assert (count_queries(create_item), acquired) == (1, [])


def test_duplicate_call_waits_without_executing_function(in_thread):
    runs, finish = [], threading.Event()

    @run_once("job", wait=30)
    def run_job():
        runs.append(1)
        assert finish.wait(30)
        return len(runs)

    calls = [in_thread(run_job), in_thread(run_job)]
    wait_until(lambda: get_queue_length("job"))
    finish.set()
    assert ([call.result(30) for call in calls], runs) == ([1, 1], [1])
    with held_elsewhere("make:1"), pytest.raises(LockBusy):
        create_item(1)


@pytest.mark.parametrize("flush", [False, True], ids=["Redis intact", "Redis flushed"])
def test_run_completed_between_lookup_and_acquisition_is_not_repeated(
    monkeypatch, in_thread, lock_redis, flush
):
    find, runs = run_records.find_records, []

    @run_once("job")
    def run_job():
        runs.append(1)
        return Item.objects.create().pk

    def find_then_run_concurrently(*args):
        monkeypatch.undo()
        record = find(*args)
        in_thread(run_job).result(30)
        if flush:
            lock_redis.flushall()
        return record

    monkeypatch.setattr(run_records, "find_records", find_then_run_concurrently)
    assert (run_job(), len(runs)) == (Item.objects.get().pk, 1 + flush)


def test_exception_or_rollback_writes_no_record():
    with pytest.raises(KeyError):
        create_item(1, error=KeyError)
    with pytest.raises(KeyError), transaction.atomic():
        assert create_item(1) == create_item(1)
        raise KeyError
    run_once("make:1")(lambda: transaction.set_rollback(True))()
    assert not (Item.objects.exists() or RunRecord.objects.exists())


def test_failed_async_run_rolls_back_and_can_be_retried():
    @run_once("job")
    async def run_job(should_fail):
        await Item.objects.acreate()
        assert not should_fail

    with pytest.raises(AssertionError):
        async_to_sync(run_job)(True)
    async_to_sync(run_job)(False)
    async_to_sync(run_job)(False)
    assert Item.objects.count() == 1


def test_recursive_call_raises_and_rolls_back():
    with pytest.raises(LockError, match="call of itself"):
        run_once("make:1")(lambda: create_item(1))()
    assert not Item.objects.exists()


MIXED_TYPE_RESULT = {
    1: (Decimal("1.50"), uuid4(), b"\0\xff", {"dict": []}, frozenset([1]), {2}),
    (1, "a"): [
        date.today(),
        time(1),
        datetime.now(UTC),
        timedelta(days=-1),
        1e400,
        2**70,
        "\0\ud800",
    ],
}


def test_replayed_result_preserves_types():
    create_item(1, MIXED_TYPE_RESULT)
    assert repr(create_item(1)) == repr(MIXED_TYPE_RESULT)


SCALARS = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(allow_nan=False),
    st.text(),
    st.binary(),
    st.decimals(allow_nan=False),
    st.datetimes(),
    st.timedeltas(),
)


def build_container_strategy(inner):
    keys = st.text() | st.integers()
    return st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner)


@seed(1)
@settings(max_examples=200, database=None, deadline=None)
@given(st.recursive(SCALARS, build_container_strategy, max_leaves=8))
def test_result_serialization_round_trips(value):
    restored = results.loads(results.dumps(value))
    assert (restored, type(restored)) == (value, type(value))


def test_record_storage_format_is_stable():
    create_item("é", OrderedDict(a=(Decimal(1), None)))
    record = RunRecord.objects.get()
    assert (record.pk, record.name) == ("22b8ba4a0d92198035ad91e1c732e7b5", "make:é")
    assert bytes(record.result) == b'{"dict":[["a",{"tuple":[{"Decimal":"1"},null]}]]}'


def create_circular_list():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda: [Item()], "Item in the result .* primary key"),
        (object, "object in the result"),
        (lambda: namedtuple("Pair", "a")(1), "Pair in the result"),
        (lambda: float("nan"), "not be equal"),
        (create_circular_list, "contains itself"),
        (lambda: "x" * 2**20, "at most 1 MB"),
    ],
)
def test_unserializable_result_raises_before_commit(result, message):
    with pytest.raises(ValueError, match=message):
        create_item(1, result())
    assert not (Item.objects.exists() or RunRecord.objects.exists())


def test_record_names_match_exactly_and_use_key_function(settings):
    keys = ["a", "A", "a ", "a\0", "ａ", "a" * 4000]  # noqa: RUF001
    assert [create_item(key) for key in keys] == [create_item(key) for key in keys]
    settings.DISTLOCK = {**settings.DISTLOCK, "KEY_FUNCTION": "acme/{}".format}
    create_item("a")
    assert Item.objects.count() == len(keys) + 1
    assert (forget("make:a"), forget("make:a")) == (True, False)
    create_item("a")
    assert Item.objects.count() == len(keys) + 2


def test_record_is_stored_in_database_selected_by_using():
    job = run_once("job", using="sqlite")(lambda: Item.objects.using("sqlite").create().pk)
    assert job() == job()
    assert (RunRecord.objects.count(), RunRecord.objects.using("sqlite").count()) == (0, 1)
    assert (forget("job", using="default"), forget("job")) == (False, True)


def test_expired_record_is_ignored_and_pruned(using):
    job = run_once("job:{n}", keep=timedelta(hours=1), using=using)(lambda n: uuid4())
    first = [job(n) for n in range(3)]
    run_once("forever", using=using)(lambda: None)()
    with time_machine.travel(timedelta(minutes=59)):
        assert job(0) == first[0]
    with time_machine.travel(timedelta(minutes=61)):
        run_records._prune_at.clear()  # simulates the end of the prune interval
        assert first[0] != job(0) == job(0)
    assert sorted(RunRecord.objects.using(using).values_list("name", flat=True)) == [
        "forever",
        "job:0",
    ]


def test_missing_table_allows_locks_and_makes_run_once_raise(monkeypatch):
    monkeypatch.setattr(run_records, "TABLE", "distlock_not_yet")
    with Lock("a", atomic=True):
        Item.objects.create()
    with pytest.raises(ImproperlyConfigured, match=r"manage\.py migrate"):
        create_item(1)
    assert forget("make:1") is False


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shared": True}, "alone"),
        ({"limit": 2}, "alone"),
        ({"atomic": False}, "transaction"),
        ({"using": None}, "transaction"),
        ({"keep": -1}, "keep must be"),
        ({"wiat": 1}, "Did you mean"),
    ],
)
def test_unsafe_option_is_rejected(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        run_once("job", **options)


def test_generator_and_missing_name_raise_type_error():
    with pytest.raises(TypeError, match="generator"):
        run_once("job")(lambda: (yield))
    with pytest.raises(TypeError, match="parentheses"):
        run_once(create_item)(1)
