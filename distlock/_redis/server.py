"""Requests to one Redis server.

A thread or an event loop borrows an idle connection and sends its request directly. All other
requests (renewals, bursts, the first call after a fault) go to the sender thread, which pipelines
its queue. Only the sender connects, so DNS, TLS and Sentinel discovery never block a caller beyond
the request's deadline.
"""

import asyncio
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import ref

from redis import ConnectionPool, RedisError
from redis.backoff import NoBackoff
from redis.exceptions import NoScriptError, OutOfMemoryError, ReadOnlyError, ResponseError
from redis.exceptions import TimeoutError as RedisTimeoutError
from redis.retry import Retry

from .clock import monotonic
from .commands import Command, pack_command
from .connections import (
    NETWORK_ERRORS,
    TIMEOUT_MESSAGE,
    Connection,
    Pool,
    SocketConnection,
    wrap_connection,
)
from .pipeline import Pipeline
from .threads import BatchThread

#: Socket timeout in seconds, so that an unresponsive Redis is reported within `wait` + 1 s.
TIMEOUT = 0.8
#: Minimum timeout of a reused connection, which a NAT may have dropped. The low value leaves time
#: to reconnect. The actual timeout grows with the measured round trip.
MIN_TIMEOUT = 0.35
REPLICATION_TIMEOUT_MS = 500
MAX_LENDABLE_CONNECTIONS = 4

_ASKING = pack_command(("ASKING",))
_DEMOTION_PATTERN = re.compile(r"-READONLY |MASTERDOWN |Link with MASTER is down")
_RESP3_OPTIONS = ("maint", "orig_", "oss_cluster", "parser_class")


class ReplicationError(RedisError):
    pass


class ConfigurationError(RedisError):
    """A misconfiguration that no retry can overcome. The message states the fix."""


def is_demotion(error: Exception) -> bool:
    """Return whether `error` shows that the server is now a replica. Redis 6 wraps Lua errors."""
    return isinstance(error, ReadOnlyError) or bool(_DEMOTION_PATTERN.search(str(error)))


def is_transient(error: Exception) -> bool:
    """Return whether a retry may succeed after `error`. At `maxmemory`, even SUBSCRIBE fails."""
    is_overloaded = isinstance(error, OutOfMemoryError) or str(error).startswith("BUSY ")
    return is_overloaded or is_demotion(error)


class Request:
    """A command queued for the sender. `done` is called with the reply or an exception."""

    __slots__ = ("asking", "deadline", "done", "key", "packed", "redirects", "script", "sent")

    def __init__(self, command: Command, deadline: float, done: Callable[[Any], object]) -> None:
        self.key, self.packed, self.script = command
        self.deadline, self.done = deadline, done
        self.sent = self.asking = False
        self.redirects = 0


class Server(Pool):
    def __init__(
        self,
        template: ConnectionPool,
        replicas: int,
        on_error: Callable[[Request, Exception], None],
        **address: str | int,
    ) -> None:
        super().__init__()
        self._connection_class: Callable[..., Any] = template.connection_class
        options = template.connection_kwargs
        self._options = {
            **{name: options[name] for name in options if not name.startswith(_RESP3_OPTIONS)},
            **address,
            "protocol": 2,
            "decode_responses": False,
            "health_check_interval": 0,
            "retry": Retry(NoBackoff(), 0),
            "socket_connect_timeout": TIMEOUT,
            "socket_timeout": TIMEOUT,
        }
        #: How many times the server at this address was found to be a replica.
        self.demotion_count = 0
        self._is_closed = False
        self._replicas, self._on_error = replicas, on_error
        # Weak references, so that a loop closed with pending tasks frees its connection.
        self._pipelines: dict[int, ref[Pipeline]] = {}
        self._sender: BatchThread[Request] = BatchThread("sender", self.send_batch)
        self.submit = self._sender.put

    def connect(self) -> Any:
        connection = self._connection_class(**self._options)
        try:
            connection.connect()
        except ResponseError as error:
            database = self._options.get("db")
            if is_transient(error) or not database or str(database) == "0":
                raise
            raise ConfigurationError(
                f"the server refuses database {database} ({error}). If it has only database 0, "
                "end the URL with /0."
            ) from None
        return connection

    def open_connection(self) -> Connection:
        return wrap_connection(self.connect(), TIMEOUT)

    def get_pipeline(self) -> Pipeline | None:
        """Return the running loop's `Pipeline`, or `None` if it cannot borrow a connection."""
        loop = asyncio.get_running_loop()
        if (reference := self._pipelines.get(id(loop))) and (pipeline := reference()):
            return pipeline
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        if not isinstance(connection, SocketConnection):  # an event loop needs a real socket
            self._idle.append(connection)
            return None

        def return_connection(error: BaseException | None) -> None:
            self._pipelines.pop(id(loop), None)
            if error:
                self._discard_connection(connection, and_idle=isinstance(error, NETWORK_ERRORS))
            else:
                connection.restore_blocking_mode()
                self._idle.append(connection)

        self._pipelines[id(loop)] = ref(pipeline := Pipeline(loop, connection, return_connection))
        return pipeline

    def close(self) -> None:
        self._is_closed = True
        self._sender.close()
        self._idle.clear()
        for connection in list(self._connections):
            self._discard_connection(connection)

    def send_batch(self, requests: list[Request]) -> None:
        """Send `requests` and call their callbacks. This blocks, and may connect."""
        # Drop expired requests, which must not take effect long after their callers time out.
        now = monotonic()
        for request in requests:
            if request.deadline <= now:
                request.done(RedisTimeoutError(TIMEOUT_MESSAGE))
        if not (requests := [request for request in requests if request.deadline > now]):
            return
        try:
            replies = self._execute_with_reconnect(requests)
        except Exception as error:
            replies = [error] * len(requests)
        if self._is_closed:  # `close()` missed a connection that was still being opened
            self.close()
        for request, reply in zip(requests, replies, strict=True):
            if isinstance(reply, Exception):
                self._on_error(request, reply)
            else:
                request.done(reply)

    def _execute_with_reconnect(self, requests: list[Request]) -> list[Any]:
        if connection := self._pop_connection():
            # The idle connection may be stale, in which case a new connection can still succeed.
            with suppress(*NETWORK_ERRORS, ReadOnlyError):
                return self._execute_batch(connection, requests)
        self._connections.add(connection := self.open_connection())
        return self._execute_batch(connection, requests)

    def _execute_batch(self, connection: Connection, requests: list[Request]) -> list[Any]:
        try:
            started_at = monotonic()
            replies = _send_requests(connection, requests)
            timeout = min(max(MIN_TIMEOUT, 4 * (monotonic() - started_at)), TIMEOUT)
            if indexes := [i for i, r in enumerate(replies) if isinstance(r, NoScriptError)]:
                for script in {request.script for request in requests if request.script}:
                    connection.execute_command("SCRIPT", "LOAD", script.source)
                resent = _send_requests(connection, [requests[i] for i in indexes])
                for i, reply in zip(indexes, resent, strict=True):
                    replies[i] = reply
            if self._replicas:
                self._wait_for_replicas(connection, requests, replies)
            if timeout != connection.timeout:
                connection.set_timeout(timeout)
        except BaseException as error:
            self.demotion_count += isinstance(error, ReadOnlyError)
            self._discard_connection(connection, and_idle=True)
            raise
        is_lendable = len(self._connections) <= MAX_LENDABLE_CONNECTIONS
        (self._idle if is_lendable else self._reserved).append(connection)
        return replies

    def _wait_for_replicas(
        self, connection: Connection, requests: list[Request], replies: list[Any]
    ) -> None:
        grant_indexes = [
            i
            for i, (request, reply) in enumerate(zip(requests, replies, strict=True))
            if request.script and request.script.replicate and isinstance(reply, int) and reply
        ]
        if not grant_indexes:
            return
        # WAIT covers only the writes made on its own connection.
        connection.set_timeout(TIMEOUT)
        try:
            count = connection.execute_command("WAIT", self._replicas, REPLICATION_TIMEOUT_MS)
        except ResponseError as error:
            if is_transient(error) or "replica instances" in str(error):
                raise ReadOnlyError(str(error)) from None
            message = f'the server refuses WAIT ({error}). Remove DISTLOCK["REPLICAS"].'
            raise ConfigurationError(message) from None
        if count < self._replicas:
            message = f"only {count} of {self._replicas} replicas confirmed the lock"
            for i in grant_indexes:
                replies[i] = ReplicationError(message)


def _send_requests(connection: Connection, requests: list[Request]) -> list[Any]:
    for request in requests:
        request.sent = True
    connection.send(b"".join([_ASKING * request.asking + request.packed for request in requests]))
    replies = []
    for request in requests:
        if request.asking:
            connection.read()
        reply = connection.read()
        if isinstance(reply, Exception) and is_demotion(reply):
            raise ReadOnlyError(str(reply))  # only a new connection reaches the new primary
        replies.append(reply)
    return replies
