"""Cancelling or interrupting a caller at any point does not corrupt other callers' results."""

import asyncio
import itertools
import os
import signal
import subprocess
import sys
import threading
from functools import partial

import pytest
from django.db import connections

import distlock
from distlock import Lock, LockError
from distlock._batching.batch import Batch
from scripts.lib.waiting import wait_until
from tests.batching.shop import batches, count_queued_calls, get_buyers, get_outcomes, sell_item
from tests.batching.tasks import await_condition, enqueue_tasks, run_async
from tests.support.locks import hold_in_thread, is_held
from tests.testapp.models import Sale

pytestmark = [
    pytest.mark.django_db(transaction=True, databases="__all__"),
    pytest.mark.filterwarnings("ignore:coroutine .* was never awaited"),
]


@pytest.mark.parametrize("index", [0, 1])
def test_task_cancelled_while_waiting_is_not_processed(index):
    async def main():
        with hold_in_thread("item:1"):
            tasks = [asyncio.create_task(sell_item.acall(1, buyer)) for buyer in "abc"]
            await await_condition(lambda: count_queued_calls() == 3)
            tasks.pop(index).cancel()
            await await_condition(lambda: count_queued_calls() == 2)
        return "".join(await asyncio.gather(*tasks))

    assert run_async(main).lower() == get_buyers() == "abc".replace("abc"[index], "")


@pytest.mark.parametrize("index", [0, 1])
def test_task_cancelled_during_batch_receives_result_before_cancellation(index):
    proceed, results = threading.Event(), []

    async def sell_and_record(buyer):
        results.append(await sell_item.acall(1, buyer))
        await asyncio.sleep(0.01)

    async def main():
        tasks = await enqueue_tasks(
            sell_and_record("a"), sell_and_record("b"), sell_and_record(partial(proceed.wait, 30))
        )
        await await_condition(lambda: batches)
        for _ in range(2):
            tasks[index].cancel()
            await asyncio.sleep(0.01)
        proceed.set()
        await asyncio.wait(tasks)
        return [task.cancelled() for task in tasks]

    assert run_async(main) == [index == 0, index == 1, False]
    assert set(results) == {"A", "B", True} and get_buyers() == "ab?"
    wait_until(lambda: not is_held("item:1"))


def test_timeout_during_batch_still_returns_result():
    async def main():
        loop = asyncio.get_running_loop()

        def expire_timeout():
            loop.call_soon_threadsafe(timeout.reschedule, loop.time())
            wait_until(timeout.expired)
            return "served"

        async with asyncio.timeout(None) as timeout:
            result = await sell_item.acall(1, expire_timeout)
        await asyncio.sleep(0.01)
        return result

    assert run_async(main) == "served"


class Interrupt(Exception):
    """Simulates Celery's `SoftTimeLimitExceeded`."""


def raise_interrupt(*args):
    raise Interrupt


@pytest.fixture(autouse=True)
def _install_signal_handler():
    previous = signal.signal(signal.SIGUSR1, raise_interrupt)
    yield
    signal.signal(signal.SIGUSR1, previous)


def test_interrupted_leader_rolls_back_and_raises_after_function_returns(in_thread, monkeypatch):
    is_aborted, abort, events = threading.Event(), Batch.abort, []
    monkeypatch.setattr(Batch, "abort", lambda batch: (abort(batch), is_aborted.set()))

    def interrupt_leader():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
        assert is_aborted.wait(30)
        events.append(get_buyers())

    def hold_lock():
        with Lock("item:1", using=None):
            has_lock.set()
            wait_until(count_queued_calls)
            follower = in_thread(sell_item, 1, "b")
            wait_until(lambda: count_queued_calls() == 2)
        return follower.result(30)

    connections.close_all()  # an earlier test's raw SQL would prevent sharing
    has_lock = threading.Event()
    holder = in_thread(hold_lock)
    assert has_lock.wait(30)
    with pytest.raises(Interrupt):
        sell_item(1, interrupt_leader)
    assert events == ["?b"]
    assert holder.result(30) == "B" and get_buyers() == "b"


def test_leader_interrupt_at_any_step_preserves_follower_results(in_thread):
    package_directory, outcomes = os.path.dirname(distlock.__file__), set()

    def run_follower(buyer, queue_length):
        wait_until(
            lambda: count_queued_calls() == queue_length or followers[0].done() or is_finished
        )
        return sell_item(1, buyer)

    def trace_frame(frame, event, argument):
        code = frame.f_code
        if code.co_name == "run_in_new_thread":
            wait_until(lambda: steps or count_queued_calls() == 3)
        elif (
            not (steps and code.co_filename.startswith(package_directory))
            or code.co_name == "<genexpr>"
        ):
            return None
        if event != "return":
            steps.append((code, frame.f_lineno))
        if len(steps) == step_count:
            sys.settrace(None)
            raise_interrupt()
        return trace_frame if code.co_name == "run_in_new_thread" else None

    connections.close_all()  # an earlier test's raw SQL would prevent sharing
    for step_count in itertools.count(1):
        steps, is_finished, followers = [], False, []
        followers += [in_thread(lambda: wait_until(count_queued_calls) and sell_item(1, "b"))]
        followers += [in_thread(run_follower, "c", 2)]
        sys.settrace(trace_frame)
        try:
            sell_item(1, "a")
        except Exception as error:
            assert isinstance(error, Interrupt), steps[-1]
        else:
            assert len(steps) < step_count, f"suppressed in {steps[-1]}"
            break
        finally:
            sys.settrace(None)
            is_finished = True
            results, buyers = get_outcomes(followers), "".join(sorted(get_buyers()))
        assert results == ["B", "C"] and buyers in ("abc", "bc"), steps[-1]
        outcomes.add(buyers)
        Sale.objects.all().delete()
    assert outcomes == {"abc", "bc"}


def test_system_exit_after_write_to_other_database_reports_unknown_outcome(hold_and_queue):
    def write_and_exit():
        Sale.objects.using("sqlite").create(item_id=1, buyer="x")
        raise SystemExit

    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_item, 1, buyer) for buyer in (write_and_exit, "b")]
    assert get_outcomes(futures) == [SystemExit, LockError]
    assert futures[1].exception().after_commit and len(batches) == 1


GEVENT_SCRIPT = """
from gevent import monkey; monkey.patch_all()
import django, gevent; django.setup()
from distlock import Lock
from tests.batching.shop import batches, count_queued_calls, sell_item

def sell_with_timeout(buyer):
    with gevent.Timeout(30):
        return sell_item(1, buyer)

def kill_leader():
    if not greenlets[1].dead:
        greenlets[1].kill(block=False)
        gevent.idle()

with Lock("item:1", using=None):
    greenlets = [
        gevent.spawn(sell_with_timeout, buyer) for buyer in ("a", "b", "c", kill_leader, "d")
    ]
    while count_queued_calls() < 5:
        gevent.sleep(0.002)
    greenlets[0].kill()
gevent.joinall(greenlets)
print([greenlet.value for greenlet in greenlets[2:]], list(map("".join, batches)))
"""


@pytest.mark.postgres
def test_greenlet_followers_complete_after_leader_is_killed():
    process = subprocess.run([sys.executable, "-c", GEVENT_SCRIPT], capture_output=True, text=True)
    assert process.stdout.strip() == "['C', None, 'D'] ['bc?d', 'c?d']", process.stderr
    assert get_buyers() == "c?d"
