"""Owners that wait for each other: exactly one gets `LockDeadlock`, and the others continue."""

import asyncio
import threading

import pytest
from django.db import transaction

from distlock import Lock, LockBusy, LockDeadlock
from distlock._core import deadlocks
from distlock._core.scripts import PUBLISH_WAITS
from scripts.lib.waiting import wait_until
from tests.support.locks import count_script_calls, find_lock, get_queue_length, hold_in_thread
from tests.support.processes import parent
from tests.testapp.models import Item


def acquire_nested(first, second, ready, first_options=None, second_options=None):
    """Acquire `first`, call `ready`, then acquire `second`. Return any `LockDeadlock`."""
    with Lock(first, using=None, **first_options or {}):
        ready()
        try:
            with Lock(second, using=None, wait=None, **second_options or {}):
                return None
        except LockDeadlock as error:
            return error


def acquire_nested_in_process(first, second):
    return acquire_nested(first, second, lambda: (parent.send(), parent.receive()))


def get_deadlock_errors(futures):
    return [error for future in futures if (error := future.result(30))]


def test_cross_process_cycle_aborts_most_recent_waiter(spawn):
    processes = [spawn(acquire_nested_in_process, *names) for names in ("ab", "bc", "ca")]
    for process in processes:
        process.receive()
    for process, name in zip(processes, "bca", strict=True):
        process.send()
        wait_until(lambda: get_queue_length(name) or process.finished)  # noqa: B023

    first, second, error = (process.result() for process in processes)

    assert first is second is None and isinstance(error, LockBusy)
    assert [name for name, _ in error.cycle] == ["a", "b", "c"]
    for process, (name, holder) in zip(processes, error.cycle, strict=True):
        assert f"pid {process.pid} " in holder and f"{name!r}, held by {holder}" in str(error)


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_opposite_lock_order_in_transactions_raises_one_deadlock(in_thread):
    items, ready = [Item.objects.create(), Item.objects.create()], threading.Barrier(2, timeout=30)

    def increment_stock(items):
        with transaction.atomic():
            for item in items:
                with item.locked(wait=30):
                    item.stock += 1
                    item.save()
                if item is items[0]:
                    ready.wait()

    futures = [
        in_thread(increment_stock, list(Item.objects.order_by(order))) for order in ("pk", "-pk")
    ]

    assert {type(future.exception(30)) for future in futures} == {LockDeadlock, type(None)}
    assert [Item.objects.get(pk=item.pk).stock for item in items] == [1, 1]


def test_deadlock_between_tasks_on_one_loop_is_detected():
    async def acquire_pair(first, second, ready):
        async with Lock(first, using=None):
            await ready.wait()
            async with Lock(second, using=None, wait=30):
                pass

    async def main():
        ready = asyncio.Barrier(2)
        coroutines = acquire_pair("a", "b", ready), acquire_pair("b", "a", ready)
        return await asyncio.gather(*coroutines, return_exceptions=True)

    assert set(map(type, asyncio.run(main()))) == {LockDeadlock, type(None)}


def test_reader_queued_behind_writer_completes_cycle(in_thread):
    shared = {"shared": True}

    def wait_for_queued_writer():
        wait_until(lambda: get_queue_length("doc"))

    def acquire_exclusively():
        wait_until(lambda: find_lock("doc"))
        with Lock("doc", using=None, wait=30):
            pass

    reader = in_thread(
        acquire_nested, "doc", "x", lambda: wait_until(lambda: find_lock("x")), shared
    )
    late_reader = in_thread(acquire_nested, "x", "doc", wait_for_queued_writer, None, shared)

    assert len(get_deadlock_errors([reader, late_reader, in_thread(acquire_exclusively)])) == 1


def wait_for_scans(proxy):
    wait_until(lambda: count_script_calls(proxy, PUBLISH_WAITS) >= 4)


def test_long_acyclic_wait_chain_is_not_aborted(proxy, in_thread):
    ready = threading.Barrier(30, timeout=30).wait
    with hold_in_thread("30"):
        chain = [in_thread(acquire_nested, str(n), str(n + 1), ready) for n in range(30)]
        wait_for_scans(proxy)
    assert get_deadlock_errors(chain) == []


def test_cycle_through_counted_lock_with_unblocked_holder_is_not_aborted(proxy, in_thread):
    ready, counted = threading.Barrier(2, timeout=30).wait, {"limit": 2}
    with Lock("pool", limit=2):
        pair = [
            in_thread(acquire_nested, "pool", "x", ready, counted),
            in_thread(acquire_nested, "x", "pool", ready, None, counted),
        ]
        wait_for_scans(proxy)
    assert get_deadlock_errors(pair) == []


def test_cycle_observed_only_once_is_ignored(in_thread, monkeypatch):
    find_cycles, scans = deadlocks.DeadlockDetector._find_cycles, []

    def find_alternating_cycles(self, waits):
        scans.append(find_cycles(self, waits))
        step = 1 if sum(map(bool, scans)) % 2 else -1
        return {serial: cycle[::step] for serial, cycle in scans[-1].items()}

    with monkeypatch.context() as patch:
        patch.setattr(deadlocks.DeadlockDetector, "_find_cycles", find_alternating_cycles)
        ready = threading.Barrier(2, timeout=30).wait
        pair = [in_thread(acquire_nested, *names, ready) for names in ("ab", "ba")]
        wait_until(lambda: sum(map(bool, scans)) >= 3 or pair[0].done())
        assert not any(future.done() for future in pair)
    assert len(get_deadlock_errors(pair)) == 1


def test_waiter_holding_no_lock_publishes_no_waits(proxy):
    with hold_in_thread("a"), pytest.raises(LockBusy):
        Lock("a", using=None, wait=3 * deadlocks.SCAN_INTERVAL).acquire()
    assert not count_script_calls(proxy, PUBLISH_WAITS)
