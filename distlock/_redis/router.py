"""Routes a command to its Redis server, and returns the reply to a thread or a task."""

from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, NoReturn

from redis import ConnectionPool, Redis, RedisCluster, RedisError
from redis.crc import key_slot
from redis.exceptions import (
    AskError,
    AuthenticationError,
    ClusterDownError,
    MovedError,
    NoPermissionError,
    RedisClusterException,
    ResponseError,
)

from .clock import monotonic
from .cluster import ClusterMap
from .commands import Command
from .connections import TIMEOUT_MESSAGE
from .server import ConfigurationError, ReplicationError, Request, Server, is_transient
from .threads import BatchThread
from .wakeups import Wakeup

#: Maximum seconds for one request, resends included.
REQUEST_TIMEOUT = 0.9
MAX_REDIRECTS = 5
#: Minimum seconds between two slot map refreshes that errors trigger.
MIN_REFRESH_INTERVAL = 0.1

_CLUSTER_NODE_MESSAGE = (
    'the server is a node of a cluster. Have DISTLOCK["CLIENT"] return a redis.RedisCluster, '
    "instead of naming one server."
)
_PERMANENT_ERRORS = (AuthenticationError, NoPermissionError, ConfigurationError)

Client = Redis | RedisCluster
#: Called after topology discovery, with the error if discovery failed.
DiscoveryCallback = Callable[[Exception | None], None]


class Unreachable(Exception):
    """A request got no usable reply. If `sent` is true, the request may still have taken effect."""

    def __init__(self, cause: Exception | None, sent: bool) -> None:
        super().__init__(str(cause or TIMEOUT_MESSAGE))
        self.sent = sent
        self.is_permanent = isinstance(cause, _PERMANENT_ERRORS)
        #: Whether Redis replied with an error that a retry would repeat.
        self.refused = isinstance(cause, ResponseError) and not is_transient(cause)
        self.is_unreplicated = isinstance(cause, ReplicationError)


class Router:
    def __init__(self, create_client: Callable[[], Client], replicas: int) -> None:
        self._create_client, self._replicas = create_client, replicas
        #: Every `Server` that this router has created.
        self.servers: list[Server] = []
        #: The only server, or `None` for a cluster and before discovery.
        self.single: Server | None = None
        self._cluster = ClusterMap(self._create_server)
        self.slots = self._cluster.slots
        self._next_refresh_at = 0.0
        # Creating a cluster client and reading its slot map both block on the network.
        self._discovery = BatchThread("discovery", self._run_discovery)

    async def call(
        self,
        command: Command,
        wakeup_type: type[Wakeup],
        deadline: float,
        server: Server | None = None,
    ) -> Any:
        """Send `command` to `server`, by default its key's primary. May raise `Unreachable`."""
        key, packed, script = command
        server = server or self.single or self.slots.get(key_slot(key))
        reply = None
        # Only the sender thread waits for replicas.
        if server and not (self._replicas and script and script.replicate):
            if wakeup_type.blocking:
                reply = server.call_directly(packed, deadline)
            elif pipeline := server.get_pipeline():
                reply = await pipeline.send_request(packed)
            if type(reply) is int or not (reply is None or isinstance(reply, Exception)):
                return reply
        wakeup, replies = wakeup_type(), list[Any]()
        request = Request(command, deadline, partial(_store_reply, replies, wakeup))
        request.sent = reply is not None
        self.submit(request, server)
        while not replies:
            if (remaining := deadline - monotonic()) <= 0:
                raise Unreachable(None, sent=True)
            await wakeup.wait(remaining)
        if isinstance(reply := replies[0], Exception):
            _raise_unreachable(reply, request.sent)
        return reply

    def submit(self, request: Request, server: Server | None = None) -> None:
        """Queue `request` for its server's sender thread."""
        if server := server or self.get_server(request.key):
            server.submit(request)
        else:
            self._discovery.put(partial(self._submit_after_discovery, request))

    def get_primaries(self) -> list[Server]:
        """Return the servers that store locks. This blocks, and may raise `Unreachable`."""
        if not self.single:
            future: Future[Exception | None] = Future()
            self._discovery.put(future.set_result)
            try:
                error = future.result(REQUEST_TIMEOUT)
            except TimeoutError:
                raise Unreachable(None, sent=False) from None
            if error:
                _raise_unreachable(error, sent=False)
        return [self.single] if self.single else list(set(self.slots.copy().values()))

    def close(self) -> None:
        self._discovery.close()
        for server in self.servers:
            server.close()

    def get_server(self, key: bytes) -> Server | None:
        return self.single or self.slots.get(key_slot(key))

    def _submit_after_discovery(self, request: Request, error: Exception | None) -> None:
        if server := self.get_server(request.key):
            server.submit(request)
        else:
            request.done(error or ClusterDownError(f"No node serves slot {key_slot(request.key)}."))

    def _run_discovery(self, callbacks: list[DiscoveryCallback]) -> None:
        failure = None
        try:
            if not (self.single or self._cluster.refresh_slots()):
                # If all known nodes are gone, the configured address may still reach the cluster.
                self._client = client = self._create_client()
                if isinstance(client, RedisCluster):
                    self._cluster.load_from_client(client)
                else:
                    self.single = self._create_server(client.connection_pool)
        except Exception as error:
            failure = error
        for callback in callbacks:
            callback(failure)

    def _create_server(self, pool: ConnectionPool, **address: str | int) -> Server:
        self.servers.append(server := Server(pool, self._replicas, self._handle_error, **address))
        return server

    def _handle_error(self, request: Request, error: Exception) -> None:
        is_moved = isinstance(error, MovedError)
        if self.single:
            request.done(ConfigurationError(_CLUSTER_NODE_MESSAGE) if is_moved else error)
            return
        request.redirects += 1
        request.asking = isinstance(error, AskError) and not is_moved  # MovedError is a subclass
        if not request.asking and monotonic() >= self._next_refresh_at:
            # More slots may have moved, or a replica may have been promoted.
            self._next_refresh_at = monotonic() + MIN_REFRESH_INTERVAL
            self._discovery.put(lambda error: None)
        if isinstance(error, AskError) and request.redirects <= MAX_REDIRECTS:
            server = self._cluster.get_server(self._cluster.remap_address(error.host, error.port))
            if is_moved:
                self.slots[error.slot_id] = server
            server.submit(request)
        else:
            request.done(error)


def _store_reply(replies: list[Any], wakeup: Wakeup, reply: object) -> None:
    replies.append(reply)
    wakeup.set()


def _raise_unreachable(error: Exception, sent: bool) -> NoReturn:
    if not isinstance(error, RedisError | RedisClusterException | OSError):
        raise error
    # Error reports show each frame's variables, and redis-py's frames contain the password.
    error.__traceback__ = error.__cause__ = error.__context__ = None
    raise Unreachable(error, sent) from error
