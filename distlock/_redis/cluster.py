"""Maps each slot of a Redis Cluster to its primary.

The user's client supplies the first map and the connection settings. Later maps are read over
distlock's own connections, because the client may block forever on an unresponsive node.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from redis import RedisError

from .server import Server

Address = tuple[str, int]


class ClusterMap:
    def __init__(self, create_server: Callable[..., Server]) -> None:
        self._create_server = create_server
        self._servers: dict[Address, Server] = {}
        self._nodes: list[Address] = []
        #: The primary of each slot. Empty unless Redis is a cluster.
        self.slots: dict[int, Server] = {}

    def load_from_client(self, client: Any) -> None:
        self.remap_address: Callable[[str, int], Address] = client.nodes_manager.remap_host_port
        self._pool = client.get_redis_connection(client.get_primaries()[0]).connection_pool
        self._nodes = [(node.host, node.port) for node in client.get_nodes()]
        for slot, (primary, *_) in client.nodes_manager.slots_cache.items():
            self.slots[slot] = self.get_server((primary.host, primary.port))

    def get_server(self, address: Address) -> Server:
        return self._servers.get(address) or self._servers.setdefault(
            address, self._create_server(self._pool, host=address[0], port=address[1])
        )

    def refresh_slots(self) -> bool:
        """Read `slots` from the first node that returns any ranges. Return whether a node did."""
        for address in self._nodes:
            with suppress(RedisError), closing(self.get_server(address).open_connection()) as node:
                # A node that was removed from the cluster returns no ranges.
                if ranges := node.execute_command("CLUSTER", "SLOTS"):
                    self._load_ranges(ranges, address)
                    return True
        return False

    def _load_ranges(self, ranges: list[Any], source: Address) -> None:
        nodes = [source]  # `source` first, so that the next refresh skips unresponsive nodes
        for first, last, *replicas in ranges:
            # An empty host denotes `source`.
            addresses = [
                self.remap_address((host or b"").decode() or source[0], port)
                for host, port, *_ in replicas
            ]
            self.slots.update(dict.fromkeys(range(first, last + 1), self.get_server(addresses[0])))
            nodes += addresses
        self._nodes = list(dict.fromkeys(nodes))
