import copy
import pickle
import re

import pytest
from django.db import connection, models, transaction
from django.db.migrations.state import ModelState

from distlock import Lock, LockBusy, LockLost
from scripts.lib.waiting import wait_until
from tests.support.databases import Router
from tests.support.locks import hold_in_thread, is_blocked_in_postgres, is_held, revoke_lock
from tests.testapp.models import Gadget, Item, ItemProxy, Sale, Ticket

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

LOCK_METHODS = {
    "locked": lambda item, **options: item.locked(**options),
    "get_locked": lambda item, **options: Item.get_locked(item.pk, **options),
    "get_many_locked": lambda item, **options: Item.get_many_locked([item.pk], **options),
}


@pytest.fixture
def item():
    return Item.objects.create(stock=1)


@pytest.fixture(params=LOCK_METHODS)
def lock_method(request):
    return LOCK_METHODS[request.param]


def test_mixin_adds_no_column():
    assert [field.name for field in Item._meta.concrete_fields] == ["id", "stock"]


def test_mixin_adds_no_base_to_migrations():
    assert ModelState.from_model(Item).bases == (models.Model,)


def test_lock_name_combines_model_label_and_primary_key(item):
    assert item.lock_name == Item.lock_name_for(item.pk) == f"testapp.item:{item.pk}"
    with Lock(item):
        assert is_held(item.lock_name)


@pytest.mark.parametrize("pk", [7, "7", "007", " 7 "])
def test_integer_key_variants_map_to_same_lock_name(pk):
    assert Item.lock_name_for(pk) == "testapp.item:7"


def test_uuid_key_variants_map_to_same_lock_name():
    ticket = Ticket.objects.create()
    pk_variants = [ticket.pk, ticket.pk.hex, str(ticket.pk).upper()]
    assert {Ticket.lock_name_for(pk) for pk in pk_variants} == {f"testapp.ticket:{ticket.pk}"}


def test_proxy_and_child_models_share_parent_lock_name():
    gadget = Gadget.objects.create()
    for model in (Gadget, Item, ItemProxy):
        assert model.objects.get().lock_name == f"testapp.item:{gadget.pk}"
        assert model.lock_name_for(gadget.pk) == f"testapp.item:{gadget.pk}"


@pytest.mark.parametrize("model", [Item, Ticket])
def test_unsaved_instance_raises_value_error(model):
    with pytest.raises(ValueError, match="save"), model().locked():
        pass


@pytest.mark.parametrize("pk", [None, "seven", float("inf"), [7]])
def test_invalid_primary_key_is_rejected(pk):
    with pytest.raises(Item.DoesNotExist, match=re.escape(str(pk))), Item.get_locked(pk):
        pass
    with pytest.raises(Item.DoesNotExist, match=re.escape(str(pk))), Item.get_many_locked([1, pk]):
        pass
    with pytest.raises(ValueError, match=re.escape(str(pk))):
        Item.lock_name_for(pk)


def test_relation_primary_key_accepts_related_instance():
    gadget = Gadget.objects.create()
    with Gadget.get_locked(Item.objects.get()) as locked:
        assert locked == gadget


def test_is_locked_detects_holder_in_any_thread(item):
    assert not item.is_locked()
    with hold_in_thread(item):
        assert item.is_locked()
    with item.locked():
        assert item.is_locked()
    assert not item.is_locked()


def test_block_holds_lock_inside_transaction(item, lock_method):
    with lock_method(item):
        assert is_held(item.lock_name)
        assert connection.in_atomic_block
    assert not is_held(item.lock_name)


def test_exception_rolls_back_and_releases_lock(item, lock_method):
    with pytest.raises(ZeroDivisionError), lock_method(item):
        Item.objects.update(stock=0)
        raise ZeroDivisionError
    assert Item.objects.get().stock == 1
    assert not is_held(item.lock_name)


def test_lock_loss_rolls_back(item, lock_method):
    with pytest.raises(LockLost), lock_method(item):
        Item.objects.update(stock=0)
        revoke_lock(item.lock_name)
        Item.objects.count()
    assert Item.objects.get().stock == 1


def test_no_query_runs_before_acquisition(item, lock_method, django_assert_num_queries):
    with (
        hold_in_thread(item),
        django_assert_num_queries(0),
        pytest.raises(LockBusy),
        lock_method(item, wait=0),
    ):
        pass


def test_lock_is_held_until_outer_transaction_commits(item, lock_method):
    with transaction.atomic():
        with lock_method(item):
            pass
        assert is_held(item.lock_name)
    assert not is_held(item.lock_name)


def test_missing_row_raises_and_releases_lock(item, lock_method):
    Item.objects.all().delete()
    with pytest.raises(Item.DoesNotExist), lock_method(item):
        pass
    assert not is_held(item.lock_name)


@pytest.mark.postgres
def test_unlocked_writer_blocks_on_row_lock(item, lock_method, in_thread):
    with lock_method(item):
        restock = in_thread(Item.objects.update, stock=models.F("stock") + 10)
        in_thread(wait_until, is_blocked_in_postgres).result()
        Item.objects.update(stock=0)
    restock.result()
    assert Item.objects.get().stock == 10


def test_row_is_read_from_primary_database(item, settings):
    Item.objects.using("sqlite").create(pk=item.pk, stock=99)
    settings.DATABASE_ROUTERS = [Router(reads="sqlite", writes="default")]
    stale = Item.objects.get()
    with stale.locked():
        assert stale.stock == 1
    with Item.get_locked(item.pk) as reloaded:
        assert reloaded.stock == 1
    with Item.get_many_locked([item.pk], queryset=Item.objects.all()) as items:
        assert items[item.pk].stock == 1


def test_lock_loss_rolls_back_on_instance_database():
    item = Item.objects.using("sqlite").create(stock=1)
    with pytest.raises(LockLost), item.locked():
        item.stock = 0
        item.save()
        revoke_lock(item.lock_name)
        item.save()
    assert Item.objects.using("sqlite").get().stock == 1


def test_locked_reloads_instance(item):
    Item.objects.update(stock=5)
    with item.locked():
        assert item.stock == 5


def test_locked_clears_prefetch_cache(item):
    item = Item.objects.prefetch_related("sales").get()
    Sale.objects.create(item_id=item.pk)
    with item.locked():
        assert len(item.sales.all()) == 1


def test_nested_locked_keeps_unsaved_changes(item):
    with item.locked():
        item.stock = 7
        with item.locked():
            assert item.stock == 7
        with item.locked():
            assert item.stock == 7
    with item.locked():
        assert item.stock == 7


def test_locked_inside_get_locked_keeps_unsaved_changes(item):
    with Item.get_locked(item.pk) as item:
        item.stock = 7
        with item.locked():
            assert item.stock == 7


def test_second_instance_of_locked_row_is_reloaded(item):
    other_instance = Item.objects.get()
    with item.locked():
        Item.objects.update(stock=5)
        with other_instance.locked(wait=0):
            assert other_instance.stock == 5


def test_locked_reloads_instance_inside_plain_lock(item):
    Item.objects.update(stock=5)
    with Lock(item), item.locked(wait=0):
        assert item.stock == 5


def test_shared_instance_is_not_reentrant_across_threads(item, in_thread):
    def enter_locked_block():
        with item.locked(wait=0):
            pass

    with item.locked(), pytest.raises(LockBusy):
        in_thread(enter_locked_block).result()


@pytest.mark.parametrize(
    "copy_instance",
    [copy.copy, copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))],
    ids=["copy", "deepcopy", "pickle"],
)
def test_instance_copied_under_lock_is_reloaded(item, copy_instance):
    with item.locked():
        other_instance = copy_instance(item)
    Item.objects.update(stock=5)
    with other_instance.locked():
        assert other_instance.stock == 5


def test_row_can_be_deleted_under_its_lock(item):
    name = item.lock_name
    with item.locked():
        item.delete()
    assert not Item.objects.exists()
    assert not is_held(name)


def test_get_locked_accepts_queryset(item):
    doubled = Item.objects.annotate(double=models.F("stock") * 2)
    with Item.get_locked(item.pk, queryset=doubled) as locked:
        assert locked.double == 2
    with (
        pytest.raises(Item.DoesNotExist),
        Item.get_locked(item.pk, queryset=doubled.filter(stock=0)),
    ):
        pass


def test_queryset_can_join_nullable_relation():
    ticket = Ticket.objects.create()
    with Ticket.get_locked(ticket.pk, queryset=Ticket.objects.select_related("item")) as locked:
        assert locked.item is None


def test_get_many_locked_maps_keys_to_instances():
    first, second, other = (Item.objects.create(stock=stock) for stock in range(3))
    with Item.get_many_locked(pk for pk in [second.pk, first.pk, second.pk]) as items:
        assert items == {first.pk: first, second.pk: second}
        assert [is_held(item.lock_name) for item in (first, second, other)] == [True, True, False]


def test_get_many_locked_accepts_string_keys(item):
    with Item.get_many_locked([str(item.pk), item.pk]) as items:
        assert list(items.values()) == [item]
        assert items[str(item.pk)] is items[item.pk] is items.get(f"0{item.pk}")
        assert (str(item.pk) in items, "x" in items, items.get(0)) == (True, False, None)


def test_get_many_locked_reports_missing_key(item):
    with pytest.raises(Item.DoesNotExist, match="987654"), Item.get_many_locked([item.pk, 987654]):
        pass
    assert not is_held(item.lock_name)


def test_get_many_locked_without_keys_returns_empty_mapping():
    with Item.get_many_locked([]) as items:
        assert items == {}


def test_get_many_locked_rejects_string_argument():
    with pytest.raises(TypeError, match="get_locked"):
        Item.get_many_locked("12")


def test_get_many_locked_acquires_all_locks_or_none(item):
    busy_item = Item.objects.create()
    with hold_in_thread(busy_item), pytest.raises(LockBusy):
        Item.get_many_locked([item.pk, busy_item.pk], wait=0).__enter__()
    assert not is_held(item.lock_name)


def transfer_stock(source, target):
    for _ in range(20):
        with Item.get_many_locked([source, target], wait=30) as items:
            items[source].stock -= 1
            items[target].stock += 1
            for item in items.values():
                item.save()


def test_opposite_transfers_neither_deadlock_nor_lose_stock(spawn):
    first_pk, second_pk = (Item.objects.create(stock=100).pk for _ in range(2))
    for process in [
        spawn(transfer_stock, first_pk, second_pk),
        spawn(transfer_stock, second_pk, first_pk),
        spawn(transfer_stock, first_pk, second_pk),
    ]:
        process.result()
    assert dict(Item.objects.values_list("pk", "stock")) == {first_pk: 80, second_pk: 120}
