"""`list_locks()`: its results, its cost in round trips, and each Redis topology."""

import os
import socket
import threading
from datetime import UTC, datetime, timedelta

import pytest

from distlock import Lock, LockUnavailable, list_locks
from distlock._inspection.locks import Runtime, _read_batch, describe_lock, describe_locks
from scripts.lib.cluster import Cluster
from scripts.lib.waiting import wait_until
from tests.admin.holders import hold_lock
from tests.support.locks import get_queue_length


def list_lock_names(search=""):
    return [lock.name for lock in list_locks(search)]


def test_list_locks_returns_holder_fields(acquire_lock):
    Lock("first").acquire().release()  # a process renews its first lock immediately
    held = acquire_lock("report", lease=50)

    [lock] = list_locks()
    [holder] = lock.holders

    assert (lock.name, lock.kind, lock.limit, lock.waiters) == ("report", "exclusive", 1, 0)
    assert (holder.fence, holder.pid, holder.host) == (
        held.fence,
        os.getpid(),
        socket.gethostname(),
    )
    assert abs(holder.acquired_at - datetime.now(UTC)) < timedelta(seconds=15)
    assert holder.lease == 50
    assert holder.held_for + holder.lease_left == pytest.approx(50)


def test_queue_is_in_fifo_order(acquire_lock, in_thread):
    held = acquire_lock("a", shared=True)
    done, waiters = threading.Event(), []

    def wait_and_hold(**options):
        with Lock("a", using=None, wait=30, **options):
            done.wait()

    for options in [{}, {"shared": True}, {"limit": 2}, {}]:
        waiters.append(in_thread(wait_and_hold, **options))
        wait_until(lambda: get_queue_length("a") == len(waiters))
    [lock] = list_locks()
    done.set()
    held.release()

    assert (lock.kind, lock.limit) == ("shared", None)
    assert [w.kind for w in lock.queue] == ["exclusive", "shared", "counted", "exclusive"]
    assert [w.waited for w in lock.queue] == sorted((w.waited for w in lock.queue), reverse=True)
    for waiter in waiters:
        waiter.result(30)


def test_list_locks_omits_released_and_expired_holds(acquire_lock, spawn, lock_redis):
    acquire_lock("released").release()
    acquire_lock("kept", min_hold=60).release()
    killed_holder = spawn(hold_lock, "expired", lease=0.3)
    killed_holder.receive()
    killed_holder.kill()

    wait_until(lambda: list_lock_names() == ["kept"])

    assert len(lock_redis.keys("*:lock:*")) == 3
    assert list_locks()[0].holders[0].kept
    assert describe_lock("expired").holders == []


def test_search_is_literal_and_normalizes_case_whitespace_and_unicode(acquire_lock):
    acquire_lock("a*", "ab", "[ab]", "Straße", "caf\u00e9")

    assert list_lock_names("a*") == ["a*"]
    assert list_lock_names("[ab]") == ["[ab]"]
    assert list_lock_names(" STRASSE ") == ["Straße"]
    assert list_lock_names("cafe\u0301") == ["caf\u00e9"]


def test_listing_batches_reads_and_avoids_keys_command(acquire_lock, proxy, lock_redis):
    expected = [f"n{i:04}" for i in range(2500)]
    acquire_lock("model")
    copy = lock_redis.dump("distlock:lock:model")
    with lock_redis.pipeline(transaction=False) as pipeline:
        for name in expected:
            pipeline.restore(f"distlock:lock:{name}", 60_000, copy)
        pipeline.set("distlock:other", 1).execute()
    lock_redis.config_resetstat()

    assert list_lock_names() == ["model", *expected]

    assert "cmdstat_keys" not in lock_redis.info("commandstats")
    assert lock_redis.info("stats")["total_reads_processed"] < 100


def test_unresponsive_redis_raises_lock_unavailable(proxy):
    assert list_locks() == []
    with proxy.drop_traffic(), pytest.raises(LockUnavailable):
        describe_locks(["a"])


def test_memory_backend_is_supported(settings, acquire_lock):
    settings.DISTLOCK = {"URL": "memory://"}
    held = acquire_lock("a", "b")

    assert [lock.holders[0].fence for lock in list_locks()] == list(held.fences.values())
    assert list(describe_locks(["a", "idle"])) == ["a"]


def test_listing_covers_cluster_during_slot_migration(settings, monkeypatch):
    expected = [f"n{i:02}" for i in range(30)]
    read = _read_batch

    def migrate_then_read(connection, keys):
        if b"distlock:lock:n00" in keys and not migrations:
            migrations.append(cluster.begin_migration(b"distlock:lock:n00"))
            migrations[0].move_keys()
        return read(connection, keys)

    with Cluster() as cluster:
        settings.DISTLOCK, migrations = cluster.get_settings(), []
        with Lock(*expected, using=None):
            assert len({cluster.get_node(f"distlock:lock:{n}".encode()) for n in expected}) > 1
            assert list_lock_names() == expected
            # Scan the source node last, so that the scan of the target node cannot find the key.
            primaries = Runtime.get_primaries
            source = cluster.get_node(b"distlock:lock:n00").port
            monkeypatch.setattr(
                Runtime,
                "get_primaries",
                lambda self: sorted(primaries(self), key=lambda n: n._options["port"] == source),
            )
            monkeypatch.setattr("distlock._inspection.locks._read_batch", migrate_then_read)
            assert list_lock_names() == expected
            migrations[0].finish()
