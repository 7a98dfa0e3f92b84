"""A dead process's leases are shortened, and a live process's leases never are.

The leases are far longer than the waits, so only crash detection can unblock a waiter.
"""

import asyncio
import os
import signal
import threading

import pytest

from distlock import Lock, LockBusy, LockLost, LockUnavailable
from distlock._conf.process import get_process
from distlock._core.presence import GRACE_PERIOD
from distlock._core.scripts import RENEW
from distlock._redis.clock import monotonic
from scripts.lib.cluster import Cluster
from scripts.lib.proxy import FaultProxy
from scripts.lib.servers import RedisServer
from scripts.lib.waiting import wait_until
from tests.support.locks import (
    acquire_once,
    count_script_calls,
    find_lock,
    get_queue_length,
    is_held,
)
from tests.support.processes import parent
from tests.support.threads import start_thread

LEASE = 600


def apply_settings(config):
    from django.test import override_settings

    if config:
        override_settings(DISTLOCK=config).enable()


def hold_locks(*names, config=None, **options):
    apply_settings(config)
    with Lock(*names, lease=LEASE, wait=60, using=None, **options) as held:
        parent.send(held.fence)
        parent.receive(60)
        held.check()
    return "kept"


def crash_while_holding(signal_number):
    with Lock("job", lease=LEASE):
        os.kill(os.getpid(), signal_number)
        threading.Event().wait()


def is_lease_shortened(name):
    return find_lock(name).holders[0].lease_left <= GRACE_PERIOD


def assert_waiter_times_out(name):
    with pytest.raises(LockBusy):
        acquire_once(name, wait=GRACE_PERIOD + 1)


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_crash_during_first_lock_is_detected(spawn, signal_number):
    wait_until(lambda process=spawn(crash_while_holding, signal_number): process.finished)  # noqa: B008
    assert find_lock("job").holders
    assert acquire_once("job", wait=20)


@pytest.mark.parametrize("options", [{}, {"shared": True}, {"limit": 2}], ids=str)
def test_waiter_acquires_after_all_holders_die(spawn, in_thread, options):
    holders = [spawn(hold_locks, "job", **options) for _ in range(2 if options else 1)]
    fences = [holder.receive() for holder in holders]
    waiter = in_thread(acquire_once, "job", wait=20)
    wait_until(lambda: get_queue_length("job"))
    for holder in holders:
        holder.kill()
    assert waiter.result(30) > max(fences)


def test_nonblocking_caller_acquires_after_holder_dies(spawn):
    holder = spawn(hold_locks, "job")
    holder.receive()
    holder.kill()
    wait_until(lambda: not is_held("job"), timeout=20)


def test_waiting_for_first_name_shortens_leases_of_all_names(spawn, in_thread):
    holder = spawn(hold_locks, "a", "b", "c")
    holder.receive()
    holder.kill()
    waiter = in_thread(lambda: Lock("a", "b", "c", wait=20).acquire().release())
    wait_until(lambda: is_lease_shortened("c"))
    assert get_queue_length("b") == get_queue_length("c") == 0
    waiter.result(30)


def test_dead_waiters_receive_no_grant_message(spawn, lock_redis):
    processes = [spawn(hold_locks, "job")]
    processes[0].receive()
    processes += [spawn(hold_locks, "job") for _ in range(3)]
    wait_until(lambda: get_queue_length("job") == 3)
    wait_until(lambda: b"-" not in lock_redis.hvals("distlock:lock:job"))  # all are subscribed
    with lock_redis.pubsub(ignore_subscribe_messages=True) as messages:
        for process in processes:
            process.kill()
        messages.psubscribe("distlock:wake:*")
        acquire_once("job", wait=20)
        received = [messages.get_message(timeout=0.05) for _ in range(8)]
    offered = {message["channel"] for message in received if message}
    assert offered <= {get_process().runtime.listeners.wake_channel}


def test_min_hold_persists_after_crash(spawn):
    holder = spawn(hold_locks, "job", min_hold=60)
    holder.receive()
    holder.kill()
    assert_waiter_times_out("job")
    assert 50 < find_lock("job").holders[0].lease_left <= 60


@pytest.mark.slow
def test_every_cluster_node_detects_dead_holder(spawn, settings):
    names = [f"name {index}" for index in range(12)]
    with Cluster() as cluster:
        settings.DISTLOCK = cluster.get_settings()
        holder = spawn(hold_locks, *names, config=settings.DISTLOCK)
        holder.receive()
        holder.pause()
        for waiter in [start_thread(assert_waiter_times_out, name) for name in names]:
            waiter.result(30)
        holder.kill()
        for waiter in [start_thread(acquire_once, name, wait=20) for name in names]:
            assert waiter.result(30)


def test_frozen_holder_keeps_lock(spawn):
    holder = spawn(hold_locks, "job")
    holder.receive()
    holder.pause()
    assert_waiter_times_out("job")
    holder.resume()
    holder.send()
    assert holder.result() == "kept"


def test_partitioned_holder_keeps_lock(spawn, redis_server):
    with FaultProxy(redis_server.port) as network:
        holder = spawn(hold_locks, "job", config={"URL": network.get_url(1)})
        holder.receive()
        with network.drop_traffic():
            connection_count = network.connections
            wait_until(lambda: is_held("job") and network.connections > connection_count + 4)
            assert_waiter_times_out("job")
        holder.send()
        assert holder.result() == "kept"


def test_holder_keeps_lock_through_repeated_disconnects(spawn, redis_server):
    with FaultProxy(redis_server.port) as network:
        holder = spawn(hold_locks, "job", config={"URL": network.get_url(1)})
        holder.receive()
        waiter = start_thread(acquire_once, "job", wait=2 * GRACE_PERIOD + 1)
        while not waiter.done():
            network.close_connections()
            threading.Event().wait(0.05)
        assert isinstance(waiter.exception(), LockBusy)
        holder.send()
        assert holder.result() == "kept"


def test_restarted_redis_shortens_lease_only_after_verifying_subscription(spawn, settings):
    with RedisServer() as server:
        settings.DISTLOCK = {"URL": server.get_url()}
        holder = spawn(hold_locks, "job", config=settings.DISTLOCK)
        holder.receive()
        holder.pause()
        with server.create_client() as client:
            client.save()
        server.kill()
        server.start()
        assert_waiter_times_out("job")

        holder.resume()
        with server.create_client() as client:
            server_id = client.info()["run_id"][:12].encode()
            wait_until(lambda: client.hvals("distlock:lock:job").count(server_id) == 2)
        holder.kill()
        assert acquire_once("job", wait=20)


def test_holder_without_pubsub_permission_keeps_lease(spawn, lock_redis, redis_server):
    lock_redis.execute_command("ACL SETUSER no_pubsub on >secret ~* &* +@all -pubsub")
    url = redis_server.get_url(1).replace("//", "//no_pubsub:secret@")
    holder = spawn(hold_locks, "job", config={"URL": url})
    holder.receive()
    holder.kill()
    assert_waiter_times_out("job")


@pytest.fixture
def wait_until_unverified(proxy):
    """Return a function that waits until a hold's verified deadline has passed."""

    def wait_until_unverified(held):
        wait_until(lambda: monotonic() >= held._state.grants[0].get_verified_deadline())

    return wait_until_unverified


def test_check_raises_lock_lost_after_undetected_lease_shortening(proxy, spawn, in_thread):
    with pytest.raises(LockLost), Lock("job", lease=LEASE) as held:
        with proxy.drop_traffic():
            proxy.close_connections(half_open=True)
            spawn(hold_locks, "job").receive()
            checked = in_thread(held.check)
            assert not held.lost
        assert isinstance(checked.exception(30), LockLost)


def test_check_blocks_during_partition_and_then_succeeds(proxy, wait_until_unverified, in_thread):
    with Lock("job", lease=LEASE) as held:
        with proxy.drop_traffic():
            wait_until_unverified(held)
            checks = [in_thread(held.check), in_thread(asyncio.run, held.acheck())]
            with pytest.raises(LockUnavailable, match="not confirmed"):
                asyncio.run(check_on_event_loop(held))
            assert not any(check.done() for check in checks)
        assert [check.result(30) for check in checks] == [None, None]


async def check_on_event_loop(held):
    held.check()


def test_check_sends_no_request_while_subscription_is_healthy(proxy):
    with Lock("job", lease=LEASE) as held:
        renewals, deadline = count_script_calls(proxy, RENEW), monotonic() + GRACE_PERIOD + 0.5
        wait_until(lambda: held.check() or monotonic() > deadline)
        assert count_script_calls(proxy, RENEW) <= renewals + 2  # a delayed pong causes a renewal
