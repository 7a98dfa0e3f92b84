"""On any model, the mixin reloads the whole instance, locks only its row, and honours `wait`."""

import asyncio
import pickle
import threading
from contextlib import contextmanager, suppress

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import DatabaseError, connection, transaction
from django.db.models import Count, Exists, F, OuterRef, Prefetch, Q
from django.test.utils import CaptureQueriesContext

from distlock import Lock, LockBusy, LockLost, StaleInstanceError
from tests.support.databases import run_query
from tests.support.locks import hold_in_thread, is_held, revoke_lock
from tests.support.threads import start_thread
from tests.testapp.models import Coupon, Gadget, Item, Use

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.fixture
def coupon():
    return Coupon.objects.create()


@pytest.fixture
def row_locks():
    if not connection.features.has_select_for_update:
        pytest.skip("The database does not support SELECT FOR UPDATE")


def record_use(coupon):
    Use.objects.create(coupon_id=coupon.pk)
    Coupon.objects.update(spent=1)


coupons = Coupon.objects
has_uses = Exists(Use.objects.filter(coupon=OuterRef("pk")))
READ_CASES = {
    "column": (coupons, lambda coupon: coupon.spent),
    "deferred": (coupons.defer("spent"), lambda coupon: coupon.spent),
    "set by __init__": (coupons, lambda coupon: coupon.initial_spent),
    "cached_property": (coupons, lambda coupon: coupon.django_cached_count),
    "functools": (coupons, lambda coupon: coupon.functools_cached_count),
    "lru_cache": (coupons, lambda coupon: coupon.get_cached_use_count()),
    "prefetch": (coupons.prefetch_related("uses"), lambda coupon: coupon.uses.count()),
    "to_attr": (
        coupons.prefetch_related(Prefetch("uses", to_attr="all")),
        lambda coupon: len(coupon.all),
    ),
    "annotation": (coupons.annotate(n=Count("uses")), lambda coupon: coupon.n),
    "filtered annotation": (
        coupons.annotate(n=Count("uses")).filter(n=0, spent=0),
        lambda coupon: coupon.n,
    ),
    "subquery": (coupons.annotate(n=has_uses).filter(n=False), lambda coupon: coupon.n),
    "extra": (coupons.extra(select={"n": "spent"}), lambda coupon: coupon.n),
}


@pytest.mark.parametrize("case", READ_CASES)
def test_locked_refreshes_values_read_before_lock(coupon, case):
    queryset, read = READ_CASES[case]
    coupon = queryset.get()
    assert read(coupon) == 0
    record_use(coupon)
    with coupon.locked():
        assert read(coupon) == 1


def test_reloaded_annotation_keeps_preceding_filter(coupon):
    Use.objects.bulk_create([Use(coupon=coupon), Use(coupon=coupon, refunded=True)])
    coupon = coupons.filter(uses__refunded=False).annotate(n=Count("uses")).get()
    record_use(coupon)
    with coupon.locked():
        assert coupon.n == 2


def test_annotation_that_cannot_be_recomputed_is_removed(coupon):
    coupon = pickle.loads(pickle.dumps(coupons.annotate(n=Count("uses")).get()))
    with coupon.locked():
        assert not hasattr(coupon, "n")


def test_locked_preserves_custom_instance_attributes(coupon):
    coupon._change_reason = "A gift"
    with coupon.locked():
        assert coupon.create_audit_entry()._change_reason == "A gift"


QUERYSETS = {
    "select_related": coupons.select_related("item"),
    "optional join": coupons.filter(Q(item=None) | Q(item__stock=0)),
    "ordering": coupons.order_by("item__stock"),
    "aggregate": coupons.annotate(n=Count("uses")),
    "distinct": coupons.distinct(),
}


def is_row_locked(row):
    @transaction.atomic
    def lock_row_nowait():
        list(type(row).objects.select_for_update(nowait=True).filter(pk=row.pk))

    return isinstance(start_thread(lock_row_nowait).exception(30), DatabaseError)


@pytest.mark.parametrize("queryset_name", QUERYSETS)
def test_any_queryset_locks_only_target_row(row_locks, queryset_name):
    item = Item.objects.create()
    coupon, other = (Coupon.objects.create(item=item) for _ in range(2))
    with Coupon.get_locked(coupon.pk, queryset=QUERYSETS[queryset_name]) as locked:
        assert locked == coupon
        assert [is_row_locked(row) for row in (coupon, other, item)] == [True, False, False]


def test_child_model_locks_parent_table_row(row_locks):
    gadget = Gadget.objects.create()
    with Gadget.get_locked(gadget.pk, queryset=Gadget.objects.annotate(n=Count("sales"))):
        assert is_row_locked(Item.objects.get())


def test_multiple_rows_are_locked_in_primary_key_order(row_locks):
    keys = [Item.objects.create(stock=stock).pk for stock in range(3)]
    descending = Item.objects.order_by("-stock")
    queries = CaptureQueriesContext(connection)
    with queries, Item.get_many_locked(keys[::-1], queryset=descending) as locked:
        assert list(locked) == keys[::-1]
    [locking_sql] = [query["sql"] for query in queries if "UPDATE" in query["sql"]]
    assert f"{connection.ops.quote_name('id')} ASC FOR " in locking_sql


@contextmanager
def hold_database_row_lock(row):
    acquired, release_requested = threading.Event(), threading.Event()

    @transaction.atomic
    def update_row_and_wait():
        type(row).objects.filter(pk=row.pk).update(spent=5)
        acquired.set()
        release_requested.wait(60)

    holder = start_thread(update_row_and_wait)
    assert acquired.wait(30)
    try:
        yield release_requested.set
    finally:
        release_requested.set()
        holder.result(30)


@pytest.mark.parametrize("extra_row_count", [0, 1])
def test_database_row_lock_timeout_raises_lock_busy(row_locks, coupon, extra_row_count):
    keys = [coupon.pk, *(Coupon.objects.create().pk for _ in range(extra_row_count))]
    with hold_database_row_lock(coupon), transaction.atomic():
        with pytest.raises(LockBusy, match="row"), Coupon.get_many_locked(keys, wait=0):
            pass
        assert Coupon.objects.exists()
    assert not is_held(coupon.lock_name)


def test_row_released_before_timeout_is_read_with_committed_values(row_locks, coupon):
    with hold_database_row_lock(coupon) as release_row:
        threading.Timer(0.2, release_row).start()
        with coupon.locked(wait=30):
            assert coupon.spent == 5
            if connection.vendor == "postgresql":
                assert run_query("SHOW statement_timeout") == "0"


def increment_spent(pk):
    with Coupon.get_locked(pk) as coupon:
        coupon.spent += 1
        coupon.save()
        Use.objects.create(coupon=coupon)


def test_nested_blocks_merge_changes(coupon):
    with coupon.locked():
        coupon.notes.append("not yet saved")
        assert coupon.django_cached_count == 0
        increment_spent(coupon.pk)
        assert coupon.django_cached_count == 1
        coupon.spent += 1
        coupon.save()
    assert coupons.values_list("spent", "notes").get() == (2, ["not yet saved"])


def test_reentered_outer_instance_receives_middle_block_changes(coupon):
    with coupon.locked(), Coupon.get_locked(coupon.pk) as middle:
        middle.spent += 1
        middle.save()
        with coupon.locked():
            coupon.spent += 1
            coupon.save()
        middle.spent += 1
        middle.save()
    assert coupons.get().spent == coupon.spent == 3


def test_sql_update_before_nested_block_does_not_conflict(coupon):
    with coupon.locked():
        coupons.update(spent=F("spent") + 1)
        increment_spent(coupon.pk)
        assert coupon.spent == 2


def test_failed_nested_block_leaves_outer_instance_unchanged(coupon):
    with coupon.locked():
        with suppress(ZeroDivisionError), Coupon.get_locked(coupon.pk):
            coupons.update(spent=7)
            raise ZeroDivisionError
        assert coupon.spent == 0


def test_conflicting_field_values_raise_stale_instance_error(coupon):
    with pytest.raises(StaleInstanceError, match=r"'spent'.*refresh_from_db"), coupon.locked():
        coupon.spent += 1
        increment_spent(coupon.pk)
        coupon.save()
    assert coupons.get().spent == 0


ASYNC_LOCK_METHODS = {
    "alocked": lambda coupon: coupon.alocked(),
    "aget_locked": lambda coupon: Coupon.aget_locked(coupon.pk),
    "aget_many_locked": lambda coupon: Coupon.aget_many_locked([coupon.pk]),
}


@pytest.mark.parametrize("method_name", ASYNC_LOCK_METHODS)
def test_async_blocks_read_row_after_acquisition(coupon, method_name):
    async def increment_once():
        async with ASYNC_LOCK_METHODS[method_name](await coupons.aget()) as locked:
            locked = locked[coupon.pk] if isinstance(locked, dict) else locked
            await asyncio.sleep(0)
            locked.spent += 1
            await locked.asave()

    async def increment_concurrently():
        await asyncio.gather(*(increment_once() for _ in range(10)))

    async_to_sync(increment_concurrently)()
    assert coupons.get().spent == 10
    assert not is_held(coupon.lock_name)


def test_async_blocks_raise_same_errors_as_sync_blocks(coupon):
    async def main():
        async with Coupon.aget_many_locked([]) as instances:
            assert instances == {}
        with pytest.raises(Coupon.DoesNotExist):
            await Coupon.aget_locked(0).__aenter__()
        with pytest.raises(LockLost):
            async with coupon.alocked():
                await sync_to_async(revoke_lock)(coupon.lock_name)
                await coupons.aupdate(spent=1)

    async_to_sync(main)()
    assert coupons.get().spent == 0
    assert not is_held(Coupon.lock_name_for(0))


def test_is_held_checks_ownership_and_is_locked_checks_any_holder(in_thread):
    multi_lock = Lock("a", "b")
    assert (multi_lock.is_held(), multi_lock.is_locked()) == (False, False)
    with hold_in_thread("a"):
        assert (multi_lock.is_held(), multi_lock.is_locked()) == (False, True)
    with Lock("a"):
        assert (multi_lock.is_held(), Lock("a").is_held()) == (False, True)
    with pytest.raises(LockLost), multi_lock:
        assert (multi_lock.is_held(), in_thread(multi_lock.is_held).result()) == (True, False)
        revoke_lock("a")
        assert not multi_lock.is_held()
