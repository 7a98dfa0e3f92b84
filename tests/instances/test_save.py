"""`save()` writes the modified fields only if no other writer has changed them."""

import copy
import pickle
import secrets
from contextlib import nullcontext, suppress
from decimal import Decimal

import pytest
from django.contrib.postgres.fields import ArrayField
from django.core import serializers
from django.core.files.base import ContentFile
from django.db import OperationalError, connection, connections, models, transaction
from django.db.models import FETCH_PEERS, F
from django.db.models.signals import post_save, pre_save
from django.test.utils import CaptureQueriesContext, isolate_apps

from distlock import StaleInstanceError
from distlock._instances.values import is_stored_as
from distlock.models import LockableMixin
from scripts.lib.waiting import wait_until
from tests.support.databases import Router, run_query
from tests.support.locks import is_blocked_in_postgres
from tests.testapp.models import Coupon, Gadget, Item, Remark, Specimen

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.fixture
def rows(using):
    return Specimen.objects.using(using)


@pytest.fixture
def specimen(rows):
    return rows.get(pk=rows.create(integer=100).pk)


def test_saving_other_field_preserves_concurrent_update(rows, specimen, using):
    rows.update(integer=99)
    specimen.char = "teapot"
    with CaptureQueriesContext(connections[using]) as queries:
        specimen.save()
    assert rows.values_list("char", "integer").get() == ("teapot", 99)
    assert [query["sql"].split()[0] for query in queries] == ["UPDATE"]


@pytest.mark.parametrize("update_fields", [None, ["integer", "char"]])
def test_writers_of_same_new_value_conflict(rows, specimen, update_fields):
    rows.update(integer=99)
    specimen.integer, specimen.char = 99, "teapot"
    with pytest.raises(StaleInstanceError, match=r"'integer'.*refresh_from_db") as raised:
        specimen.save(update_fields=update_fields)
    assert (raised.value.instance, raised.value.fields) == (specimen, ("integer",))
    assert rows.get().char == ""
    assert pickle.loads(pickle.dumps(raised.value)).fields == ("integer",)


def test_transaction_is_usable_after_stale_instance_error(rows, specimen, using):
    rows.update(integer=99)
    with transaction.atomic(using):
        specimen.integer -= 1
        with pytest.raises(StaleInstanceError):
            specimen.save()
        specimen.refresh_from_db()
        specimen.integer -= 1
        specimen.save()
    assert rows.get().integer == 98


def test_concurrent_writers_lose_no_update(rows, specimen, in_thread):
    def decrement_repeatedly():
        success_count = 0
        for _ in range(15):
            with suppress(StaleInstanceError):
                loaded = rows.get()
                loaded.integer -= 1
                loaded.save()
                success_count += 1
        return success_count

    success_counts = [
        future.result(60) for future in [in_thread(decrement_repeatedly) for _ in range(4)]
    ]
    assert 100 - rows.get().integer == sum(success_counts) >= 15


@pytest.mark.parametrize("stock", [1, 2])
@pytest.mark.parametrize("update_fields", [None, ["stock"]])
def test_deleted_row_is_not_reinserted(stock, update_fields):
    item = Item.objects.create(stock=1)
    Item.objects.all().delete()
    item.stock = stock
    with pytest.raises(StaleInstanceError, match="deleted"):
        item.save(update_fields=update_fields)
    assert not Item.objects.exists()
    item.save(force_insert=True)
    assert Item.objects.get().stock == stock


def test_expressions_and_auto_now_are_not_compared(rows, specimen):
    other = rows.get()
    other.integer = 50
    other.save()
    specimen.integer = F("integer") - 1
    specimen.save()
    assert (specimen.integer, specimen.doubled) == (49, 98)
    assert rows.get().updated_at > other.updated_at
    specimen.integer -= 1
    specimen.save()
    assert rows.get().integer == 48


def test_unloaded_instance_overwrites_row():
    Item(pk=Item.objects.create(stock=1).pk, stock=0).save()
    assert Item.objects.get().stock == 0


def test_lock_check_stale_false_overwrites_row(monkeypatch):
    monkeypatch.setattr(Item, "lock_check_stale", False)
    item = Item.objects.create(stock=1)
    Item.objects.update(stock=5)
    item.save()
    assert Item.objects.get().stock == 1


def test_raw_save_overwrites_row():
    item = Item.objects.create(stock=1)
    fixture = serializers.serialize("json", [item])
    for save in [
        next(serializers.deserialize("json", fixture)).save,
        lambda: item.save_base(raw=True),
    ]:
        Item.objects.update(stock=5)
        save()
        assert Item.objects.get().stock == 1


def test_row_can_be_copied():
    item = Item.objects.create(stock=3)
    item.pk = None
    item.save()
    item.pk += 100
    item.save()
    item.save(using="sqlite")
    assert list(Item.objects.values_list("stock", flat=True)) == [3, 3, 3]
    assert Item.objects.using("sqlite").get().stock == 3


def test_replica_instance_is_compared_with_primary(settings):
    Item.objects.using("sqlite").create(pk=Item.objects.create(stock=1).pk, stock=2)
    settings.DATABASE_ROUTERS = [Router(reads="sqlite", writes="default")]
    item = Item.objects.get()
    item.stock = 5
    with pytest.raises(StaleInstanceError):
        item.save()


def test_signals_are_sent_and_pre_save_change_is_saved(rows, specimen):
    received_update_fields = []

    def set_char(instance, **kwargs):
        instance.char = "set"

    def record_save(update_fields, **kwargs):
        received_update_fields.append(update_fields)

    pre_save.connect(set_char, Specimen)
    post_save.connect(record_save, Specimen)
    try:
        specimen.save()
    finally:
        pre_save.disconnect(set_char, Specimen)
        post_save.disconnect(record_save, Specimen)
    assert (rows.get().char, received_update_fields) == ("set", [None])


def test_field_outside_update_fields_stays_dirty(rows, specimen):
    specimen.integer, specimen.char = 1, "later"
    specimen.save(update_fields=["integer"])
    specimen.save()
    assert rows.get().char == "later"


def test_mutated_json_is_saved_and_compared(rows):
    first = rows.create(json={"tags": [1]})
    second = rows.get()
    first.json["tags"][0] = True
    first.save()
    assert rows.get().json["tags"][0] is True
    second.json["tags"].append(2)
    with pytest.raises(StaleInstanceError):
        second.save()


def test_case_only_change_is_conflict(rows):
    specimen = rows.create(char="kettle")
    rows.update(char="KETTLE")
    specimen.char = "teapot"
    with pytest.raises(StaleInstanceError):
        specimen.save()


def test_uploaded_file_is_saved(rows, specimen, settings, tmp_path):
    settings.MEDIA_ROOT = tmp_path
    for name in ("a.txt", "b.txt"):
        specimen.file = ContentFile(b"text", name)
        specimen.save()
    assert rows.get().file.name == "b.txt"


def test_multi_table_inheritance_save_is_atomic():
    gadget = Gadget.objects.create(stock=1)
    Gadget.objects.update(voltage=110)
    gadget.stock, gadget.voltage = 2, 230
    with pytest.raises(StaleInstanceError, match="voltage"):
        gadget.save()
    assert Gadget.objects.values_list("stock", "voltage").get() == (1, 110)
    gadget.refresh_from_db(fields=["voltage"])
    gadget.save()
    assert Gadget.objects.values_list("stock", "voltage").get() == (2, 110)


def load_deferred(rows):
    specimen = rows.defer("integer").first()
    assert specimen.integer == 100
    return specimen


def load_with_peers(rows):
    rows.create()
    specimen, peer = rows.fetch_mode(FETCH_PEERS).defer("integer").order_by("pk")
    assert peer.integer == 0
    return specimen


def load_by_refresh(rows):
    specimen = Specimen(pk=rows.get().pk)
    specimen.refresh_from_db(using=rows.db)
    specimen._state.adding = False
    return specimen


def load_by_bulk_create(rows):
    rows.all().delete()
    return rows.bulk_create([Specimen(pk=1, integer=100)])[0]


def load_by_bulk_update(rows):
    rows.update(integer=7)
    specimen = rows.get()
    specimen.integer = 100
    rows.bulk_update(iter([specimen]), ["integer"])
    return specimen


LOADERS = {
    "deferred": load_deferred,
    "FETCH_PEERS": load_with_peers,
    "refresh_from_db": load_by_refresh,
    "bulk_create": load_by_bulk_create,
    "bulk_update": load_by_bulk_update,
    "raw": lambda rows: rows.raw("SELECT * FROM testapp_specimen")[0],
    "copy": lambda rows: copy.copy(rows.get()),
    "deepcopy": lambda rows: copy.deepcopy(rows.get()),
    "pickle": lambda rows: pickle.loads(pickle.dumps(rows.get())),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_every_loader_records_loaded_value(rows, specimen, loader):
    specimen = LOADERS[loader](rows)
    rows.update(integer=99)
    specimen.save()
    specimen.integer = 1
    with pytest.raises(StaleInstanceError):
        specimen.save()
    assert rows.get(pk=specimen.pk).integer == 99


def test_refresh_that_defers_field_preserves_unsaved_change(rows, specimen):
    specimen.integer = 1
    specimen.refresh_from_db(from_queryset=rows.defer("integer"))
    specimen.save()
    assert rows.get().integer == 1


def test_instance_can_be_saved_after_related_manager_add():
    item, coupon, remark = Item.objects.create(), Coupon.objects.create(), Remark.objects.create()
    item.coupons.add(coupon)
    Specimen.objects.create().remarks.add(remark)
    coupon.spent, remark.text = 1, "saved"
    coupon.save()
    remark.save()
    assert (item.coupons.get().spent, Remark.objects.get().text) == (1, "saved")


@pytest.mark.parametrize("depth", [1, 2])
def test_rolled_back_save_is_rewritten(rows, specimen, using, depth):
    with transaction.atomic(using) if depth == 2 else nullcontext():
        specimen.char = "kept"
        specimen.save()
        with suppress(ZeroDivisionError), transaction.atomic(using):
            for specimen.integer in (98, 99):
                specimen.save()
            with transaction.atomic(using):
                specimen.text = "released"
                specimen.save()
            raise ZeroDivisionError
        rows.update(char="other")
        specimen.save()
    assert rows.values_list("char", "integer", "text").get() == ("other", 99, "released")


def test_rolled_back_insert_is_reinserted():
    with suppress(ZeroDivisionError), transaction.atomic():
        item = Item.objects.create(stock=1)
        raise ZeroDivisionError
    item.save()
    assert Item.objects.get().stock == 1


def test_rounded_decimal_is_not_conflict(rows, specimen):
    for specimen.decimal in (Decimal("1.005"), Decimal("2.994"), 3.1, "4"):
        specimen.save()
    assert rows.get().decimal == 4


@pytest.mark.postgres
def test_row_is_locked_during_python_comparison(monkeypatch, in_thread):
    specimen, errors = Specimen.objects.create(decimal=Decimal("1.005")), []

    def compare_and_probe(*args):
        probe = transaction.atomic(Specimen.objects.select_for_update(nowait=True).get)
        errors.append(type(in_thread(probe).exception(30)))
        return is_stored_as(*args)

    monkeypatch.setattr("distlock._instances.saving.is_stored_as", compare_and_probe)
    specimen.decimal = 2
    specimen.save()
    assert errors == [OperationalError]


@pytest.mark.postgres
def test_save_blocked_on_row_detects_concurrent_commit(monkeypatch, in_thread):
    """The conflict is detected even if `_base_manager` joins another table."""

    class JoiningManager(models.Manager):
        def get_queryset(self):
            return super().get_queryset().filter(item__stock=0)

    coupon = Coupon.objects.create(item=Item.objects.create())
    monkeypatch.setitem(vars(Coupon._meta), "base_manager", manager := JoiningManager())
    manager.model = Coupon
    coupon.spent += 1
    with transaction.atomic():
        Coupon.objects.update(spent=1)
        save_future = in_thread(coupon.save)
        in_thread(wait_until, is_blocked_in_postgres).result()
    assert isinstance(save_future.exception(30), StaleInstanceError)


class EncryptedField(models.TextField):
    def get_prep_value(self, value):
        return f"{secrets.token_hex(4)}:{value}"

    def from_db_value(self, value, *context):
        return value.partition(":")[2]


class XmlField(models.Field):
    """A field of type `xml`, for which PostgreSQL has no `=` operator."""

    def db_type(self, connection):
        return "xml"


@pytest.mark.postgres
@isolate_apps("tests.testapp")
@pytest.mark.parametrize("name", ["secret", "document", "tags", "label"])
def test_conflict_is_detected_for_custom_column_types(name, request):
    class Custom(LockableMixin):
        secret = EncryptedField(default="<a/>")
        document = XmlField(default="<a/>")
        tags = ArrayField(models.CharField(max_length=9), default=list)
        label = models.TextField(default="<a/>", db_collation="caseless")

        class Meta:
            app_label = "testapp"

    run_query(
        "CREATE COLLATION IF NOT EXISTS caseless "
        "(provider = icu, locale = 'und-u-ks-level2', deterministic = false)"
    )
    with connection.schema_editor() as editor:
        editor.create_model(Custom)
    request.addfinalizer(lambda: run_query("DROP TABLE testapp_custom"))
    first, second = Custom.objects.create(), Custom.objects.get()
    for text in ("<b/>", "<A/>"):
        setattr(first, name, [text] if name == "tags" else text)
        first.save()
    setattr(second, name, ["<c/>"] if name == "tags" else "<c/>")
    with pytest.raises(StaleInstanceError, match=name):
        second.save()
