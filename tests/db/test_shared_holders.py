"""A shared holder has no fence, so its lease is verified in Redis before each commit."""

import pytest
from django.db import transaction

from distlock import Lock, LockLost
from distlock.testing import unavailable

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.mark.parametrize("lock_options", [{"shared": True}, {"limit": 2}], ids=str)
@pytest.mark.parametrize("atomic", [False, True])
def test_stale_shared_holder_commits_nothing(items, using, lock_redis, lock_options, atomic):
    with pytest.raises(LockLost), Lock("stock", using=using, atomic=atomic, **lock_options):
        row_count = items.count()
        lock_redis.flushdb()
        items.create(stock=row_count)
    assert not items.exists()


def test_stale_shared_holder_commits_nothing_in_outer_transaction(items, using, lock_redis):
    with pytest.raises(LockLost), transaction.atomic(using), Lock("stock", shared=True):
        row_count = items.count()
        lock_redis.flushdb()
        items.create(stock=row_count)
    assert not items.exists()


def test_read_only_stale_shared_holder_raises_lock_lost(items, using, lock_redis):
    with pytest.raises(LockLost), Lock("stock", using=using, shared=True, atomic=True):
        items.count()
        lock_redis.flushdb()


def test_shared_holder_commits_within_lease_while_redis_is_unavailable(items):
    with Lock("stock", shared=True), unavailable():
        items.create()
    assert items.exists()
