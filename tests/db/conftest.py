import pytest

from distlock import Lock
from tests.support.threads import start_thread


@pytest.fixture
def items(using):
    from tests.testapp.models import Item  # conftest.py is imported before django.setup()

    return Item.objects.using(using)


@pytest.fixture
def supersede_holder(lock_redis, items):
    """Return a function that flushes Redis and reads as the next holder of "stock".

    The previous holder is not notified.
    """

    def read_under_lock():
        with Lock("stock"):
            items.count()

    def supersede_holder():
        lock_redis.flushdb()
        start_thread(read_under_lock).result(30)

    return supersede_holder
