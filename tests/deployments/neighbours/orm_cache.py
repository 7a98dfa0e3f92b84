"""Print, as JSON, the stock values that are read with the ORM cache app in `sys.argv[1]`."""

import json
import sys
from contextlib import suppress

from django.db import connection, transaction

from tests.deployments.neighbours.project import REDIS_URL, configure_django

configure_django(
    INSTALLED_APPS=["django.contrib.contenttypes", "distlock", "tests.testapp", sys.argv[1]],
    CACHEOPS_REDIS=f"{REDIS_URL}/3",
    CACHEOPS={"testapp.item": {"ops": "all", "timeout": 600}},
)

from distlock import Lock, LockLost  # noqa: E402
from distlock.testing import lose  # noqa: E402
from tests.support.threads import start_thread  # noqa: E402
from tests.testapp.models import Item  # noqa: E402


def read_stock():
    return Item.objects.get(pk=item.pk).stock


def save_stock(value):
    item.stock = value
    item.save()


def read_stock_in_thread():
    return start_thread(read_stock).result(30)


item, results = Item.objects.create(stock=1), {}
read_stock()
connection.create_cursor().execute("UPDATE testapp_item SET stock = 2")  # bypasses the cache
results["with no lock"] = read_stock()
with Lock("x", using=None):
    results["with using=None"] = read_stock()
with Lock("x"):
    results["under a lock"] = read_stock()
with item.locked(atomic=False):
    results["in the mixin"] = item.stock

with Lock("x", atomic=True):
    save_stock(3)
results["after a locked save"] = read_stock_in_thread()

with suppress(LockLost), Lock("x"), transaction.atomic():
    save_stock(0)
    lose("x")
read_stock_in_thread()
save_stock(4)
results["after a rejected commit"] = read_stock_in_thread()

with suppress(LockLost), Lock("x", atomic=True):
    lose("x")
    transaction.atomic().__enter__()
save_stock(5)
results["after a rejected savepoint"] = read_stock_in_thread()
print(json.dumps(results))
