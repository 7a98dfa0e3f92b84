import functools
import uuid
from pathlib import Path

from django.contrib.contenttypes.fields import GenericForeignKey, GenericRelation
from django.contrib.contenttypes.models import ContentType
from django.db import models
from django.utils.functional import cached_property

from distlock.models import LockableMixin


class Item(LockableMixin, models.Model):
    # The staleness check in `save()` would mask a broken lock or fence.
    lock_check_stale = False

    stock = models.IntegerField(default=0)

    def __str__(self):
        return f"item {self.pk}"


class Sale(models.Model):
    # `db_constraint=False`: a foreign key check locks the `Item` row, which masks a broken lock.
    item = models.ForeignKey(Item, models.CASCADE, related_name="sales", db_constraint=False)
    buyer = models.CharField(max_length=100, blank=True)

    def __str__(self):
        return f"sale {self.pk}"


class ItemProxy(Item):
    class Meta:
        proxy = True


class Gadget(Item):
    """Uses multi-table inheritance, so each `Gadget` row has a parent `Item` row."""

    voltage = models.IntegerField(default=0)


class Ticket(LockableMixin, models.Model):
    """Has a UUID primary key, which is set before the first `save()`."""

    id = models.UUIDField(primary_key=True, default=uuid.uuid4)
    item = models.ForeignKey(Item, models.SET_NULL, null=True)

    def __str__(self):
        return f"ticket {self.pk}"


class Coupon(LockableMixin, models.Model):
    """Caches derived values in `__init__`, in both `cached_property` types and in `lru_cache`."""

    spent = models.IntegerField(default=0)
    notes = models.JSONField(default=list)
    item = models.ForeignKey(Item, models.SET_NULL, null=True, related_name="coupons")

    def __str__(self):
        return f"coupon {self.pk}"

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.initial_spent = vars(self).get("spent")

    @cached_property
    def django_cached_count(self):
        return self.uses.count()

    @functools.cached_property
    def functools_cached_count(self):
        return self.uses.count()

    def create_audit_entry(self):
        """Copy `_change_reason` to a new `Use`. The load and store resemble a memoizing method."""
        entry = Use()
        entry._change_reason = self._change_reason
        return entry

    @functools.lru_cache  # noqa: B019
    def get_cached_use_count(self):
        return self.uses.count()


class Use(models.Model):
    coupon = models.ForeignKey(Coupon, models.CASCADE, related_name="uses")
    refunded = models.BooleanField(default=False)

    def __str__(self):
        return f"use {self.pk}"


class Specimen(LockableMixin, models.Model):
    """Has a field of every built-in type."""

    big_integer = models.BigIntegerField(default=0)
    binary = models.BinaryField(null=True)
    boolean = models.BooleanField(default=False)
    char = models.CharField(max_length=20, blank=True)
    date = models.DateField(null=True, blank=True)
    datetime = models.DateTimeField(null=True, blank=True)
    decimal = models.DecimalField(max_digits=8, decimal_places=2, default=0)
    duration = models.DurationField(null=True, blank=True)
    email = models.EmailField(blank=True)
    file = models.FileField(blank=True)
    file_path = models.FilePathField(path=Path(__file__).parent, blank=True)
    float = models.FloatField(default=0)
    integer = models.IntegerField(default=0)
    ip_address = models.GenericIPAddressField(null=True, blank=True)
    json = models.JSONField(null=True, blank=True)
    positive = models.PositiveIntegerField(default=0)
    slug = models.SlugField(blank=True)
    small_integer = models.SmallIntegerField(db_default=0)
    text = models.TextField(blank=True)
    time = models.TimeField(null=True, blank=True)
    url = models.URLField(blank=True)
    uuid = models.UUIDField(null=True, blank=True)
    coupon = models.ForeignKey(Coupon, models.SET_NULL, null=True, blank=True, related_name="+")
    coupons = models.ManyToManyField(Coupon, blank=True, related_name="+")
    doubled = models.GeneratedField(
        expression=models.F("integer") * 2, output_field=models.BigIntegerField(), db_persist=True
    )
    updated_at = models.DateTimeField(auto_now=True)
    remarks = GenericRelation("Remark")

    def __str__(self):
        return f"specimen {self.pk}"


class Remark(LockableMixin, models.Model):
    text = models.TextField(blank=True)
    content_type = models.ForeignKey(ContentType, models.CASCADE, null=True, db_constraint=False)
    object_id = models.IntegerField(null=True)
    subject = GenericForeignKey()

    def __str__(self):
        return self.text
