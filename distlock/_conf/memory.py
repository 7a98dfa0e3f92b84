"""The `memory://` backend: fakeredis on a monotonic clock, so frozen time cannot stop expiry.

fakeredis has no clock setting, so this module overrides `time` on the database and sockets.
"""

import time
from typing import Any

from fakeredis import FakeRedis, FakeServer
from redis import Redis

from distlock._redis.clock import monotonic

_EPOCH = time.time() - monotonic()
#: Key expiry uses the database's `time`, which fakeredis assigns before each command.
_MONOTONIC_TIME = property(lambda database: _EPOCH + monotonic(), lambda database, now: None)


def create_memory_client() -> Redis:
    server = FakeServer()
    database = server.dbs[0]
    database.__class__ = type("Database", (type(database),), {"time": _MONOTONIC_TIME})
    client = FakeRedis(server=server)
    pool = client.connection_pool
    base: Any = pool.connection_class

    class Connection(base):  # type: ignore[misc]
        def _connect(self) -> object:
            socket = super()._connect()
            socket.time = _get_time_reply
            return socket

    pool.connection_class = Connection
    return client


def _get_time_reply() -> list[bytes]:
    return [b"%d" % part for part in divmod(int((_EPOCH + monotonic()) * 1e6), 1_000_000)]
