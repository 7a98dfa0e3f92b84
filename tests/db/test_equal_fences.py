"""Two Redis primaries can grant one name in the same microsecond, with the same fence."""

import pytest

from distlock import Lock, LockLost
from distlock._lock import get_state
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.mark.parametrize("first_statement", ["read", "write", "read in a transaction"])
def test_first_of_two_holders_with_equal_fences_is_rejected(
    using, lock_redis, in_thread, first_statement
):
    items = Item.objects.using(using)
    items.create(stock=0)

    def increment_with_fence(fence):
        with Lock("stock", atomic="transaction" in first_statement, using=using) as hold:
            get_state(hold).grants[0].fence = fence
            items.update(stock=1 if first_statement == "write" else items.get().stock + 1)

    with pytest.raises(LockLost), Lock("stock", lease=600) as first:
        stock = items.get().stock
        lock_redis.flushall()
        in_thread(increment_with_fence, first.fence).result(30)
        items.update(stock=stock + 10)
    assert items.get().stock == 1
