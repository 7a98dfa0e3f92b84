"""Exclusion, order and recovery between separate processes."""

import os
import random
import time

import pytest

from distlock import Lock, LockLost
from scripts.lib.waiting import wait_until
from tests.support.locks import find_lock, get_queue_length, is_held
from tests.support.processes import parent
from tests.support.threads import start_thread

STEPS = ["lock", "start", "end", "unlock"]


def run_ticket_threads(trace):
    """Start a thread for each ticket that the test sends, and return their fences."""
    file = os.open(trace, os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def write_steps_under_lock(ticket):
        delays = random.Random(ticket)
        with Lock("turn", wait=60) as hold:
            for step in STEPS:
                os.write(file, f"{ticket} {step}\n".encode())
                time.sleep(delays.uniform(0, 0.003))
            return hold.fence

    threads = {
        ticket: start_thread(write_steps_under_lock, ticket)
        for ticket in iter(parent.receive, None)
    }
    return {ticket: thread.result() for ticket, thread in threads.items()}


def test_50_threads_are_mutually_exclusive_in_fifo_order(spawn, tmp_path):
    trace = tmp_path / "trace"
    processes = [spawn(run_ticket_threads, trace) for _ in range(5)]
    choices = random.Random(0)
    with Lock("turn"):
        for ticket in range(50):
            choices.choice(processes).send(ticket)
            wait_until(lambda ticket=ticket: get_queue_length("turn") == ticket + 1)

    fences = {}
    for process in processes:
        process.send(None)
        fences |= process.result()
    assert trace.read_text().splitlines() == [
        f"{ticket} {step}" for ticket in range(50) for step in STEPS
    ]
    assert [fences[ticket] for ticket in range(50)] == sorted(set(fences.values()))
    assert find_lock("turn") is None


def hold_until_notified(**options):
    with Lock("job", **options) as hold:
        parent.send(hold.fence)
        parent.receive()


def test_killed_holder_lock_is_granted_to_waiter(spawn):
    holder = spawn(hold_until_notified, lease=0.6)
    dead_fence = holder.receive()
    waiter = spawn(hold_until_notified, wait=20)
    wait_until(lambda: get_queue_length("job") == 1)
    holder.kill()
    assert waiter.receive() > dead_fence


def test_killed_holder_lock_expires_without_waiters(spawn):
    holder = spawn(hold_until_notified, lease=0.6)
    holder.receive()
    holder.kill()
    wait_until(lambda: find_lock("job") is None, timeout=20)
    assert not is_held("job")


def test_killed_waiter_does_not_block_next_waiter(spawn):
    with Lock("job"):
        killed_waiter = spawn(hold_until_notified, wait=60, lease=1)
        wait_until(lambda: get_queue_length("job") == 1)
        next_waiter = spawn(hold_until_notified, wait=20)
        wait_until(lambda: get_queue_length("job") == 2)
        killed_waiter.kill()
    next_waiter.receive()
    assert [holder.pid for holder in find_lock("job").holders] == [next_waiter.pid]


@pytest.mark.parametrize("cause", ["pause", "flush"])
def test_late_release_does_not_affect_next_holder(spawn, lock_redis, cause):
    stale_holder = spawn(hold_until_notified, lease=0.6 if cause == "pause" else 30)
    stale_fence = stale_holder.receive()
    stale_holder.pause()
    if cause == "flush":
        lock_redis.flushdb()

    with Lock("job", wait=20) as hold:
        waiter = spawn(hold_until_notified, wait=20)
        wait_until(lambda: get_queue_length("job") == 1)
        stale_holder.send()
        stale_holder.resume()
        with pytest.raises(LockLost):
            stale_holder.result()
        assert hold.fence > stale_fence
        assert [holder.fence for holder in find_lock("job").holders] == [hold.fence]
        assert get_queue_length("job") == 1
    assert waiter.receive() > hold.fence
