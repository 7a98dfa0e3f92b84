"""Every interface, with and without transactions, on one database and two, under each fault.

The holder adds 1 to a counter in each database and the contender adds 10, both by
read-modify-write. The fault is injected after the holder's write passes every in-process check.
"""

import asyncio
import inspect
import signal
import threading
from contextlib import ExitStack, suppress
from functools import partial
from itertools import product

import pytest
from asgiref.sync import sync_to_async
from celery import Celery
from django.db import connections, transaction
from django.http import HttpResponse
from django.test import RequestFactory

from distlock import Lock, LockError, distributed_lock
from distlock.celery import LockedTask
from scripts.lib.waiting import wait_until
from tests.support.locks import find_lock
from tests.support.processes import parent
from tests.support.threads import start_thread
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

NAME = "testapp.item:1"


def run_in_block(run_body, options):
    with Lock(NAME, **options):
        run_body()


def run_in_function(run_body, options):
    distributed_lock(NAME, **options)(run_body)()


def run_in_view(run_body, options):
    locked = distributed_lock(NAME, atomic=False, **options)(lambda r: run_body() or HttpResponse())
    return locked(RequestFactory().post("/"))


def run_in_get_locked(run_body, options):
    with Item.get_locked(1, atomic=False, **options):
        run_body()


def run_in_task(run_body, options):
    app = Celery(set_as_current=False)
    locked = app.task(base=LockedTask, lock=NAME, lock_options=options, name="t", shared=False)

    @locked
    def run_task():
        run_body()

    run_task.apply(throw=True)


def run_in_thread(run_body):
    return sync_to_async(run_body, thread_sensitive=False)()


async def run_in_async_block(run_body, options):
    async with Lock(NAME, **options):
        await run_in_thread(run_body)


async def run_in_async_view(run_body, options):
    async def handle_request(request):
        await run_in_thread(run_body)
        return HttpResponse()

    return await distributed_lock(NAME, **options)(handle_request)(RequestFactory().post("/"))


async def run_in_aget_locked(run_body, options):
    async with Item.aget_locked(1, **options):
        await sync_to_async(connections.close_all)()
        await run_in_thread(run_body)


INTERFACES = [
    run_in_block,
    run_in_function,
    run_in_view,
    run_in_get_locked,
    run_in_task,
    run_in_async_block,
    run_in_async_view,
    run_in_aget_locked,
]


def add_stock(amount, aliases, atomic, before_sending=None):
    def pause_once(connection):
        del connection.validate_no_broken_transaction
        before_sending()

    try:
        with ExitStack() as stack:
            for alias in aliases if atomic else ():
                stack.enter_context(transaction.atomic(alias))
            stocks = {alias: Item.objects.using(alias).get().stock for alias in aliases}
            for alias in aliases:
                if before_sending and alias == aliases[-1]:
                    # Django calls this method just before it passes a statement to the driver.
                    connection = connections[alias]
                    connection.validate_no_broken_transaction = partial(pause_once, connection)
                Item.objects.using(alias).update(stock=stocks[alias] + amount)
    finally:
        connections.close_all()


async def get_outcome(interface, run_body, options):
    """Run `run_body` through `interface`, and return the outcome reported to the caller."""
    try:
        if inspect.iscoroutinefunction(interface):
            response = await interface(run_body, options)
        else:
            response = await run_in_thread(partial(interface, run_body, options))
    except LockError as error:
        return "partial" if error.after_commit else "retryable"
    return "retryable" if response and "Retry-After" in response else "committed"


def start_contender(aliases, atomic, options):
    """Start the contender, and return its future once it has finished or is blocked."""
    initial_lock = find_lock(NAME)
    contender = start_thread(
        run_in_block, partial(add_stock, 10, aliases, atomic), {**options, "wait": 30}
    )

    def is_holding_or_queued():
        lock = find_lock(NAME)
        fences = [
            [entry.fence for entry in snapshot.holders]
            for snapshot in (initial_lock, lock)
            if snapshot
        ]
        return lock and (not initial_lock or lock.waiters or fences[0] != fences[1])

    wait_until(lambda: contender.done() or is_holding_or_queued())
    # Not every database exposes blocked sessions, so use a timeout. A timeout that is too short
    # weakens the test but cannot fail it.
    with suppress(TimeoutError):
        contender.result(0.2)
    return contender


def inject_flush(interface, aliases, atomic, options, lock_redis, spawn):
    contenders = []

    def trigger_fault():
        lock_redis.flushdb()
        contenders.append(start_contender(aliases, atomic, options))

    outcome = asyncio.run(
        get_outcome(interface, partial(add_stock, 1, aliases, atomic, trigger_fault), options)
    )
    return outcome, contenders[0]


def run_frozen_holder(interface, aliases, atomic, options):
    def trigger_fault():
        parent.send()
        signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)

    return asyncio.run(
        get_outcome(interface, partial(add_stock, 1, aliases, atomic, trigger_fault), options)
    )


def inject_freeze(interface, aliases, atomic, options, lock_redis, spawn):
    holder = spawn(run_frozen_holder, interface, aliases, atomic, {**options, "lease": 1})
    holder.receive()
    wait_until(lambda: not find_lock(NAME))
    contender = start_contender(aliases, atomic, options)
    holder.resume()
    return holder.result(), contender


def inject_cancellation(interface, aliases, atomic, options, lock_redis, spawn):
    paused, resumed, written = threading.Event(), threading.Event(), []

    def run_body():
        add_stock(1, aliases, atomic, lambda: (paused.set(), resumed.wait(30)))
        written.append(True)

    async def main():
        holder = asyncio.create_task(get_outcome(interface, run_body, options))
        await asyncio.to_thread(paused.wait, 30)
        holder.cancel()
        await asyncio.wait([holder], timeout=0.2)
        contender = await asyncio.to_thread(start_contender, aliases, atomic, options)
        resumed.set()
        await asyncio.wait([holder])
        return contender

    contender = asyncio.run(main())  # also joins the cancelled task's executor thread
    return "committed" if written else "partial", contender


@pytest.fixture
def run_scenario(lock_redis, spawn):
    def run_scenario(fault, interface, aliases, atomic, **options):
        for alias in aliases:
            Item.objects.using(alias).create(pk=1)
        outcome, contender = fault(interface, aliases, atomic, options, lock_redis, spawn)
        contender.result(30)
        return outcome, [Item.objects.using(alias).get().stock for alias in aliases]

    return run_scenario


def iter_scenarios():
    """Yield every combination. The third that is not `slow` covers every pair of values."""
    faults = [inject_flush, inject_freeze, inject_cancellation]
    modes = product([False, True], [["default"], ["default", "sqlite"]])
    for indexed in product(*map(enumerate, [INTERFACES, modes, faults])):
        indexes, (interface, (atomic, aliases), fault) = zip(*indexed, strict=True)
        name = f"{interface.__name__}-atomic={atomic}-{len(aliases)}-{fault.__name__}"
        marks = [pytest.mark.slow] if sum(indexes) % 3 else []
        yield pytest.param(interface, atomic, aliases, fault, id=name, marks=marks)


@pytest.mark.parametrize(("interface", "atomic", "aliases", "fault"), list(iter_scenarios()))
def test_no_update_is_lost_and_reported_outcome_is_accurate(
    run_scenario, interface, atomic, aliases, fault
):
    outcome, stocks = run_scenario(fault, interface, aliases, atomic)
    assert set(stocks) <= {"committed": {11}, "retryable": {10}, "partial": {10, 11}}[outcome]


@pytest.mark.parametrize("fault", [inject_flush, inject_freeze, inject_cancellation])
def test_every_fault_loses_update_without_fence(run_scenario, fault, monkeypatch):
    def run_contender_to_completion(*args, start=start_contender):
        (contender := start(*args)).result(30)
        return contender

    monkeypatch.setitem(globals(), "start_contender", run_contender_to_completion)
    assert run_scenario(fault, run_in_async_block, ["default"], False, using=None)[1] == [1]
