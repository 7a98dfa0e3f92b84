"""With `atomic=True`, an async block commits all of its writes or none, and reports the outcome."""

import asyncio
import threading
from contextlib import asynccontextmanager, suppress

import pytest
from asgiref.sync import sync_to_async
from django.db import close_old_connections, connection, transaction
from django.http import HttpResponse, StreamingHttpResponse
from django.test import AsyncClient

from distlock import Lock, LockError, LockLost
from distlock.decorators import distributed_lock, run_once
from scripts.lib.waiting import wait_until
from tests.holds.test_cancellation import CancellingAwaitable
from tests.support.async_requests import create_sale, get_buyers, run_under_asgi, run_under_wsgi
from tests.support.databases import run_query
from tests.support.locks import get_queue_length, is_held, revoke_lock
from tests.testapp.models import Item, Sale

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.fixture(params=[run_under_asgi, run_under_wsgi], ids=["asgi", "wsgi"])
def run_request(request):
    return request.param


@pytest.fixture(autouse=True)
def _check_for_leaked_threads():
    yield
    wait_until(lambda: not any("distlock-transaction" in t.name for t in threading.enumerate()))


async def run_in_block(item, body):
    async with Lock(item, atomic=True):
        await body()


async def run_with_handle(item, body):
    hold = await Lock(item, atomic=True).aacquire()
    try:
        await body()
    except ValueError:
        await sync_to_async(transaction.set_rollback)(True)
    await hold.arelease()


async def run_decorated(item, body):
    await distributed_lock(item.lock_name, atomic=True)(body)()


async def run_alocked(item, body):
    async with item.alocked(atomic=True):
        await body()


async def run_aget_locked(item, body):
    async with Item.aget_locked(item.pk, atomic=True):
        await body()


async def run_aget_many_locked(item, body):
    async with Item.aget_many_locked([item.pk], atomic=True):
        await body()


@pytest.mark.parametrize(
    "run_locked",
    [
        run_in_block,
        run_with_handle,
        run_decorated,
        run_alocked,
        run_aget_locked,
        run_aget_many_locked,
    ],
)
def test_each_interface_commits_or_rolls_back(run_locked):
    item = Item.objects.create()

    async def create_sales():
        await asyncio.gather(create_sale("a"), create_sale("b"))

    async def create_sales_and_raise():
        await asyncio.gather(create_sale("c"), create_sale("d"))
        raise ValueError

    async def main():
        with suppress(ValueError):
            await run_locked(item, create_sales_and_raise)
        await run_locked(item, create_sales)
        await create_sale("outside")

    run_under_asgi(main)
    assert get_buyers() == ["a", "b", "outside"]
    assert not is_held(item.lock_name)


@pytest.mark.postgres
def test_concurrent_transactions_of_one_request_are_independent(run_request):
    async def main():
        barrier = asyncio.Barrier(4)

        async def run_sale(buyer):
            async with Lock(buyer, atomic=True):
                await create_sale(buyer)
                await barrier.wait()
                await barrier.wait()
                if buyer == "raises":
                    raise ValueError
                if buyer == "cancelled":
                    asyncio.current_task().cancel()
                    await asyncio.Event().wait()

        tasks = [
            asyncio.create_task(run_sale(buyer)) for buyer in ("commits", "raises", "cancelled")
        ]
        await barrier.wait()
        assert await Sale.objects.acount() == 0
        await create_sale("outside")
        await barrier.wait()
        return await asyncio.gather(*tasks, return_exceptions=True)

    outcomes = run_request(main)
    assert list(map(type, outcomes)) == [type(None), ValueError, asyncio.CancelledError]
    assert get_buyers() == ["commits", "outside"]


@pytest.mark.postgres
def test_transactions_are_not_limited_by_the_default_executor():
    async def main():
        barrier = asyncio.Barrier(34)  # the default executor has at most 32 threads

        async def wait_at_barrier(index):
            async with Lock(f"order:{index}", atomic=True):
                await barrier.wait()

        await asyncio.gather(*map(wait_at_barrier, range(barrier.parties)))

    run_under_asgi(main)


def test_waiters_use_no_thread_and_no_update_is_lost(using):
    item = Item.objects.using(using).create()

    async def increment_stock():
        async with Item.aget_locked(item.pk, atomic=True, using=using, wait=30) as row:
            if row.stock == 0:
                await asyncio.to_thread(wait_until, lambda: get_queue_length(item.lock_name) == 4)
                assert sum("distlock-transaction" in t.name for t in threading.enumerate()) == 1
            row.stock += 1
            await row.asave()

    async def main():
        await asyncio.gather(*(increment_stock() for _ in range(5)))

    run_under_asgi(main)
    assert Item.objects.using(using).get().stock == 5


@pytest.mark.parametrize("cancel_after_reply", [False, True])
@pytest.mark.parametrize("is_borrowed", [False, True])
def test_cancellation_at_any_await_raises_only_if_nothing_committed(
    cancel_after_reply, is_borrowed
):
    async def run_sale(buyer):
        async with Lock("stock", atomic=True):
            await create_sale(buyer)

    async def cancel_at_suspension(suspension_index):
        was_cancelled = await CancellingAwaitable(
            run_sale(str(suspension_index)), suspension_index, cancel_after_reply
        )
        return was_cancelled, asyncio.current_task().cancelling()

    async def main():
        committed = []
        if is_borrowed:
            await sync_to_async(run_query)("SELECT 1")  # raw SQL may leave session state
        for suspension_index in range(1000):
            was_cancelled, was_deferred = await asyncio.create_task(
                cancel_at_suspension(suspension_index)
            )
            if not was_cancelled:
                committed.append(str(suspension_index))
                if not was_deferred:
                    break
        return committed

    committed = run_under_asgi(main)
    assert get_buyers() == sorted(committed)
    assert len(committed) > 1
    assert "0" not in committed
    wait_until(lambda: not is_held("stock"))


def test_cancellation_during_commit_is_deferred_until_after_the_block():
    steps = []

    async def run_sale():
        task, loop = asyncio.current_task(), asyncio.get_running_loop()

        async def cancel_task():
            task.cancel()

        def cancel_from_thread():
            asyncio.run_coroutine_threadsafe(cancel_task(), loop).result()

        async with Lock("stock", atomic=True):
            await create_sale("a")
            await sync_to_async(transaction.on_commit)(cancel_from_thread)
        steps.append("committed")
        await asyncio.Event().wait()

    async def main():
        await asyncio.wait([task := asyncio.create_task(run_sale())])
        assert task.cancelled()

    run_under_asgi(main)
    assert (steps, get_buyers()) == (["committed"], ["a"])
    assert not is_held("stock")


def test_lost_lock_rolls_back_the_transaction():
    async def main():
        async with Lock("stock", atomic=True):
            await create_sale("a")
            await asyncio.to_thread(revoke_lock, "stock")

    with pytest.raises(LockLost):
        run_under_asgi(main)
    assert get_buyers() == []


def test_nested_locks_use_savepoints_and_are_held_until_commit(run_request, using):
    def raise_in_sync_block():
        with suppress(ValueError), Lock("sync", atomic=True, using=using):
            Sale.objects.using(using).create(item_id=1, buyer="sync")
            raise ValueError

    async def run_sale(buyer):
        with suppress(ValueError):
            async with Lock(buyer, atomic=True, using=using):
                await create_sale(buyer, using)
                if buyer == "fails":
                    raise ValueError

    async def main():
        async with Lock("outer", atomic=True, using=using):
            await asyncio.gather(run_sale("fails"), run_sale("inner"))
            await sync_to_async(raise_in_sync_block)()
            await run_sale("outer")
            assert is_held("inner")
            with pytest.raises(LockError, match="wait=None"):
                await Lock("other", wait=None).aacquire()
        with suppress(ValueError):
            async with Lock("outer", atomic=True, using=using):
                await run_sale("rolled back with the outer block")
                raise ValueError

    run_request(main)
    assert get_buyers(using) == ["inner", "outer"]
    assert not any(map(is_held, ["outer", "inner", "fails", "sync"]))


def test_on_commit_callbacks_run_as_the_owner_and_only_after_a_commit():
    calls = []

    def record_call():
        calls.append((Lock("stock").is_held(), connection.in_atomic_block))
        raise KeyError

    async def main():
        with suppress(ValueError):
            async with Lock("stock", atomic=True):
                await sync_to_async(transaction.on_commit)(record_call)
                raise ValueError
        with pytest.raises(KeyError):
            async with Lock("stock", atomic=True):
                await create_sale("a")
                await sync_to_async(transaction.on_commit)(record_call)

    run_under_asgi(main)
    assert (calls, get_buyers()) == ([(True, False)], ["a"])
    assert not is_held("stock")


@pytest.mark.parametrize("should_fail", [False, True])
def test_task_that_outlives_the_block_can_query_only_after_commit(run_request, should_fail):
    async def main():
        has_exited = asyncio.Event()

        async def create_sale_after_exit():
            await has_exited.wait()
            await create_sale("later")

        with suppress(ValueError):
            async with Lock("stock", atomic=True):
                task = asyncio.create_task(create_sale_after_exit())
                if should_fail:
                    raise ValueError
        has_exited.set()
        [outcome] = await asyncio.gather(task, return_exceptions=True)
        return type(outcome), await Sale.objects.acount()

    assert run_request(main) == ((LockError, 0) if should_fail else (type(None), 1))


def test_transaction_rolls_back_when_its_task_ends():
    async def acquire_lock_and_create_sale():
        hold = await Lock("stock", atomic=True).aacquire()
        await create_sale("a")
        return hold

    async def main():
        hold = await asyncio.create_task(acquire_lock_and_create_sale())
        assert await Sale.objects.acount() == 0
        with pytest.raises(LockError, match="same task"):
            await hold.arelease()

    run_under_asgi(main)
    wait_until(lambda: not is_held("stock"))
    assert get_buyers() == []


def test_hold_can_be_released_by_another_task_but_not_by_sync_code():
    async def main():
        for buyer in "ab":
            hold = await Lock("stock", atomic=True).aacquire()
            await create_sale(buyer)
            with pytest.raises(TypeError, match="arelease"):
                hold.release()
            await asyncio.shield(hold.arelease())
        await create_sale("outside")

    run_under_asgi(main)
    assert get_buyers() == ["a", "b", "outside"]


def test_generator_consumer_cannot_write_in_the_generator_transaction():
    @distributed_lock("stock", atomic=True)
    async def generate_sales(buyer):
        await create_sale(buyer)
        yield
        await create_sale(buyer)

    async def main():
        async for _ in generate_sales("complete"):
            pass
        async with asynccontextmanager(generate_sales)("manager"):
            await create_sale("in the manager")
        async for _ in generate_sales("incomplete"):
            break
        with pytest.raises(LockError, match="async generator"):
            await create_sale("would be lost")
        await asyncio.to_thread(wait_until, lambda: not is_held("stock"))
        await create_sale("outside")

    run_under_asgi(main)
    assert get_buyers() == [*["complete"] * 2, "in the manager", *["manager"] * 2, "outside"]


def test_close_old_connections_does_not_end_the_transaction():
    """Simulate Channels' `database_sync_to_async`, which calls `close_old_connections`."""

    async def main():
        async with Lock("stock", atomic=True):
            await create_sale("a")
            await sync_to_async(close_old_connections)()
            await create_sale("b")

    run_under_asgi(main)
    assert get_buyers() == ["a", "b"]


def test_cancelled_run_once_call_is_rolled_back():
    @run_once("order:{number}")
    async def create_order(number, is_cancelled):
        await create_sale("a")
        if is_cancelled:
            asyncio.current_task().cancel()
            await asyncio.Event().wait()
        return number

    async def main():
        await asyncio.wait([asyncio.create_task(create_order(1, True))])
        return await asyncio.gather(create_order(1, False), create_order(1, False))

    assert run_under_asgi(main) == [1, 1]
    assert get_buyers() == ["a"]


@pytest.mark.parametrize("outcome", ["response", "stream", "error"])
def test_async_view_commits_on_return(serve, run_request, outcome):
    async def generate_content():
        yield str(await asyncio.to_thread(is_held, "stock"))

    @distributed_lock("stock", atomic=True)
    async def handle_request(request):
        await create_sale("a")
        if outcome == "error":
            raise ValueError
        return StreamingHttpResponse(generate_content()) if outcome == "stream" else HttpResponse()

    async def main():
        response = await AsyncClient(raise_request_exception=False).post("/")
        sale_count = await Sale.objects.acount()
        if response.streaming:
            assert await sync_to_async(lambda: connection.in_atomic_block)() is False
            assert [chunk async for chunk in response.streaming_content] == [b"True"]
        return response.status_code, sale_count

    serve(handle_request)
    assert run_request(main) == ((500, 0) if outcome == "error" else (200, 1))
    assert not is_held("stock")
