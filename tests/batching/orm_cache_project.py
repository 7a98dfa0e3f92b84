"""Print the stock that ORM cache `argv[1]` returns around a batch in the caller's transaction."""

import json
import sys
from contextlib import suppress

from django.db import transaction

from tests.deployments.neighbours.project import REDIS_URL, configure_django

configure_django(
    INSTALLED_APPS=["django.contrib.contenttypes", "distlock", "tests.testapp", sys.argv[1]],
    CACHEOPS_REDIS=f"{REDIS_URL}/3",
    CACHEOPS={"testapp.item": {"ops": "all", "timeout": 600}},
)

from distlock import batched  # noqa: E402
from tests.support.threads import start_thread  # noqa: E402
from tests.testapp.models import Item  # noqa: E402


@batched()
def set_stock(pk, values):
    Item(pk=pk, stock=values[-1]).save()
    return values


def get_stock():
    return Item.objects.get(pk=pk).stock


pk, stocks = Item.objects.create(stock=1).pk, []
with transaction.atomic():
    set_stock(pk, 2)
    stocks.append(start_thread(get_stock).result(30))  # caches the committed row
stocks.append(get_stock())
with suppress(KeyError), transaction.atomic():
    set_stock(pk, 3)
    stocks.append(get_stock())
    raise KeyError
stocks.append(get_stock())
print(json.dumps(stocks))
