"""Connections that are still open, but no longer reach a primary."""

import pytest

from distlock._redis.server import MAX_LENDABLE_CONNECTIONS
from scripts.lib.ports import HOST
from scripts.lib.proxy import FaultProxy
from scripts.lib.servers import RedisServer
from scripts.lib.waiting import wait_until
from tests.support.locks import acquire_once, acquire_once_in_task


@pytest.mark.parametrize("acquire", [acquire_once, acquire_once_in_task])
def test_demoted_primary_connection_is_replaced_while_still_open(settings, acquire):
    """Simulate a managed service that fails over by pointing a DNS name at the replica."""
    with RedisServer() as old, RedisServer() as new, FaultProxy(old.port) as address:
        settings.DISTLOCK = {"URL": address.get_url()}
        before = acquire("name")

        address.redis_port = new.port
        with old.create_client() as client:
            client.replicaof(HOST, old.port)  # not `new.port`, which would start a synchronization

        assert acquire("name") > before


@pytest.mark.parametrize("acquire", [acquire_once, acquire_once_in_task])
def test_one_timed_out_connection_discards_all_idle_connections(
    proxy, in_thread, monkeypatch, acquire
):
    """Simulate a firewall that drops idle connections. Each would consume a whole request."""
    proxy.delay = 0.02

    def open_connections():
        for future in [in_thread(acquire_once, f"name {n}") for n in range(8)]:
            future.result()
        return proxy.open_connections > MAX_LENDABLE_CONNECTIONS

    wait_until(open_connections)
    proxy.delay = 0
    for link in list(proxy._links):
        link.silent = not link.subscribed

    # Allow time for the resend on a slow machine. A second timeout still fails the test.
    monkeypatch.setattr("distlock._core.runtime.REQUEST_TIMEOUT", 30)

    assert acquire("name", wait=0)
