"""A temporary Redis primary and replica, monitored by Sentinel, on loopback."""

import secrets
from typing import Any

from redis import Redis, Sentinel

from scripts.lib.ports import HOST
from scripts.lib.servers import RedisServer
from scripts.lib.topologies import ReplicatedPair, send_command, wait_for_replica
from scripts.lib.waiting import wait_until


def create_sentinel_client(ports: list[int], db: int = 0) -> Redis:
    sentinels: Any = Sentinel([(HOST, port) for port in ports])
    client: Redis = sentinels.master_for(SentinelSet.SERVICE, db=db)
    return client


class SentinelSet(ReplicatedPair):
    """A replicated pair with three Sentinels, which fail over after one second without replies."""

    SERVICE = "locks"

    def _start(self) -> None:
        super()._start()
        self.sentinels = [RedisServer("--sentinel") for _ in range(3)]
        self.ports = [sentinel.port for sentinel in self.sentinels]
        ids = {port: secrets.token_hex(20) for port in self.ports}
        for sentinel in self.sentinels:
            # Preconfigure the replica and the other Sentinels, to skip seconds of discovery.
            lines = [
                f"myid {ids[sentinel.port]}",
                f"monitor {self.SERVICE} {HOST} {self.primary.port} 2",
                f"down-after-milliseconds {self.SERVICE} 1000",
                f"failover-timeout {self.SERVICE} 3000",
                f"known-replica {self.SERVICE} {HOST} {self.replica.port}",
                *(
                    f"known-sentinel {self.SERVICE} {HOST} {port} {ids[port]}"
                    for port in self.ports
                    if port != sentinel.port
                ),
            ]
            with (sentinel.directory / "redis.conf").open("a") as config:
                config.writelines(f"sentinel {line}\n" for line in lines)
            self._servers.enter_context(sentinel)
        wait_until(self._can_fail_over, description="the Sentinels to discover the replica")

    def create_client(self, db: int = 0) -> Redis:
        return create_sentinel_client(self.ports, db)

    def get_cache_settings(self, db: int = 0) -> dict[str, Any]:
        """Return a CACHES entry that connects to database `db` through the Sentinels."""
        return {
            "BACKEND": "django_redis.cache.RedisCache",
            "LOCATION": f"redis://{self.SERVICE}/{db}",
            "OPTIONS": {
                "CLIENT_CLASS": "django_redis.client.SentinelClient",
                "CONNECTION_FACTORY": "django_redis.pool.SentinelConnectionFactory",
                "SENTINELS": [(HOST, port) for port in self.ports],
            },
        }

    def wait_for_failover(self) -> None:
        """Wait until the Sentinels promote `replica`, then swap `primary` and `replica`."""

        def has_promoted_replica(sentinel: RedisServer) -> bool:
            _, port = send_command(sentinel, "SENTINEL", "GET-MASTER-ADDR-BY-NAME", self.SERVICE)
            return int(port) == self.replica.port

        wait_until(lambda: all(map(has_promoted_replica, self.sentinels)), 60, "the failover")
        self.primary, self.replica = self.replica, self.primary

    def wait_for_replica(self) -> None:
        """Wait until the restarted former primary is a replica that is eligible for promotion."""
        wait_for_replica(self.primary)
        wait_until(self._can_fail_over, description="the Sentinels to discover the replica")

    def _can_fail_over(self) -> bool:
        for sentinel in self.sentinels:
            [fields] = send_command(sentinel, "SENTINEL", "REPLICAS", self.SERVICE)
            replica = dict(zip(fields[::2], fields[1::2], strict=True))
            if replica[b"flags"] != b"slave" or replica[b"master-link-status"] != b"ok":
                return False
        return True
