"""A signal handler can raise at any point, as Celery's soft time limit does."""

import asyncio
import gc
import os
import random
import signal
import sys
from contextlib import suppress

import pytest
from django.core.signals import request_finished, request_started
from django.db import connection, transaction
from django.http import HttpResponse
from django.test import RequestFactory

import distlock
from distlock import Lock, distributed_lock, list_locks
from distlock._holds import scope
from distlock._holds.grant import owned_grants
from distlock.signals import lock_acquired
from scripts.lib.waiting import wait_until
from tests.support.locks import is_held
from tests.testapp.models import Item

pytestmark = [
    pytest.mark.django_db(transaction=True),
    # An interrupt can occur between the creation of a coroutine and its first step.
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
]

PACKAGE_DIRECTORY = os.path.dirname(distlock.__file__)
MODULE_LOCK = Lock("job", lease=600)


class Interrupt(Exception):
    pass


def raise_interrupt(*args):
    raise Interrupt


def run_plain_lock(pk):
    with MODULE_LOCK:
        pass


def run_nested_locks(pk):
    with Lock("a", "job", lease=600), Lock("job", "z", lease=600):
        pass


def run_locked_update(pk):
    with Lock("job", lease=600):
        Item.objects.filter(pk=pk).update(stock=1)


def run_get_locked(pk):
    with Item.get_locked(pk, lease=600) as item:
        item.save()


@distributed_lock("job", lease=600)
def count_items(request):
    return HttpResponse(Item.objects.count())


def run_locked_view(pk):
    count_items(RequestFactory().post("/"))


def run_async_lock(pk):
    async def main():
        with suppress(Interrupt):
            async with MODULE_LOCK:
                pass
            return False
        assert not scope.has_open_hold()
        return True

    if asyncio.run(main()):
        raise Interrupt


def assert_no_leaks():
    assert not scope.has_open_hold()
    assert not [grant for grant in owned_grants.values() if grant.is_referenced()]
    assert not connection.in_atomic_block and connection.get_autocommit()


def is_caused_by_interrupt(error):
    while error and not isinstance(error, Interrupt):
        error = error.__context__
    return bool(error)


def interrupt_at_call(call_number, run_operation, pk):
    """Raise `Interrupt` on entry to distlock's call `call_number`. Return whether it was raised."""
    call_count = 0

    def trace_call(frame, event, argument):
        nonlocal call_count
        code = frame.f_code
        # Python ignores exceptions in generator finalization, and asyncio in loop callbacks.
        if code.co_name == "<genexpr>" or (
            asyncio._get_running_loop() and not asyncio.current_task()
        ):
            return
        if code.co_filename.startswith(PACKAGE_DIRECTORY):
            call_count += 1
            if call_count == call_number:
                raise Interrupt

    previous_handler = sys.gettrace()
    sys.settrace(trace_call)
    try:
        run_operation(pk)
    except Exception as error:
        assert is_caused_by_interrupt(error)
        return True
    finally:
        sys.settrace(previous_handler)
    assert call_count < call_number, "the interrupt was swallowed"
    return False


@pytest.mark.parametrize(
    "run_operation",
    [
        run_plain_lock,
        run_nested_locks,
        run_locked_update,
        run_get_locked,
        run_locked_view,
        run_async_lock,
    ],
)
def test_interrupt_in_any_function_leaks_no_lock(run_operation, request):
    pk = Item.objects.create().pk
    run_operation(pk)
    call_number = 1
    gc.disable()  # a collection could release a lock that the cleanup has leaked
    request.addfinalizer(gc.enable)
    while interrupt_at_call(call_number, run_operation, pk):
        assert_no_leaks()
        wait_until(
            lambda: not list_locks(), timeout=10, description=f"a release after call {call_number}"
        )
        call_number += 1
    gc.collect()
    assert call_number > 20


def interrupt_at_random(operations, iteration_count):
    pk, rng, swallowed = Item.objects.create().pk, random.Random(0), []
    for run_operation in operations:
        run_operation(pk)
    sys.unraisablehook = lambda unraisable: swallowed.append(unraisable.object)
    signal.signal(signal.SIGALRM, raise_interrupt)
    for _ in range(iteration_count):
        run_operation, swallowed_count = rng.choice(operations), len(swallowed)
        try:
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(0.00001, 0.002))
            while len(swallowed) == swallowed_count:
                run_operation(pk)
        except Exception as error:
            assert is_caused_by_interrupt(error), repr(error)
        # The interrupt may have aborted a query in the driver.
        if run_operation in (run_locked_update, run_get_locked):
            connection.close()
        assert not scope.has_open_hold() and not connection.in_atomic_block
    wait_until(lambda: not list_locks(), timeout=10)
    assert_no_leaks()
    return [source for source in map(repr, swallowed) if "distlock" in source]


@pytest.mark.parametrize(
    ("operations", "iteration_count"),
    [
        pytest.param((run_plain_lock, run_nested_locks), 1500, id="locks"),
        pytest.param(
            (run_plain_lock, run_nested_locks), 9500, id="many locks", marks=pytest.mark.slow
        ),
        pytest.param((run_locked_update, run_get_locked), 500, id="queries"),
    ],
)
def test_random_interrupts_leak_no_lock(spawn, operations, iteration_count):
    assert spawn(interrupt_at_random, operations, iteration_count).result(80) == []


def test_interrupt_in_a_receiver_propagates():
    def send_os_signal(**kwargs):
        signal.raise_signal(signal.SIGUSR1)

    previous_handler = signal.signal(signal.SIGUSR1, raise_interrupt)
    lock_acquired.connect(send_os_signal)
    try:
        with pytest.raises(Interrupt), Lock("job"):
            pytest.fail("The block ran after the interrupt.")
    finally:
        lock_acquired.disconnect(send_os_signal)
        signal.signal(signal.SIGUSR1, previous_handler)
    assert not is_held("job")


def test_grant_leaked_at_commit_is_not_renewed_or_reentered(monkeypatch):
    with pytest.raises(Interrupt) as exc_info, transaction.atomic():
        with Lock("job", lease=0.6) as first, Lock("other", lease=600) as other:
            Item.objects.count()
        monkeypatch.setattr("distlock._db.boundaries._finish_transaction", raise_interrupt)
    monkeypatch.undo()

    with Lock("other") as reacquired:
        assert reacquired.fence > other.fence
    wait_until(lambda: first.lost and not is_held("job"), timeout=10)
    del exc_info


@pytest.mark.parametrize(
    ("options", "is_referenced", "is_released"),
    [({}, False, True), ({}, True, False), ({"max_hold": 600}, False, False)],
    ids=["unreferenced", "referenced", "max_hold"],
)
def test_unreferenced_hold_is_released_at_request_end(options, is_referenced, is_released):
    Lock("from start-up").acquire()
    request_started.send(None)
    hold = Lock("job", **options).acquire()
    if not is_referenced:
        del hold
        gc.collect()
    request_finished.send(None)
    assert Lock("job").is_held() != is_released
    assert Lock("from start-up").is_held()
    wait_until(lambda: is_held("job") != is_released, timeout=10)


def test_interrupt_in_a_lock_savepoint_preserves_the_outer_transaction():
    pk, call_number = Item.objects.create().pk, 0

    def run_operation(pk):
        with Lock("job", atomic=True, lease=600):
            pass

    while call_number < 1000:
        call_number += 1
        with transaction.atomic():
            interrupted = interrupt_at_call(call_number, run_operation, pk)
            assert (len(connection.atomic_blocks), connection.savepoint_ids) == (1, [])
        assert_no_leaks()
        if not interrupted:
            break
    gc.collect()
    wait_until(lambda: not list_locks(), timeout=10)
    assert 20 < call_number < 1000
