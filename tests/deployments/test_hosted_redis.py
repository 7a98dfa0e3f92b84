"""Restrictions of hosted Redis services, simulated on a real Redis server."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import distlock
from distlock import Lock, LockUnavailable
from distlock._redis.router import REQUEST_TIMEOUT
from distlock._redis.server import MIN_TIMEOUT
from scripts.lib.cluster import Cluster
from scripts.lib.ports import HOST, find_free_port
from scripts.lib.proxy import FaultProxy
from scripts.lib.servers import RedisServer
from scripts.lib.waiting import wait_until
from tests.support.locks import acquire_once, acquire_once_in_task


@pytest.mark.parametrize("command", ["publish", "subscribe"])
def test_contended_lock_is_granted_by_polling_without_pubsub(
    settings, in_thread, caplog, monkeypatch, command
):
    # Disable the periodic check, so that only polling by the first waiter can grant the lock.
    monkeypatch.setattr("distlock._core.runtime.POLL_INTERVAL", 600)

    def acquire_repeatedly():
        return [acquire_once("hot", wait=30) for _ in range(5)]

    with RedisServer(config=f"user default on nopass ~* &* +@all -{command}") as server:
        settings.DISTLOCK = {"URL": server.get_url()}
        acquire_once("warm")
        fences = [
            future.result(60) for future in [in_thread(acquire_repeatedly) for _ in range(20)]
        ]
        assert len({fence for thread_fences in fences for fence in thread_fences}) == 100
        wait_until(lambda: "Locks change hands slowly" in caplog.text)
        assert caplog.text.count("Locks change hands slowly") == 1


def test_working_pubsub_logs_no_warning(proxy, caplog):
    with Lock("a"):
        wait_until(lambda: proxy.requests.count([b"PING"]) > 4)
    assert "slowly" not in caplog.text


def test_rejected_database_index_fails_immediately_with_hint(settings):
    with RedisServer("--databases", "1") as server:
        settings.DISTLOCK = {"URL": server.get_url(2)}
        with pytest.raises(LockUnavailable, match=r"refuses database 2 .* end the URL with /0"):
            Lock("a", wait=None).acquire()
        settings.DISTLOCK = {"URL": server.get_url(0)}
        assert acquire_once("a")


def test_cluster_node_url_fails_immediately_with_hint(settings):
    with Cluster() as cluster:
        node = cluster.get_node(b"distlock:lock:a")
        name = next(n for n in "bcdefgh" if cluster.get_node(f"distlock:lock:{n}".encode()) != node)
        for database, hint in ((2, "end the URL with /0"), (0, "RedisCluster")):
            settings.DISTLOCK = {"URL": node.get_url(database)}
            with pytest.raises(LockUnavailable, match=hint):
                Lock(name, wait=None).acquire()


def test_replicas_without_wait_command_fails_immediately_with_hint(settings):
    with RedisServer(config='rename-command WAIT ""') as server:
        settings.DISTLOCK = {"URL": server.get_url(), "REPLICAS": 1}
        with pytest.raises(LockUnavailable, match=r'Remove DISTLOCK\["REPLICAS"\]'):
            Lock("a", wait=None).acquire()


@pytest.mark.parametrize("acquire_lock", [acquire_once, acquire_once_in_task])
def test_client_reconnects_after_masterdown_from_demoted_primary(settings, acquire_lock):
    stale = RedisServer("--replica-serve-stale-data", "no")
    with (
        stale as old_primary,
        RedisServer() as new_primary,
        FaultProxy(old_primary.port) as address,
    ):
        settings.DISTLOCK = {"URL": address.get_url()}
        first_fence = acquire_lock("name")
        address.redis_port = new_primary.port
        with old_primary.create_client() as client:
            client.replicaof(HOST, find_free_port())
        assert acquire_lock("name") > first_fence
        with (
            new_primary.create_client() as client
        ):  # the new primary needs this channel to detect process exit
            wait_until(lambda: client.pubsub_channels("distlock:alive:*"))


@pytest.mark.parametrize("acquire_lock", [acquire_once, acquire_once_in_task])
def test_connection_dropped_by_nat_is_replaced_within_request_timeout(
    proxy, monkeypatch, acquire_lock
):
    # Raise both timeouts equally: waiting for TIMEOUT still fails, but a slow machine does not.
    monkeypatch.setattr("distlock._redis.server.TIMEOUT", 20)
    monkeypatch.setattr("distlock._core.runtime.REQUEST_TIMEOUT", 20)
    proxy.delay = 0.04
    acquire_lock("name")
    proxy.close_connections(half_open=True)
    assert acquire_lock("name", wait=0)
    # The TCP and TLS handshakes, AUTH and the request need fewer than 10 round trips.
    assert MIN_TIMEOUT + 10 * proxy.delay < REQUEST_TIMEOUT


LUA_54_SCRIPT = """
import django, threading, time
from django.test import override_settings
django.setup()
from distlock import Lock, list_locks
from distlock._tasks.claims import Claim

with override_settings(DISTLOCK={"URL": "memory://"}):
    for options in ({}, {"shared": True}, {"min_hold": 0.1}):
        with Lock("a", using=None, **options) as hold:
            assert type(hold.fence) is int and list_locks()[0].holders[0].fence == hold.fence
            waiter = threading.Thread(target=lambda: Lock("a", using=None).acquire().release())
            waiter.start()
            while not list_locks()[0].waiters:
                time.sleep(0.01)
        waiter.join()
    assert Claim.create("a").acquire("id", "task", "running", 5) is None
"""


def test_scripts_run_on_lua_54_used_by_dragonfly():
    env = {**os.environ, "FAKEREDIS_LUA_VERSION": "5.4"}
    result = subprocess.run([sys.executable, "-c", LUA_54_SCRIPT], env=env, capture_output=True)
    assert (result.returncode, result.stderr.decode()) == (0, "")


def test_scripts_have_no_float_literals():
    sources = [file.read_text() for file in Path(distlock.__file__).parent.rglob("*.lua")]
    assert sources
    assert re.findall(r"\b\d+[.e]\d+", re.sub("--.*", "", "".join(sources))) == []
