"""Runs a coroutine function as an ASGI or WSGI server would, and records writes as `Sale` rows."""

import asyncio

from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.db import connections

from tests.support.threads import start_thread
from tests.testapp.models import Sale

TIMEOUT = 30


def run_under_asgi(function):
    async def handle_request():
        async with ThreadSensitiveContext(), asyncio.timeout(TIMEOUT):
            try:
                return await function()
            finally:
                await sync_to_async(connections.close_all)()

    return asyncio.run(handle_request())


def run_under_wsgi(function):
    return start_thread(async_to_sync(function)).result(TIMEOUT)


async def create_sale(buyer, using="default"):
    await Sale.objects.using(using).acreate(item_id=1, buyer=buyer)


def get_buyers(using="default"):
    return sorted(Sale.objects.using(using).values_list("buyer", flat=True))
