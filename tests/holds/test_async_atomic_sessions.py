"""An async transaction sees the same data as its caller, and leaks no connection."""

import asyncio
import json
import os
import subprocess
import sys
import threading
from contextlib import suppress

import pytest
from asgiref.sync import ThreadSensitiveContext, async_to_sync, sync_to_async
from django.db import connection, connections, transaction
from django.test import TestCase

from distlock import Lock, LockError
from scripts.lib.waiting import wait_until
from tests.support.async_requests import create_sale, get_buyers, run_under_asgi, run_under_wsgi
from tests.support.databases import run_query
from tests.support.locks import get_queue_length, is_held
from tests.testapp.models import Sale

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


async def run_sale(buyer):
    with suppress(ValueError):
        async with Lock(buyer, atomic=True):
            await create_sale(buyer)
            if buyer == "fails":
                raise ValueError


async def run_concurrent_sales():
    await asyncio.gather(run_sale("fails"), run_sale("commits"), create_sale("outside"))


@pytest.mark.parametrize("is_rolled_back", [False, True])
def test_block_is_a_savepoint_in_the_sync_caller_transaction(in_thread, is_rolled_back):
    def handle_request():
        with transaction.atomic():
            async_to_sync(run_concurrent_sales)()
            assert get_buyers() == ["commits", "outside"]
            assert is_held("commits")
            transaction.set_rollback(is_rolled_back)

    in_thread(handle_request).result(30)
    assert get_buyers() == ([] if is_rolled_back else ["commits", "outside"])
    assert not is_held("commits")


@pytest.mark.django_db
class TestUnderTestCase(TestCase):
    async def test_block_is_a_savepoint_in_the_test_transaction(self):
        await create_sale("fixture")
        await run_concurrent_sales()
        async with Lock("stock", atomic=True):
            assert await sync_to_async(get_buyers)() == ["commits", "fixture", "outside"]
        assert not any(map(is_held, ["commits", "fails", "stock"]))


@pytest.mark.postgres
@pytest.mark.parametrize("run_request", [run_under_asgi, run_under_wsgi])
def test_block_preserves_the_caller_session_state(run_request):
    async def main():
        await sync_to_async(run_query)("SET app.tenant = 'a'")
        await run_concurrent_sales()
        async with Lock("stock", atomic=True):
            return await sync_to_async(run_query)("SELECT current_setting('app.tenant', true)")

    assert run_request(main) == "a"
    assert get_buyers() == ["commits", "outside"]


def test_block_preserves_thread_local_routing(settings):
    local = threading.local()

    class Router:
        def db_for_write(self, model, **hints):
            return getattr(local, "alias", "default") if model is Sale else None

    async def main():
        await sync_to_async(setattr)(local, "alias", "sqlite")
        async with Lock("stock", atomic=True):
            await Sale.objects.acreate(item_id=1, buyer="a")

    settings.DATABASE_ROUTERS = [Router()]
    run_under_asgi(main)
    assert (get_buyers(), get_buyers("sqlite")) == ([], ["a"])


@pytest.mark.postgres
def test_block_preserves_the_django_tenants_schema():
    environment = {**os.environ}
    del environment["DJANGO_SETTINGS_MODULE"]
    command = [sys.executable, "-m", "tests.holds.async_tenant_project"]
    process = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert json.loads(process.stdout) == ["a, public", "b, public"]


@pytest.mark.parametrize("changes", [{"NAME": ":memory:"}, {"AUTOCOMMIT": False}], ids=str)
def test_block_reuses_an_in_memory_or_manual_commit_connection(monkeypatch, changes):
    def get_connection():
        return connections["sqlite"]

    async def main():
        expected = await sync_to_async(get_connection)()
        async with Lock("stock", atomic=True):
            assert await sync_to_async(get_connection)() is expected

    monkeypatch.setitem(connections.settings, "sqlite", connections.settings["sqlite"] | changes)
    run_under_asgi(main)


def test_task_that_needs_the_borrowed_connection_raises_lock_error():
    async def main():
        await sync_to_async(run_query)("SELECT 1")  # raw SQL may leave session state
        has_begun = asyncio.Event()

        async def create_sale_outside_block():
            await has_begun.wait()
            await create_sale("outside")

        task = asyncio.create_task(create_sale_outside_block())
        async with Lock("stock", atomic=True, lease=1):
            await create_sale("a")
            has_begun.set()
            with pytest.raises(LockError, match="start it inside the block"):
                await task
            await create_sale("b")
        await create_sale("c")

    run_under_asgi(main)
    assert get_buyers() == ["a", "b", "c"]


def test_dedicated_connection_is_closed_on_block_exit():
    async def main():
        async with Lock("stock", atomic=True):
            own_connection = await sync_to_async(lambda: connections["default"])()
        assert own_connection.connection is None

    run_under_asgi(main)


@pytest.mark.postgres
@pytest.mark.parametrize("waiter_count", [0, 2])
def test_one_pooled_connection_serves_the_holder_and_its_waiters(monkeypatch, waiter_count):
    async def handle_request(buyer):
        async with ThreadSensitiveContext():
            await Sale.objects.acount()  # checks out the pooled connection, like authentication
            async with Lock("stock", atomic=True, wait=20):
                await create_sale(buyer)

    async def main():
        async with Lock("stock", using=None):
            waiters = asyncio.gather(*map(handle_request, ["waiter"] * waiter_count))
            await asyncio.to_thread(wait_until, lambda: get_queue_length("stock") == waiter_count)
        await waiters
        await handle_request("last")

    connection.close()
    pool = {"min_size": 1, "max_size": 1, "timeout": 5}
    with monkeypatch.context() as patch:
        patch.setitem(connection.settings_dict, "OPTIONS", {"pool": pool})
        try:
            asyncio.run(main())
        finally:
            connection.close_pool()
    assert get_buyers() == ["last", *["waiter"] * waiter_count]
