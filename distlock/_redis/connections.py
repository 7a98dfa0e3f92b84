"""Connections that redis-py has opened and authenticated, and the pool that lends them."""

import socket
import ssl
import struct
import sys
from contextlib import suppress
from math import inf
from typing import Any

import hiredis
from redis import Connection as RedisConnection
from redis.connection import DefaultParser
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import ResponseError
from redis.exceptions import TimeoutError as RedisTimeoutError

from .commands import pack_command

NETWORK_ERRORS = (RedisConnectionError, RedisTimeoutError)
TIMEOUT_MESSAGE = "Redis did not answer in time."

_COLON, _NEWLINE = b":\n"
_WOULD_BLOCK = (BlockingIOError, TimeoutError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Connection:
    """Uses redis-py's own methods, which support any socket, such as gevent's or fakeredis's."""

    def __init__(self, wrapped: RedisConnection, timeout: float) -> None:
        self._wrapped, self._socket = wrapped, _get_socket(wrapped)
        #: Monotonic time by which the borrowing thread must have its reply.
        self.deadline = inf
        self.set_timeout(timeout)

    def set_timeout(self, seconds: float) -> None:
        self.timeout = self._wrapped.socket_timeout = seconds
        if hasattr(self._socket, "settimeout"):  # fakeredis's socket has no timeout
            self._socket.settimeout(seconds)

    def send(self, packed: bytes) -> None:
        self._wrapped.send_packed_command((packed,), False)  # type: ignore[no-untyped-call]

    def read(self) -> Any:
        """Return the next reply. An error reply is returned, and a network error is raised."""
        try:
            return self._wrapped.read_response(disconnect_on_error=False)
        except ResponseError as error:
            return error

    def send_request(self, packed: bytes) -> Any:
        """Send `packed` and return its reply. No other reply may be outstanding."""
        self.send(packed)
        return self.read()

    def execute_command(self, *arguments: object) -> Any:
        """Send a command and return its reply, or raise its error reply."""
        if isinstance(reply := self.send_request(pack_command(arguments)), Exception):
            raise reply
        return reply

    def interrupt_read(self) -> None:
        """Abort, from another thread, a read that has exceeded `deadline`."""

    def close(self) -> None:
        with suppress(ValueError):  # raised by fakeredis while another thread uses the connection
            self._wrapped.disconnect()  # type: ignore[no-untyped-call]


class SocketConnection(Connection):
    """Uses a plain socket directly, with a kernel timeout.

    With a Python timeout, each send and receive is preceded by a poll, which doubles the system
    calls and GIL acquisitions. With `Connection`, an uncontended lock costs 23% more CPU time.
    """

    _socket: socket.socket
    _NONBLOCKING_FLAGS = getattr(socket, "MSG_DONTWAIT", 0)

    def __init__(self, wrapped: RedisConnection, timeout: float) -> None:
        super().__init__(wrapped, timeout)
        self.fileno = self._socket.fileno
        self._reader = hiredis.Reader(replyError=DefaultParser.parse_error)
        self.restore_blocking_mode()

    def set_timeout(self, seconds: float) -> None:
        self.timeout = seconds
        timeval = struct.pack("ll", int(seconds), int(seconds % 1 * 1e6))
        for option in (socket.SO_RCVTIMEO, socket.SO_SNDTIMEO):
            self._socket.setsockopt(socket.SOL_SOCKET, option, timeval)

    def send(self, packed: bytes) -> None:
        try:
            self._socket.sendall(packed)
        except OSError as error:
            raise _convert_error(error) from error

    def read(self) -> Any:
        while (reply := self._reader.gets()) is False:
            self._receive_data()
        if isinstance(reply, RedisConnectionError):  # such as "loading the dataset"
            raise reply
        return reply

    def send_request(self, packed: bytes) -> Any:
        try:
            self._socket.sendall(packed)
            # 256 bytes fit Python's small-object allocator, which is faster than malloc.
            data = self._socket.recv(256)
        except OSError as error:
            raise _convert_error(error) from error
        if data and data[0] == _COLON and data[-1] == _NEWLINE:  # most replies are integers
            return int(data[1:])
        self._reader.feed(data)
        return self.read()

    def send_available(self, packed: bytearray) -> None:
        """Send as much of `packed` as fits without blocking, and delete the sent bytes."""
        try:
            while packed:  # with TLS, a call may accept only one record
                del packed[: self._socket.send(packed[:65536], self._NONBLOCKING_FLAGS)]
        except _WOULD_BLOCK:
            pass
        except OSError as error:
            raise _convert_error(error) from error

    def read_available(self) -> list[Any] | None:
        """Return the complete replies without blocking, or `None` if no data has arrived."""
        try:
            self._receive_data(self._NONBLOCKING_FLAGS)
        except RedisTimeoutError:
            return None
        replies = []
        while (reply := self._reader.gets()) is not False:
            replies.append(reply)
        return replies

    def join_event_loop(self) -> None:
        pass

    def restore_blocking_mode(self) -> None:
        self._socket.setblocking(True)  # uvloop makes every socket that it watches non-blocking

    def interrupt_read(self) -> None:
        # Each signal restarts the kernel timeout, so a sampling profiler can postpone it forever.
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def _receive_data(self, flags: int = 0) -> None:
        try:
            # Read a whole TLS record, since the remainder would not wake an event loop.
            data = self._socket.recv(16384, flags)
        except OSError as error:
            raise _convert_error(error) from error
        if not data:
            raise RedisConnectionError("Connection closed by server.")
        self._reader.feed(data)


class TLSConnection(SocketConnection):
    """`SSLSocket` accepts no flags and uses a Python timeout, which signals do not restart."""

    _NONBLOCKING_FLAGS = 0
    set_timeout = Connection.set_timeout
    interrupt_read = Connection.interrupt_read

    def join_event_loop(self) -> None:
        self._socket.setblocking(False)

    def restore_blocking_mode(self) -> None:
        self._socket.settimeout(self.timeout)


class Pool:
    """The open connections to one server. The pool never connects, so borrowing never blocks."""

    def __init__(self) -> None:
        self._connections: set[Connection] = set()
        self._idle: list[Connection] = []
        #: Idle connections that only the sender thread may use.
        self._reserved: list[Connection] = []

    def call_directly(self, packed: bytes, deadline: float) -> Any:
        """Send `packed`. Return the reply, a network error, or `None` if no connection is idle."""
        try:
            connection = self._idle.pop()
        except IndexError:
            return None
        try:
            connection.deadline = deadline
            reply = connection.send_request(packed)
        except BaseException as error:
            # An unread reply would be mistaken for the reply to the next command.
            self._discard_connection(connection, and_idle=isinstance(error, NETWORK_ERRORS))
            if not isinstance(error, NETWORK_ERRORS):
                raise
            return error
        connection.deadline = inf
        self._idle.append(connection)
        return reply

    def interrupt_overdue_reads(self, now: float) -> float:
        """Abort direct calls that are overdue at `now`, and return the next deadline."""
        earliest = inf
        for connection in self._connections.copy():
            if (deadline := connection.deadline) <= now:
                connection.interrupt_read()
                # An interrupt may have prevented the borrower from discarding the connection.
                self._connections.discard(connection)
            else:
                earliest = min(earliest, deadline)
        return earliest

    def _discard_connection(self, connection: Connection, *, and_idle: bool = False) -> None:
        """Close `connection`, and if `and_idle`, all idle connections, which may be stale."""
        self._connections.discard(connection)
        connection.close()
        while and_idle and (idle := self._pop_connection()):
            self._discard_connection(idle)

    def _pop_connection(self) -> Connection | None:
        for connections in (self._reserved, self._idle):
            with suppress(IndexError):
                return connections.pop()
        return None


def wrap_connection(wrapped: RedisConnection, timeout: float) -> Connection:
    # Compare modules, because gevent replaces the class `socket.socket` itself.
    module = type(_get_socket(wrapped)).__module__
    if module == "socket" and sys.platform == "linux" and sys.maxsize > 2**32:
        return SocketConnection(wrapped, timeout)
    return (TLSConnection if module == "ssl" else Connection)(wrapped, timeout)


def _get_socket(wrapped: RedisConnection) -> Any:
    """Return redis-py's private socket. If `_sock` is removed, requests only become slower."""
    return getattr(wrapped, "_sock", None)


def _convert_error(error: OSError) -> Exception:
    if isinstance(error, _WOULD_BLOCK):
        return RedisTimeoutError(TIMEOUT_MESSAGE)
    return RedisConnectionError(str(error))
