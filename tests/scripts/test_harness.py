"""The test harness: spawned processes, temporary servers, the fault proxy and the browser."""

import os
import shutil
import signal
import socket
import time

import pytest
from django.core.cache import cache
from redis import ConnectionError, Redis, TimeoutError
from redis.backoff import NoBackoff
from redis.retry import Retry

from scripts.lib.ports import HOST
from scripts.lib.servers import RedisServer
from scripts.lib.waiting import wait_until
from tests.support.processes import parent
from tests.testapp.models import Item


def read_shared_state(using):
    parent.send((Item.objects.using(using).get().stock, cache.get("greeting")))
    raise KeyError(parent.receive())


@pytest.mark.django_db(transaction=True, databases="__all__")
def test_spawned_process_shares_database_and_cache(spawn, using):
    Item.objects.using(using).create(stock=3)
    cache.set("greeting", "hello")
    process = spawn(read_shared_state, using)
    assert process.receive() == (3, "hello")
    process.send("goodbye")
    with pytest.raises(KeyError, match="goodbye"):
        process.result()


def run_server():
    # Restore the SIGINT handler: children of a shell's background job inherit SIG_IGN.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with RedisServer() as server:
        parent.send((server.port, server.directory))
        parent.receive()


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) == 0


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_server_exits_with_parent_process(spawn, signal_number):
    process = spawn(run_server)
    port, directory = process.receive()
    assert is_listening(port)
    os.kill(process.pid, signal_number)
    wait_until(lambda: not is_listening(port))
    shutil.rmtree(directory, ignore_errors=True)


def test_restarted_redis_is_empty_and_keeps_port():
    with RedisServer() as server, server.create_client() as client:
        client.set("key", 1)
        server.kill()
        server.start()
        assert client.get("key") is None


@pytest.fixture
def client(proxy):
    with Redis(HOST, proxy.port, retry=Retry(NoBackoff(), 0)) as client:
        yield client


def test_proxy_drops_reply_of_executed_script(proxy, client):
    proxy.drop_next_reply()
    with pytest.raises(ConnectionError):
        client.eval("return redis.call('INCR', KEYS[1])", 1, "runs")
    assert client.get("runs") == b"1"
    assert (proxy.dropped, proxy.connections) == (1, 2)
    assert proxy.requests[-1] == [b"GET", b"runs"]


def test_proxy_delays_replies(proxy, client):
    client.ping()
    proxy.delay = 0.05
    start_time = time.monotonic()
    client.ping()
    assert time.monotonic() - start_time >= 0.05


def test_proxy_discards_traffic(proxy, client):
    with (
        Redis(
            HOST, proxy.port, socket_timeout=0.05, retry=Retry(NoBackoff(), 0)
        ) as short_timeout_client,
        proxy.drop_traffic(),
        pytest.raises(TimeoutError),
    ):
        short_timeout_client.set("key", 1)
    assert client.get("key") is None


def test_proxy_closes_only_subscribed_connections(proxy, client):
    with client.pubsub() as subscription:
        subscription.subscribe("news")
        subscription.get_message(timeout=30)
        client_id = client.client_id()
        assert proxy.close_connections(only_subscribed=True) == 1
        wait_until(lambda: client.pubsub_numsub("news") == [(b"news", 0)])
        assert client.client_id() == client_id


def test_browser_logs_in_to_live_server(live_server, page, admin_user):
    page.goto(f"{live_server.url}/admin/")
    page.fill("[name=username]", admin_user.username)
    page.fill("[name=password]", "password")
    page.click("[type=submit]")
    assert "Site administration" in page.inner_text("#content")
