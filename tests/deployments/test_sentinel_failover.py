from functools import partial

import pytest

from scripts.lib.sentinel import SentinelSet, create_sentinel_client
from scripts.lib.waiting import wait_until
from tests.core.test_dead_holders import assert_waiter_times_out, hold_locks
from tests.support.locks import acquire_once, get_queue_length, hold_in_thread


def build_cache_alias_settings(servers):
    return {
        "CACHES": {"default": servers.get_cache_settings(3)},
        "DISTLOCK": {"CACHE_ALIAS": "default"},
    }


def build_client_settings(servers):
    return {"DISTLOCK": {"CLIENT": partial(create_sentinel_client, servers.ports, 3)}}


@pytest.mark.parametrize(
    ("build_settings", "fault"),
    [(build_cache_alias_settings, "kill"), (build_client_settings, "pause")],
)
@pytest.mark.slow
def test_host_failure_loses_no_update_or_waiter(
    build_settings, fault, start_load, settings, in_thread
):
    with SentinelSet() as servers:
        for name, value in build_settings(servers).items():
            setattr(settings, name, value)
        load = start_load(build_settings(servers), lease=3)

        with hold_in_thread("report"):
            waiter = in_thread(acquire_once, "report", wait=60)
            wait_until(lambda: get_queue_length("report") == 1)
            with servers.replica.create_client(3) as replica:
                wait_until(lambda: replica.exists("distlock:lock:report"))

            # Fail one host that runs both the primary and the first Sentinel that clients query.
            for server in (servers.sentinels.pop(0), servers.primary):
                getattr(server, fault)()
            servers.wait_for_failover()

            load.wait_for_progress()
            assert not waiter.done()
        assert waiter.result(30)
        assert load.finish().keys() <= {"LockLost"}


@pytest.mark.slow
def test_holder_exit_is_detected_after_failover_without_false_positive(settings, spawn):
    with SentinelSet() as servers:
        settings.DISTLOCK = build_client_settings(servers)["DISTLOCK"]
        holder = spawn(hold_locks, "job", config=settings.DISTLOCK)
        holder.receive()
        with servers.replica.create_client(3) as successor:
            wait_until(lambda: successor.exists("distlock:lock:job"))
            holder.pause()
            servers.primary.kill()
            servers.wait_for_failover()
            assert_waiter_times_out("job")

            holder.resume()
            server = successor.info()["run_id"][:12].encode()
            wait_until(lambda: successor.hvals("distlock:lock:job").count(server) == 2)
        holder.kill()
        assert acquire_once("job", wait=20)
