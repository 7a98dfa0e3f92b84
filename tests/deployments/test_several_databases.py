import pytest
from django.db import connections, transaction
from django.test import RequestFactory

from distlock import Lock, LockLost, distributed_lock
from distlock.models import Fence
from tests.support.databases import Router
from tests.support.locks import is_held, revoke_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.fixture
def other_alias(using):
    return "sqlite" if using == "default" else "default"


def get_fences(alias):
    return list(Fence.objects.using(alias).values_list("fence", flat=True))


def test_row_lock_reads_from_write_database_instead_of_replica(using, other_alias, settings):
    item = Item.objects.using(using).create(stock=1)
    Item.objects.using(other_alias).create(pk=item.pk, stock=99)
    settings.DATABASE_ROUTERS = [Router(reads=other_alias, writes=using)]

    with Item.objects.get().locked() as locked:
        locked.stock += 1
        locked.save()

    assert Item.objects.using(using).get().stock == 2
    assert (len(get_fences(using)), get_fences(other_alias)) == (1, [])


def test_router_cannot_redirect_fence(using, other_alias, settings):
    settings.DATABASE_ROUTERS = [Router(reads=other_alias, writes=other_alias)]
    with Lock("stock", using=using) as hold:
        Item.objects.using(using).count()
        Item.objects.count()
    assert (get_fences(using), get_fences(other_alias)) == ([hold.fence], [])


def test_only_guarded_database_transaction_defers_release(using, other_alias):
    with transaction.atomic(other_alias):
        with transaction.atomic(using):
            with Lock("stock", using=using):
                pass
            assert is_held("stock")
        assert not is_held("stock")


def test_name_locked_per_database_guards_both():
    with (
        pytest.raises(LockLost),
        Lock("transfer", using="default", atomic=True) as hold,
        Lock("transfer", using="sqlite", atomic=True),
    ):
        for alias in ("default", "sqlite"):
            Item.objects.using(alias).create()
            assert get_fences(alias) == [hold.fence]
        revoke_lock("transfer")
    assert not Item.objects.using("default").exists()
    assert not Item.objects.using("sqlite").exists()


def test_every_used_database_is_guarded_by_default(using):
    items = Item.objects.using(using)
    with transaction.atomic(using):
        with Lock("stock") as hold:
            items.create()
        assert is_held("stock")
    assert (get_fences(using), is_held("stock")) == ([hold.fence], False)


def test_lock_is_held_until_last_transaction_ends(using, other_alias):
    with transaction.atomic(other_alias):
        with transaction.atomic(using), Lock("stock"):
            pass
        assert is_held("stock")
    assert not is_held("stock")


@pytest.mark.parametrize("named_by", ["instance", "template", "callable", "view"])
def test_atomic_uses_database_of_lock_instance(using, other_alias, named_by):
    item = Item.objects.using(using).create()

    def get_atomic_aliases(*args, **kwargs):
        return [alias for alias in (using, other_alias) if connections[alias].in_atomic_block]

    if named_by == "instance":
        with Lock(item, atomic=True):
            assert get_atomic_aliases() == [using]
    elif named_by == "view":
        assert distributed_lock("{item}")(get_atomic_aliases)(
            RequestFactory().post("/"), item=item
        ) == [using]
    else:
        name = "stock:{item}" if named_by == "template" else lambda item: item
        assert distributed_lock(name, atomic=True)(get_atomic_aliases)(item=item) == [using]


def test_orm_reads_from_write_database_under_lock(using, other_alias, settings):
    Item.objects.using(using).create(stock=1)
    Item.objects.using(other_alias).create(stock=99)
    settings.DATABASE_ROUTERS = [Router(reads=other_alias, writes=using)]

    def read_stock(**options):
        with Lock("stock", **options):
            assert Item.objects.using(other_alias).get().stock == 99
            return Item.objects.get().stock

    assert [read_stock(), read_stock(using=using), read_stock(shared=True)] == [1, 1, 1]
    assert [read_stock(using=None), read_stock(using=other_alias), Item.objects.get().stock] == [
        99,
        99,
        99,
    ]


class ReadOnlyRouter:
    def db_for_read(self, model, **hints):
        return "sqlite" if model is Item else None

    def allow_migrate(self, db, app_label, **hints):
        return db == "sqlite" if app_label == "testapp" else None


class WriteRejectingRouter(ReadOnlyRouter):
    def db_for_write(self, model, **hints):
        raise PermissionError


@pytest.mark.parametrize("router", [ReadOnlyRouter, WriteRejectingRouter])
def test_model_without_write_database_uses_read_database(router, settings):
    Item.objects.using("sqlite").create()
    settings.DATABASE_ROUTERS = [router()]
    with Lock("stock"):
        assert Item.objects.count() == 1


def test_writes_without_fence_table_are_verified_in_redis(lock_redis, tmp_path, caplog):
    legacy = connections["sqlite"].copy("legacy")
    legacy.settings_dict["NAME"] = str(tmp_path / "legacy")
    with legacy.temporary_connection() as cursor:
        with pytest.raises(LockLost), Lock("stock"):
            cursor.execute("CREATE TABLE notes (text)")
            lock_redis.flushdb()
            cursor.execute("INSERT INTO notes VALUES ('stale')")
        assert cursor.execute("SELECT * FROM notes").fetchall() == []
    assert any("not fenced in the 'legacy' database" in message for message in caplog.messages)


def test_fence_written_to_one_database_does_not_advance_for_another():
    with pytest.raises(LockLost), Lock("stock") as hold:
        Item.objects.count()
        with hold.unguarded():  # simulates a holder whose lock a second primary granted
            Fence.objects.update(fence=hold.fence + 1)
            Fence.objects.get().save(using="sqlite")
        Item.objects.using("sqlite").count()
        Item.objects.create()
    assert not Item.objects.exists()


def test_holder_advances_past_future_fences_in_two_databases(lock_redis):
    def write_under_lock():
        with Lock("stock") as hold:
            for alias in ("default", "sqlite", "default"):
                Item.objects.using(alias).create()
        return hold.fence

    fence = write_under_lock()
    for hours, alias in enumerate(["default", "sqlite"], 1):
        Fence.objects.using(alias).update(fence=fence + hours * 3600 * 10**6)
    lock_redis.flushdb()
    write_under_lock()
    assert Item.objects.count() == 4
