"""A temporary Redis Cluster on loopback, with slot migration."""

from functools import cache, partial
from typing import Any

from redis import RedisCluster
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from scripts.lib.ports import HOST
from scripts.lib.servers import RedisServer
from scripts.lib.topologies import FAST_SYNC_CONFIG, Topology, send_command, wait_for_replica
from scripts.lib.waiting import wait_until


class Cluster(Topology):
    """A Redis Cluster of three primaries, `nodes`, each with a third of the hash slots."""

    def __init__(self, node_timeout: float = 15) -> None:
        self._config = (
            f"{FAST_SYNC_CONFIG}cluster-enabled yes\ncluster-node-timeout {node_timeout * 1000:.0f}"
        )

    def _start(self) -> None:
        self.nodes = [self._start_node() for _ in range(3)]
        self.port = self.nodes[0].port
        self._client_factory = partial(_get_shared_client, self.port)
        for index, node in enumerate(self.nodes):
            first, end = (REDIS_CLUSTER_HASH_SLOTS * i // 3 for i in (index, index + 1))
            send_command(node, "CLUSTER", "ADDSLOTS", *range(first, end))
            send_command(node, "CLUSTER", "SET-CONFIG-EPOCH", index + 1)
        for index, node in enumerate(self.nodes):
            self._connect_node(node, self.nodes[:index])
        wait_until(lambda: all(map(_is_serving, self.nodes)), description="the cluster to form")

    def create_client(self) -> RedisCluster:
        return RedisCluster(HOST, self.port)

    def get_settings(self) -> dict[str, Any]:
        """Return a picklable value for the DISTLOCK setting."""
        self._servers.callback(self._client_factory().close)
        return {"CLIENT": self._client_factory}

    def flush(self) -> None:
        for node in self.nodes:
            send_command(node, "FLUSHALL")

    def get_node(self, key: bytes) -> RedisServer:
        slots = send_command(
            next(node for node in self.nodes if node.is_running), "CLUSTER", "SLOTS"
        )
        [port] = (primary[1] for low, high, primary, *_ in slots if low <= key_slot(key) <= high)
        return next(node for node in self.nodes if node.port == port)

    def begin_migration(self, key: bytes, target: RedisServer | None = None) -> Migration:
        """Start migrating the slot of `key` to `target`, by default the next node."""
        source = self.get_node(key)
        target = target or self.nodes[(self.nodes.index(source) + 1) % len(self.nodes)]
        return Migration(key_slot(key), source, target, self.nodes)

    def add_primary(self) -> RedisServer:
        """Add and return a primary with no slots."""
        self.nodes.append(self._add_node())
        return self.nodes[-1]

    def add_replica(self, primary: RedisServer) -> RedisServer:
        replica = self._add_node()
        send_command(replica, "CLUSTER", "REPLICATE", _get_node_id(primary))
        wait_for_replica(primary)
        wait_until(
            lambda: all(
                send_command(node, "CLUSTER", "REPLICAS", _get_node_id(primary))
                for node in self.nodes
            ),
            description="every node to discover the replica",
        )
        return replica

    def _add_node(self) -> RedisServer:
        new_node = self._start_node()
        self._connect_node(new_node, self.nodes)
        wait_until(
            lambda: all(
                _has_peer(node, new_node) and _has_peer(new_node, node) for node in self.nodes
            ),
            description="the new node to join",
        )
        wait_until(
            lambda: _is_serving(new_node), description="the new node to receive the slot map"
        )
        return new_node

    def _start_node(self) -> RedisServer:
        return self._servers.enter_context(RedisServer(config=self._config))

    def _connect_node(self, node: RedisServer, others: list[RedisServer]) -> None:
        for other in others:
            send_command(other, "CLUSTER", "MEET", HOST, node.port)


class Migration:
    """The migration of one slot, in the same steps as `redis-cli --cluster`."""

    def __init__(
        self, slot: int, source: RedisServer, target: RedisServer, nodes: list[RedisServer]
    ) -> None:
        self.slot, self.source, self.target, self._nodes = slot, source, target, nodes
        send_command(target, "CLUSTER", "SETSLOT", slot, "IMPORTING", _get_node_id(source))
        send_command(source, "CLUSTER", "SETSLOT", slot, "MIGRATING", _get_node_id(target))

    def move_keys(self) -> None:
        """Migrate the slot's keys. `source` then replies with ASK redirections."""
        while keys := send_command(self.source, "CLUSTER", "GETKEYSINSLOT", self.slot, 100):
            send_command(self.source, "MIGRATE", HOST, self.target.port, "", 0, 5000, "KEYS", *keys)

    def finish(self) -> None:
        """Assign the slot to `target`. `source` then replies with MOVED redirections."""
        self.move_keys()
        for node in dict.fromkeys([self.target, self.source, *self._nodes]):
            send_command(node, "CLUSTER", "SETSLOT", self.slot, "NODE", _get_node_id(self.target))


@cache
def _get_shared_client(port: int) -> RedisCluster:
    """Return a cached client for `port`: creating a client can exceed the timeout of `wait=0`."""
    return RedisCluster(HOST, port)


def _get_node_id(node: RedisServer) -> bytes:
    return bytes(send_command(node, "CLUSTER", "MYID"))


def _is_serving(node: RedisServer) -> bool:
    return b"cluster_state:ok" in send_command(node, "CLUSTER", "INFO")


def _has_peer(node: RedisServer, peer: RedisServer) -> bool:
    return _get_node_id(peer) in send_command(node, "CLUSTER", "NODES")
