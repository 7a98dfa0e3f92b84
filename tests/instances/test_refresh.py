"""An exclusive lock refreshes its `LockableMixin` instances, and checks plain ones on save."""

import threading
from contextlib import suppress

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.db.models import FETCH_RAISE, F, Prefetch
from django.utils.functional import SimpleLazyObject

from distlock import Lock, StaleInstanceError, distributed_lock, run_once
from tests.testapp.models import Coupon, Item, Sale, Specimen, Use

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def decrement_stock(item):
    item.stock -= 1
    item.save()


def create_locked_decrement(create_block):
    def decrement_in_block(item):
        with create_block(item):
            decrement_stock(item)

    return decrement_in_block


async def adecrement_stock(item):
    async with Lock(item, wait=30):
        item.stock -= 1
        await item.asave()


INTERFACES = {
    "Lock": create_locked_decrement(lambda item: Lock(item, wait=30)),
    "lazy": create_locked_decrement(
        lambda item: Lock(SimpleLazyObject(lambda: item), "other", wait=30)
    ),
    "locked": create_locked_decrement(lambda item: item.locked(wait=30)),
    "template": distributed_lock("stock:{item}", wait=30)(decrement_stock),
    "callable": distributed_lock(lambda item: [item], wait=30)(decrement_stock),
    "async": async_to_sync(adecrement_stock),
}


@pytest.mark.parametrize("interface", INTERFACES)
def test_writers_that_load_before_locking_all_succeed(interface, using, in_thread):
    rows, barrier = Item.objects.using(using), threading.Barrier(4, timeout=30)
    rows.create(stock=100)

    def run_writer():
        item = rows.get()
        barrier.wait()
        INTERFACES[interface](item)

    for future in [in_thread(run_writer) for _ in range(4)]:
        future.result(60)
    assert rows.get().stock == 96


def test_run_once_refreshes_instance():
    item = Item.objects.create(stock=100)
    Item.objects.update(stock=50)
    run_once("gift:{item}")(decrement_stock)(item)
    assert Item.objects.get().stock == 49


@pytest.mark.parametrize("options", [{"using": None}, {"shared": True}, {"limit": 2}])
def test_shared_and_unguarded_locks_execute_no_query(options, django_assert_num_queries):
    item = Item.objects.create()
    with django_assert_num_queries(0), Lock(item, **options):
        pass


def test_one_query_refreshes_all_instances_of_model(django_assert_num_queries):
    items = [Item.objects.create() for _ in range(3)]
    Item.objects.update(stock=5)
    with django_assert_num_queries(1), Lock(*items):
        assert [item.stock for item in items] == [5, 5, 5]


@pytest.mark.parametrize("create_block", [Lock, Specimen.locked])
def test_unsaved_changes_are_preserved_and_checked(create_block):
    specimen = Specimen.objects.create(json=[])
    specimen.json.append("unsaved")
    Specimen.objects.update(integer=5)
    with create_block(specimen):
        specimen.save()
    assert Specimen.objects.values_list("json", "integer").get() == (["unsaved"], 5)
    assert specimen.integer == 5

    specimen.integer -= 1
    Specimen.objects.update(integer=4)
    with pytest.raises(StaleInstanceError), create_block(specimen):
        specimen.save()


def test_related_object_with_unsaved_changes_is_preserved():
    coupon = Coupon.objects.create(item=Item.objects.create())
    coupon.item.stock = 7
    with Lock(coupon):
        coupon.item.save()
    assert Item.objects.get().stock == 7


@pytest.mark.parametrize("failure", ["before save", "after save", "after block"])
def test_retry_does_not_repeat_failed_attempt_change(failure):
    coupon = Coupon.objects.create(spent=10)
    coupon.notes = ["before the lock"]

    def spend_coupon(failure):
        with transaction.atomic():
            with coupon.locked():
                coupon.spent += 1
                coupon.notes.append("spent")
                assert failure != "before save"
                coupon.save()
                assert failure != "after save"
            assert failure != "after block"

    with suppress(AssertionError):
        spend_coupon(failure)
    assert coupon.spent == 11
    spend_coupon(None)
    assert Coupon.objects.values_list("spent", "notes").get() == (11, ["before the lock", "spent"])


def test_failed_inner_block_change_is_discarded_after_outer_block():
    item = Item.objects.create(stock=10)
    with Lock(item), suppress(ZeroDivisionError), item.locked():
        item.stock -= 1
        raise ZeroDivisionError
    with item.locked():
        assert item.stock == 10


def test_change_after_failed_block_is_preserved():
    item = Item.objects.create(stock=10)
    with suppress(ZeroDivisionError), item.locked():
        item.stock = 9
        raise ZeroDivisionError
    item.stock = 0
    with item.locked():
        item.save()
    assert Item.objects.get().stock == 0


def test_nested_block_updates_outer_lock_instance():
    item = Item.objects.create(stock=10)
    with Lock(item):
        with Item.get_locked(item.pk) as other:
            decrement_stock(other)
        decrement_stock(item)
    assert Item.objects.get().stock == 8


def test_relations_are_reloaded_with_fetch_raise():
    Specimen.objects.create(coupon=Coupon.objects.create(item=Item.objects.create()))
    specimen = Specimen.objects.fetch_mode(FETCH_RAISE).select_related("coupon__item").get()
    Item.objects.update(stock=5)
    with specimen.locked():
        assert specimen.coupon.item.stock == 5


def test_async_lock_reloads_relations_and_prefetches():
    coupon = Coupon.objects.create(item=Item.objects.create())
    unrefunded = Prefetch("uses", Use.objects.filter(refunded=False))
    coupon = Coupon.objects.select_related("item").prefetch_related(unrefunded).get()
    Use.objects.bulk_create([Use(coupon=coupon), Use(coupon=coupon, refunded=True)])
    Item.objects.update(stock=5)

    async def read_relations():
        async with Lock(coupon):
            return coupon.item.stock, len(coupon.uses.all())

    assert async_to_sync(read_relations)() == (5, 1)


def test_deleted_row_can_be_locked_but_not_saved():
    item = Item.objects.create()
    sale = Sale.objects.create(item=item)
    Item.objects.all().delete()
    with Lock(item, sale):
        for instance in (item, sale):
            with pytest.raises(StaleInstanceError, match="deleted"):
                instance.save()


@pytest.fixture
def sale(using):
    """Return a plain model instance whose `buyer` another writer has since updated."""
    sale = Sale.objects.using(using).create(item_id=1, buyer="first")
    Sale.objects.using(using).update(buyer="second")
    return sale


def test_stale_plain_instance_is_rejected_until_reloaded(sale):
    with Lock(sale):
        with pytest.raises(StaleInstanceError, match=r"'buyer'.*refresh_from_db.*LockableMixin"):
            sale.save()
        sale.refresh_from_db(fields=["item"])
        with pytest.raises(StaleInstanceError):
            sale.save()
        sale.refresh_from_db()
        sale.buyer += "!"
        with Lock(sale):
            sale.save()
    assert Sale.objects.using(sale._state.db).get().buyer == "second!"


def test_stale_plain_instance_can_write_non_stale_fields(sale):
    with Lock(sale):
        sale.item_id = 2
        sale.save(update_fields=["item"])
        sale.buyer = F("buyer")
        sale.save()
    assert Sale.objects.using(sale._state.db).values_list("item", "buyer").get() == (2, "second")


def test_current_plain_instance_is_saved():
    sale = Sale.objects.create(item_id="1")
    with Lock(sale):
        sale.buyer = "first"
        sale.save()
    assert Sale.objects.get().buyer == "first"
