"""A TCP proxy that injects network faults between clients and a Redis server on loopback."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import hiredis

from scripts.lib.ports import HOST, find_free_port

Command = list[bytes]


class FaultProxy:
    """A proxy that runs on a background event loop. The public methods are thread-safe."""

    def __init__(self, redis_port: int) -> None:
        self.redis_port = redis_port
        self.port = find_free_port()
        #: Seconds by which each reply from Redis is delayed.
        self.delay = 0.0
        #: Every command forwarded to Redis, as a list of arguments.
        self.requests: list[Command] = []
        #: Cumulative counts of accepted connections and dropped replies.
        self.connections = 0
        self.dropped = 0
        self._links: set[_Link] = set()
        self._drop_predicate: Callable[[Command], bool] | None = None
        self._is_dropping_traffic = False

    def __enter__(self) -> Self:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="proxy", daemon=True)
        self._thread.start()
        self._server = self._run_in_loop(
            asyncio.start_server(self._handle_connection, HOST, self.port, backlog=1024)
        )
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._run_in_loop(self._close_server())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def get_url(self, db: int = 0) -> str:
        return f"redis://{HOST}:{self.port}/{db}"

    @property
    def open_connections(self) -> int:
        return len(self._links)

    def drop_next_reply(self, to: Callable[[Command], bool] | None = None) -> None:
        """Forward the next script (or command matching `to`), then disconnect without a reply."""
        self._drop_predicate = to or (lambda command: command[0].upper().startswith(b"EVAL"))

    @contextmanager
    def drop_traffic(self) -> Iterator[None]:
        """Discard all traffic. A connection that loses data stays open and never forwards again."""
        self._is_dropping_traffic = True
        try:
            yield
        finally:
            self._is_dropping_traffic = False

    def close_connections(self, *, only_subscribed: bool = False, half_open: bool = False) -> int:
        """Close connections, and return their count. `half_open` closes only the Redis side."""
        return self._run_in_loop(self._close_links(only_subscribed, half_open))

    def _run_in_loop[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

    async def _close_links(self, only_subscribed: bool, half_open: bool = False) -> int:
        links = [link for link in self._links if link.subscribed or not only_subscribed]
        for link in links:
            link.half_open = half_open
            link.is_dropping_traffic |= half_open
            link.close()
        return len(links)

    async def _close_server(self) -> None:
        # Stop accepting first: closing the server would leak a partially accepted connection.
        self._loop.remove_reader(self._server.sockets[0])
        while other_tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            await self._close_links(only_subscribed=False)
            await asyncio.wait(other_tasks, timeout=0.05)
        self._server.close()

    async def _handle_connection(
        self, requests: asyncio.StreamReader, client: asyncio.StreamWriter
    ) -> None:
        self.connections += 1
        try:
            replies, server = await asyncio.open_connection(HOST, self.redis_port)
        except OSError:
            client.close()
            return
        link = _Link(client, server)
        self._links.add(link)
        await asyncio.gather(
            self._relay_stream(link, requests, self._handle_request),
            self._relay_stream(link, replies, self._handle_reply),
        )
        self._links.remove(link)

    async def _relay_stream(
        self, link: _Link, source: asyncio.StreamReader, handler: Callable[[_Link, bytes], None]
    ) -> None:
        with suppress(OSError):
            while data := await source.read(65536):
                link.is_dropping_traffic |= self._is_dropping_traffic
                if not link.is_dropping_traffic:
                    handler(link, data)
        link.half_open &= handler != self._handle_request  # half-open until the client disconnects
        link.close()

    def _handle_request(self, link: _Link, data: bytes) -> None:
        link.parser.feed(data)
        while command := link.parser.gets():
            self.requests.append(command)
            link.subscribed |= command[0].upper().endswith(b"SUBSCRIBE")
            if self._drop_predicate and self._drop_predicate(command):
                self._drop_predicate, link.should_drop_reply = None, True
        link.server.write(data)

    def _handle_reply(self, link: _Link, data: bytes) -> None:
        # After NOSCRIPT no script has run, so drop the reply to the retry instead.
        if link.should_drop_reply and not data.startswith(b"-NOSCRIPT"):
            self.dropped += 1
            link.close()
            return
        if link.should_drop_reply:
            link.should_drop_reply = False
            self.drop_next_reply()
        link.pending_replies.append(data)
        if self.delay:
            self._loop.call_later(self.delay, link.deliver_reply)
        else:
            link.deliver_reply()


class _Link:
    """A client connection and its upstream connection to Redis."""

    def __init__(self, client: asyncio.StreamWriter, server: asyncio.StreamWriter) -> None:
        self.client = client
        self.server = server
        self.parser = hiredis.Reader()
        # A FIFO queue preserves reply order when `FaultProxy.delay` changes.
        self.pending_replies: deque[bytes] = deque()
        self.subscribed = self.should_drop_reply = self.is_dropping_traffic = self.half_open = False

    def deliver_reply(self) -> None:
        data = self.pending_replies.popleft()
        if not self.client.is_closing():
            self.client.write(data)

    def close(self) -> None:
        if not self.half_open:
            self.client.close()
        self.server.close()
