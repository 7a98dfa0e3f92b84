"""A Redis that is down, restarted, out of memory or missing its scripts."""

import subprocess
import sys

import pytest
from redis.exceptions import OutOfMemoryError

from distlock import Lock, LockLost, LockUnavailable, list_locks
from distlock._conf.process import get_process
from distlock._core.listener import REFUSAL_DELAY
from distlock._redis.connections import Connection
from scripts.lib.servers import RedisServer
from scripts.lib.waiting import wait_until
from tests.support.locks import find_lock, get_queue_length, hold_in_thread


@pytest.fixture
def server(settings):
    with RedisServer() as server:
        settings.DISTLOCK = {"URL": server.get_url()}
        yield server


def test_guarded_code_never_runs_while_redis_is_down(server):
    server.stop()
    with pytest.raises(LockUnavailable, match="Connection refused"), Lock("a", wait=0.2):
        pytest.fail("ran without the lock")
    with pytest.raises(LockUnavailable):
        Lock("a").try_acquire()
    assert not get_process().runtime.renewer.attempts


def test_first_acquire_after_restart_succeeds(server):
    Lock("a").acquire().release()
    server.stop()
    server.start()
    Lock("a", wait=0).acquire().release()
    assert list_locks() == []


def test_restart_marks_hold_lost_and_requeues_waiter(server, in_thread):
    with pytest.raises(LockLost), Lock("a", lease=600) as hold:
        waiter = in_thread(Lock("a", wait=30).acquire)
        wait_until(lambda: get_queue_length("a"))
        server.stop()
        server.start()
        wait_until(lambda: hold.lost)
    assert waiter.result(30).fence > hold.fence
    waiter.result().release()


def test_flushed_scripts_are_reloaded(server):
    with server.create_client() as client, Lock("a"):
        client.script_flush()
    assert list_locks() == []


def test_maxmemory_rejects_new_locks_but_allows_renewal_release_and_hand_off(server, in_thread):
    with server.create_client() as client, Lock("a", lease=0.9) as hold:
        waiter = in_thread(Lock("a", wait=30).acquire)
        wait_until(lambda: get_queue_length("a"))
        client.config_set("maxmemory", 1)
        client.script_flush()
        with pytest.raises(OutOfMemoryError):
            client.set("anything", 1)
        with pytest.raises(LockUnavailable, match="memory"):
            Lock("b", wait=1).acquire()
        hold.check()
    waiter.result(30).release()
    assert list_locks() == []


def test_subscription_refused_at_maxmemory_is_retried_promptly(server, monkeypatch):
    """Redis 8 refuses SUBSCRIBE at `maxmemory`. For older versions, the test injects the error."""
    execute_command, errors = Connection.execute_command, [OutOfMemoryError("command not allowed")]

    def execute_or_refuse(connection, *command):
        if command[0] == "SUBSCRIBE" and errors:
            raise errors.pop()
        return execute_command(connection, *command)

    monkeypatch.setattr(Connection, "execute_command", execute_or_refuse)
    with server.create_client() as client:
        client.config_set("maxmemory", 1)
        with pytest.raises(LockUnavailable, match="memory"):
            Lock("a", wait=0).acquire()
        client.config_set("maxmemory", 0)
        wait_until(lambda: client.pubsub_channels("*:wake:*"), REFUSAL_DELAY / 3)
    assert not errors


def test_fence_keeps_precision_and_increases_when_clock_is_behind(lock_redis):
    with Lock("a") as hold:
        pass
    future_fence = hold.fence + 10**12 + 1
    _, rest = lock_redis.hget("distlock:lock:a", "state").split(b" ", 1)
    lock_redis.hset("distlock:lock:a", "state", b"%d %b" % (future_fence, rest))
    with Lock("a") as hold:
        assert hold.fence == find_lock("a").holders[0].fence == future_fence + 1


def test_message_does_not_wake_waiter_in_another_database(settings, redis_server, in_thread):
    with hold_in_thread("a"):
        waiter = in_thread(Lock("a", wait=30).acquire)
        wait_until(lambda: get_queue_length("a"))
        settings.DISTLOCK = {"URL": redis_server.get_url(3)}
        with Lock("a"):
            other = in_thread(Lock("a", wait=30).acquire)
            wait_until(lambda: get_queue_length("a"))
        other.result(30).release()
        assert not waiter.done()
    waiter.result(30).release()


def test_process_exit_releases_held_lock():
    script = "import django, distlock; django.setup(); hold = distlock.Lock('a').acquire()"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert list_locks() == []
