"""`distlock.testing` and `memory://`. `WAIT` is 600 s, so an unintended wait fails the test."""

import asyncio
import time

import pytest
from django.http import HttpResponse
from django.test import SimpleTestCase

from distlock import Lock, LockBusy, LockLost, LockUnavailable, distributed_lock, list_locks
from distlock.signals import lock_lost
from distlock.testing import capture_locks, held_elsewhere, lose, unavailable
from scripts.lib.waiting import wait_until
from tests.support import views
from tests.support.locks import get_queue_length
from tests.testapp.models import Item


@pytest.fixture(autouse=True, params=["memory", "redis"])
def backend(request, settings):
    url = "memory://" if request.param == "memory" else settings.DISTLOCK["URL"]
    settings.DISTLOCK = {"URL": url, "WAIT": 600}


@pytest.fixture(params=[views.create_function_view, views.create_async_function_view])
def send_post(request, serve, client, db):
    def send_post(handler=lambda: None):
        serve(request.param(distributed_lock("a"), lambda request: handler() or HttpResponse()))
        return client.post("/").status_code

    return send_post


def test_held_elsewhere_makes_view_return_409(send_post):
    with held_elsewhere("a", "b"):
        assert send_post() == 409
    with held_elsewhere("b"):
        assert send_post() == 200
    assert list_locks() == []


def test_unavailable_makes_view_return_503_only_inside_block(send_post):
    assert send_post() == 200
    with unavailable():
        assert send_post() == 503
        with pytest.raises(LockUnavailable):
            list_locks()
    assert send_post() == 200


def test_lose_makes_view_return_503(send_post):
    assert send_post(lambda: lose("a")) == 503
    assert send_post() == 200


def test_helpers_accept_model_instance_as_lock_name(db):
    item = Item.objects.create(stock=1)
    with held_elsewhere(item), pytest.raises(LockBusy), item.locked():
        assert item.is_locked()
    with pytest.raises(LockLost), item.locked():
        item.stock = 0
        item.save()
        lose(item)
    assert Item.objects.get().stock == 1


def test_helpers_apply_key_function(settings):
    settings.DISTLOCK = {**settings.DISTLOCK, "KEY_FUNCTION": lambda name: f"tenant:{name}"}
    with held_elsewhere("a"), pytest.raises(LockBusy):
        Lock("a").acquire()
    with pytest.raises(LockLost), Lock("a"):
        lose("a")


def test_other_thread_waits_until_held_elsewhere_exits(in_thread):
    with held_elsewhere("a"):
        waiter = in_thread(lambda: Lock("a").acquire().release())
        wait_until(lambda: get_queue_length("a"))
    waiter.result()


def test_helpers_decorate_async_function():
    @held_elsewhere("a")
    async def acquire_busy_lock():
        await Lock("a", shared=True).aacquire()

    @unavailable()
    async def acquire_during_outage():
        await Lock("a").aacquire()

    with pytest.raises(LockBusy):
        asyncio.run(acquire_busy_lock())
    with pytest.raises(LockUnavailable):
        asyncio.run(acquire_during_outage())


def test_helper_decorates_test_case_class():
    @held_elsewhere("a")
    class DecoratedTestCase(SimpleTestCase):
        def runTest(self):
            self.assertIsNone(Lock("a").try_acquire())

    assert DecoratedTestCase().run().wasSuccessful()
    assert list_locks() == []


def test_release_during_outage_completes_when_outage_ends():
    hold = Lock("a").acquire()
    with unavailable():
        hold.release()
    assert list_locks() == []


def test_outage_longer_than_lease_raises_lock_lost():
    with pytest.raises(LockLost), Lock("a", lease=0.3) as hold, unavailable():
        wait_until(lambda: hold.lost)


def test_lose_applies_all_effects_before_returning(db):
    def record_loss(name, **kwargs):
        Item.objects.create(stock=0)

    lock_lost.connect(record_loss)
    with pytest.raises(LockLost), Lock("a") as hold:
        lose("a")
        state = hold.lost, list_locks()
    lock_lost.disconnect(record_loss)
    assert state == (True, [])
    assert Item.objects.count() == 1


def test_lose_raises_lookup_error_for_unheld_lock():
    with pytest.raises(LookupError, match="Nobody holds the lock 'a'"):
        lose("a")


def test_capture_locks_lists_names_acquired_inside_block(send_post):
    with capture_locks() as acquired, held_elsewhere("busy"):
        send_post()
        assert Lock("busy").try_acquire() is None
        with Lock("c", "b"), Lock("b"):
            pass
    send_post()
    assert acquired == ["a", "b", "c"]


def test_threads_and_tasks_are_mutually_exclusive(in_thread):
    total = [0]

    def increment_sync():
        for _ in range(15):
            with Lock("a"):
                previous = total[0]
                time.sleep(0.001)
                total[0] = previous + 1

    async def increment_async():
        for _ in range(15):
            async with Lock("a"):
                previous = total[0]
                await asyncio.sleep(0.001)
                total[0] = previous + 1

    async def run_tasks():
        await asyncio.gather(increment_async(), increment_async())

    threads = [in_thread(increment_sync), in_thread(increment_sync)]
    asyncio.run(run_tasks())
    for thread in threads:
        thread.result()
    assert total == [60]
