"""Lost replies, lost messages and partitions between a process and its Redis."""

import asyncio
import signal
import threading
import time

import pytest

from distlock import Lock, LockLost, LockUnavailable, list_locks
from distlock._conf.process import get_process
from distlock._core.scripts import ACQUIRE, RELEASE, RENEW
from scripts.lib.waiting import wait_until
from tests.support.locks import (
    count_script_calls,
    find_lock,
    get_queue_length,
    hold_in_thread,
    is_held,
)

pytestmark = pytest.mark.usefixtures("warm_proxy")


def test_resent_acquire_returns_existing_grant(proxy):
    proxy.drop_next_reply()
    with Lock("a", wait=0) as hold:
        assert (proxy.dropped, count_script_calls(proxy, ACQUIRE)) == (1, 2)
        assert [holder.fence for holder in find_lock("a").holders] == [hold.fence]


def test_resent_release_reports_no_loss_and_preserves_next_holder(proxy, in_thread):
    with Lock("a") as hold:
        successor = in_thread(Lock("a", wait=30).acquire)
        wait_until(lambda: get_queue_length("a"))
        proxy.drop_next_reply(to=lambda request: request[1:2] == [RELEASE.sha])
    assert (proxy.dropped, hold.lost) == (1, False)
    successor.result(30).release()


def test_resent_release_reports_actual_loss(proxy, lock_redis):
    with pytest.raises(LockLost), Lock("a"):
        lock_redis.flushall()
        proxy.drop_next_reply()
    assert proxy.dropped == 1


def test_timed_out_acquire_is_released_in_background(proxy, lock_redis):
    proxy.delay = 1.5
    with pytest.raises(LockUnavailable):
        Lock("a", wait=0, lease=600, min_hold=600).acquire()
    assert lock_redis.exists("distlock:lock:a")
    proxy.delay = 0
    Lock("a", wait=20).acquire().release()


def test_interrupt_between_send_and_read_leaves_no_unread_reply(proxy, in_thread):
    class Interrupt(BaseException):
        pass

    def raise_interrupt(*args):
        raise Interrupt

    def signal_after_send():
        wait_until(lambda: count_script_calls(proxy, ACQUIRE) == 2)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    with hold_in_thread("busy"):
        previous = signal.signal(signal.SIGUSR1, raise_interrupt)
        proxy.delay = 0.5
        try:
            with pytest.raises(Interrupt):
                in_thread(signal_after_send)
                Lock("a", lease=600).acquire()
                time.sleep(30)
        finally:
            signal.signal(signal.SIGUSR1, previous)
        proxy.delay = 0
        # The unread reply was a grant, which must not answer this request.
        assert Lock("busy").try_acquire() is None
    wait_until(lambda: not is_held("a"))


@pytest.mark.parametrize("wait", [0, 0.5])
@pytest.mark.parametrize("acquire", [Lock.acquire, lambda lock: asyncio.run(lock.aacquire())])
def test_unresponsive_redis_raises_lock_unavailable_after_wait(proxy, wait, acquire):
    with proxy.drop_traffic(), pytest.raises(LockUnavailable, match="'a'"):
        acquire(Lock("a", wait=wait))


def test_partitioned_holder_detects_lease_expiry_locally(proxy):
    with pytest.raises(LockLost, match="lease"), Lock("a", lease=0.5) as hold, proxy.drop_traffic():
        wait_until(lambda: hold.lost)


def test_failed_release_is_retried_without_raising(proxy, caplog):
    hold = Lock("a", lease=600).acquire()
    with proxy.drop_traffic():
        hold.release()
    assert "will be released when Redis answers" in caplog.text
    Lock("a", wait=20).acquire().release()


def test_renewer_continues_after_network_errors(proxy):
    with Lock("a", lease=1.5) as hold:
        proxy.drop_next_reply(to=lambda request: request[1:2] == [RENEW.sha])
        wait_until(lambda: proxy.dropped)
        proxy.close_connections()
        wait_until(lambda: count_script_calls(proxy, RENEW) > 5)
        hold.check()


def test_released_hold_is_not_renewed(proxy):
    Lock("released", lease=0.3).acquire().release()
    with Lock("clock", lease=0.9):
        before = len(proxy.requests)
        wait_until(lambda: count_script_calls(proxy, RENEW) >= 2)
    assert b"distlock:lock:released" not in {w for r in proxy.requests[before:] for w in r}


def test_waiter_acquires_lock_after_lost_message(monkeypatch, in_thread):
    listener = get_process().runtime.listeners.main
    monkeypatch.setattr(listener, "_dispatch_message", lambda fields: None)
    with Lock("a"):
        waiter = in_thread(Lock("a", wait=80).acquire)
        wait_until(lambda: get_queue_length("a"))
    waiter.result(20).release()


def test_stale_grant_message_is_ignored(monkeypatch, in_thread, lock_redis):
    listener = get_process().runtime.listeners.main
    dispatch_message, messages = listener._dispatch_message, []
    monkeypatch.setattr(listener, "_dispatch_message", messages.append)
    with Lock("a"):
        waiter = in_thread(Lock("a", wait=30).acquire)
        wait_until(lambda: get_queue_length("a"))
        [attempt] = [t for t in list(listener._renewer.attempts.values()) if t.wakeup]
        # Simulate a grant for this waiter's earlier request, which Redis has since dropped.
        dispatch_message([b"%d" % attempt.serial, b"1", b"12345"])
        wait_until(lambda: attempt.message is None)
    hold = waiter.result(30)
    assert hold.fence != 12345
    hold.release()


def test_hand_off_does_not_poll(proxy, in_thread):
    with Lock("a"):
        waiters = [in_thread(lambda: Lock("a", wait=60).acquire().release()) for _ in range(200)]
        wait_until(lambda: get_queue_length("a") == 200)
    for waiter in waiters:
        waiter.result(60)
    # At most three requests for each waiter (enqueue, confirm, release), plus periodic polls.
    assert count_script_calls(proxy, ACQUIRE) + count_script_calls(proxy, RELEASE) < 200 * 3 + 60
    assert proxy.open_connections <= 6
    assert list_locks() == []
