"""`ExitStack` binds `__exit__` like a `with` statement, but its hold may outlive the block."""

import asyncio
import gc
from contextlib import AsyncExitStack, ExitStack, suppress

import pytest
from django.db import transaction

from distlock import Lock
from tests.support.locks import is_held
from tests.testapp.models import Item


def test_discarding_pop_all_keeps_the_lock():
    lock = Lock("export")
    with ExitStack() as stack:
        stack.enter_context(lock)  # `lock.__exit__` stays bound during the following lookups
        with ExitStack() as inner_stack:
            hold = inner_stack.enter_context(lock)
            inner_stack.pop_all()
    gc.collect()
    assert is_held("export")
    hold.release()
    assert not is_held("export")


def test_discarding_an_async_pop_all_keeps_the_lock():
    async def main():
        async with AsyncExitStack() as stack:
            hold = await stack.enter_async_context(Lock("export"))
            stack.pop_all()
        gc.collect()
        assert is_held("export")
        await hold.arelease()

    asyncio.run(main())
    assert not is_held("export")


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("create_block", [Lock, lambda item: item.locked(atomic=False)])
def test_hold_survives_the_rollback_of_its_first_transaction(create_block):
    item = Item.objects.create(stock=100)
    with ExitStack() as stack:
        with suppress(ZeroDivisionError), transaction.atomic():
            stack.enter_context(create_block(item))
            stock = Item.objects.get().stock
            raise ZeroDivisionError
        Item.objects.update(stock=stock - 1)
    assert Item.objects.get().stock == 99
