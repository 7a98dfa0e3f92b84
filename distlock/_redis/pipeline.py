"""One event loop's requests, on a connection that is borrowed while any task awaits a reply."""

import asyncio
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any

from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import TimeoutError as RedisTimeoutError

from .clock import monotonic
from .connections import NETWORK_ERRORS, TIMEOUT_MESSAGE, SocketConnection
from .wakeups import TIMER_RESOLUTION

#: The number of queued requests that triggers an early flush, so that Redis works in parallel.
BATCH_SIZE = 16


class Pipeline:
    """Calls `on_close` once, with the error if `connection` cannot be reused, or else `None`."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        connection: SocketConnection,
        on_close: Callable[[BaseException | None], None],
    ) -> None:
        self._loop, self._connection, self._on_close = loop, connection, on_close
        connection.join_event_loop()
        self._fileno = connection.fileno()
        self._caller_count = 0
        self._is_open = True
        self._unsent: list[tuple[bytes, asyncio.Future[Any]]] = []
        #: Bytes of `_sent` requests that did not fit in the socket's buffer.
        self._send_buffer = bytearray()
        #: Each sent request's future and deadline, in reply order.
        self._sent: deque[tuple[asyncio.Future[Any], float]] = deque()
        self._timer: asyncio.TimerHandle | None = None

    async def send_request(self, packed: bytes) -> Any:
        """Send `packed`, and return its reply or the network error."""
        self._caller_count += 1
        try:
            self._unsent.append((packed, reply := self._loop.create_future()))
            if self._caller_count == 1 or len(self._unsent) >= BATCH_SIZE:
                self._flush_requests()
            elif len(self._unsent) == 1:
                self._loop.call_soon(self._flush_requests)
            return await reply
        finally:
            self._caller_count -= 1
            if not self._caller_count:  # the loop may close before a cancelled task's reply arrives
                self._close(asyncio.CancelledError() if self._sent else None)

    def _flush_requests(self) -> None:
        try:
            # Drop cancelled requests, which must not take effect long after their cancellation.
            requests = [request for request in self._unsent if not request[1].done()]
            if requests and self._is_open:
                deadline = monotonic() + self._connection.timeout
                self._sent += [(reply, deadline) for _, reply in requests]
                self._send_buffer += b"".join([packed for packed, _ in requests])
                self._connection.send_available(self._send_buffer)
                if not self._timer:  # after the send, so that registration does not delay Redis
                    Context().run(self._watch_socket)  # the caller's context references its holds
            self._unsent.clear()
        except BaseException as error:
            self._fail_requests(error)

    def _watch_socket(self) -> None:
        self._timer = self._loop.call_later(self._connection.timeout, self._check_timeout)
        self._loop.add_reader(self._fileno, self._read_replies)

    def _read_replies(self, is_overdue: bool = False) -> None:
        try:
            # TLS control messages also wake the loop, so an empty read alone is not an error.
            if (values := self._connection.read_available()) is None and is_overdue:
                raise RedisTimeoutError(TIMEOUT_MESSAGE)
            for value in values or ():
                reply, _ = self._sent.popleft()
                if not reply.done():
                    reply.set_result(value)
            if self._send_buffer:
                self._connection.send_available(self._send_buffer)
        except BaseException as error:
            self._fail_requests(error)

    def _check_timeout(self) -> None:
        remaining = self._sent[0][1] - monotonic() if self._sent else self._connection.timeout
        self._timer = self._loop.call_later(max(remaining, TIMER_RESOLUTION), self._check_timeout)
        if remaining <= 0:
            self._read_replies(is_overdue=True)  # read first, in case only the loop was delayed

    def _fail_requests(self, error: BaseException) -> None:
        """Fail all pending requests with `error`, since replies may no longer match `_sent`."""
        self._close(error)
        replies = [reply for reply, _ in self._sent] + [reply for _, reply in self._unsent]
        pending = [reply for reply in dict.fromkeys(replies) if not reply.done()]
        is_handled = isinstance(error, NETWORK_ERRORS)
        if pending and isinstance(error, Exception) and not is_handled:
            pending.pop().set_exception(error)  # the loop would only log `error`
            is_handled = True
        for reply in pending:
            reply.set_result(RedisConnectionError(str(error)))
        if not is_handled:
            raise error

    def _close(self, error: BaseException | None) -> None:
        if self._is_open:
            self._is_open = False
            if self._timer:
                self._timer.cancel()
                self._loop.remove_reader(self._fileno)
            self._on_close(error)
