"""The base class for temporary multi-server Redis topologies, and a primary-replica pair."""

import re
from contextlib import ExitStack
from typing import Any, Self

from redis.backoff import NoBackoff
from redis.retry import Retry

from scripts.lib.ports import HOST
from scripts.lib.servers import RedisServer
from scripts.lib.waiting import wait_until

# The defaults delay a replica's initial sync by five seconds, and its first ping by ten.
FAST_SYNC_CONFIG = "repl-diskless-sync-delay 0\nrepl-ping-replica-period 1\n"


def send_command(server: RedisServer, *command: str | bytes | int) -> Any:
    """Send `command` to `server`, and return the reply without redis-py's response callbacks."""
    with server.create_client(protocol=2, retry=Retry(NoBackoff(), 0), socket_timeout=10) as client:
        client.response_callbacks.clear()
        return client.execute_command(*command)


class Topology:
    """A context manager that starts and stops a set of servers."""

    def __enter__(self) -> Self:
        self._servers = ExitStack()
        try:
            self._start()
        except BaseException:
            self._servers.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._servers.close()

    def _start(self) -> None:
        raise NotImplementedError


class ReplicatedPair(Topology):
    """A Redis `primary`, and a `replica` that acknowledges the primary's writes."""

    def _start(self) -> None:
        self.primary = self._servers.enter_context(RedisServer(config=FAST_SYNC_CONFIG))
        self.replica = self._servers.enter_context(
            RedisServer(config=f"{FAST_SYNC_CONFIG}replicaof {HOST} {self.primary.port}")
        )
        wait_for_replica(self.primary)


def wait_for_replica(primary: RedisServer) -> None:
    # Wait for a nonzero offset: an online replica receives writes only after its first ACK.
    wait_until(
        lambda: re.search(
            rb"state=online,offset=[1-9]", send_command(primary, "INFO", "replication")
        ),
        timeout=60,
        description="the replica to sync",
    )
