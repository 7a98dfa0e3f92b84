"""A holder that has not detected the loss of its lock runs concurrently with its successor."""

import re
import threading
from contextlib import suppress

import pytest
from django.db import connection, transaction
from django.db.models import F

from distlock import Lock, LockError
from tests.testapp.models import Item

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]

READ_SQL = "SELECT stock FROM testapp_item"


def read_in_failed_savepoint():
    with suppress(ZeroDivisionError), transaction.atomic():
        stock = Item.objects.get().stock
        raise ZeroDivisionError
    return stock


def read_with_callproc():
    with connection.cursor() as cursor:
        cursor.callproc("query_to_xml", [READ_SQL, False, False, ""])
        return int(re.search(r"<stock>(\d+)", cursor.fetchone()[0])[1])


def read_with_copy():
    with connection.cursor() as cursor, cursor.copy(f"COPY ({READ_SQL}) TO STDOUT") as copy:
        [[stock]] = copy.rows()
        return int(stock)


@pytest.mark.parametrize(
    "read_stock", [read_in_failed_savepoint, read_with_callproc, read_with_copy]
)
def test_stale_holder_cannot_commit_after_successor_first_read(read_stock, in_thread, lock_redis):
    Item.objects.create(stock=10)
    held, resume = threading.Event(), threading.Event()
    stale_holder = in_thread(sell_on_event, held, resume)
    assert held.wait(30)
    lock_redis.flushdb()

    with Lock("item", atomic=True):
        stock = read_stock()
        resume.set()
        stale_sale_count = stale_holder.result()
        Item.objects.update(stock=stock - 1)

    assert Item.objects.get().stock == 10 - 1 - stale_sale_count


def sell_on_event(held, resume):
    with suppress(LockError), Lock("item", wait=1, atomic=True):
        held.set()
        assert resume.wait(30)
        Item.objects.update(stock=F("stock") - 1)
        return 1
    return 0
