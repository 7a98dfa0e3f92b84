"""The fence table tolerates a backward clock step, and is pruned automatically."""

from datetime import timedelta

import pytest
from django.db import transaction
from django.utils import timezone

from distlock import Lock, LockLost
from distlock._db import tables
from distlock.models import Fence
from tests.support.locks import find_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

HOUR_IN_MICROSECONDS = 3600 * 10**6


def write_under_lock(using, name="stock"):
    with Lock(name, using=using, atomic=True) as hold:
        Item.objects.using(using).create()
    return hold.fence


@pytest.fixture
def future_fence(using, lock_redis):
    """Return a fence stored by a since-replaced Redis whose clock was one hour ahead."""
    fence = write_under_lock(using) + HOUR_IN_MICROSECONDS
    Fence.objects.using(using).update(fence=fence)
    lock_redis.flushdb()
    return fence


def test_current_holder_fence_advances_past_future_fence(using, future_fence):
    with Lock("stock", using=using, atomic=True) as hold:
        Item.objects.using(using).create()
        assert find_lock("stock").holders[0].fence == hold.fence > future_fence
    assert write_under_lock(using) > hold.fence
    assert Item.objects.using(using).count() == 3


def test_stale_holder_fence_does_not_advance(using, future_fence, lock_redis):
    with pytest.raises(LockLost), Lock("stock", using=using, atomic=True):
        lock_redis.flushdb()
        Item.objects.using(using).create()
    assert Fence.objects.using(using).get().fence == future_fence


def test_fence_advances_only_on_first_write(using):
    with pytest.raises(LockLost), Lock("stock", using=using) as hold:
        Item.objects.using(using).count()
        with hold.unguarded():
            Fence.objects.using(using).update(fence=hold.fence + 1)
        with transaction.atomic(using):
            Item.objects.using(using).create()
    assert not Item.objects.using(using).exists()


def test_hold_older_than_retention_is_verified_in_redis(lock_redis, monkeypatch):
    """With `lease=86400` and a pruned fence row, only Redis can reject the stale holder."""
    monkeypatch.setattr(tables, "RETENTION", 0)
    with pytest.raises(LockLost), Lock("a", lease=86400, atomic=True):
        lock_redis.flushall()
        Item.objects.create(stock=1)
    assert not Item.objects.exists()


# A process prunes shortly after startup and rarely afterwards, so each test spawns a new process.


def create_expired_rows(using, row_count):
    expired_at = timezone.now() - timedelta(days=30)
    rows = [Fence(id=key, fence=1, stamped_at=expired_at) for key in range(row_count)]
    Fence.objects.using(using).bulk_create(rows)
    return Fence.objects.using(using).filter(stamped_at=expired_at)


def test_pruning_deletes_only_expired_rows(using, spawn):
    write_under_lock(using, "recent")
    expired_rows = create_expired_rows(using, 10)
    spawn(write_under_lock, using).result()
    assert not expired_rows.exists()
    assert Fence.objects.using(using).count() == 2


def write_repeatedly(using, write_count):
    for _ in range(write_count):
        write_under_lock(using)


def test_backlog_is_pruned_in_batches(using, spawn):
    expired_rows = create_expired_rows(using, 2500)
    spawn(write_under_lock, using).result()
    assert 0 < expired_rows.count() < 2500
    spawn(write_repeatedly, using, 5).result()
    assert not expired_rows.exists()


def count_rows_in_transaction(using):
    with transaction.atomic(using):
        write_under_lock(using)
        return Fence.objects.using(using).count()


def test_pruning_runs_outside_application_transaction(using, spawn):
    expired_rows = create_expired_rows(using, 10)
    assert spawn(count_rows_in_transaction, using).result() == 11
    assert not expired_rows.exists()


@pytest.mark.postgres
def test_pruning_skips_locked_row(spawn):
    expired_rows = create_expired_rows("default", 10)
    with transaction.atomic():
        locked_row = expired_rows.select_for_update().first()
        spawn(write_under_lock, "default").result()
    assert expired_rows.get() == locked_row
