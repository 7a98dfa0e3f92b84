"""A loopback proxy that adds `REPLY_DELAY` seconds to each round trip.

Only replies are delayed. For a client, the latency equals half the delay in each direction, and
the proxy needs half as many timers.
"""

import select
import socket
from collections import deque
from contextlib import suppress
from time import monotonic

from scripts.lib.ports import HOST

REPLY_DELAY = 0.001


def run_proxy(listener: socket.socket, server_port: int) -> None:
    poller = select.epoll()
    poller.register(listener, select.EPOLLIN)
    routes: dict[int, tuple[socket.socket, socket.socket, bool]] = {}
    pending_replies: deque[tuple[float, socket.socket, bytes]] = deque()

    def accept_connection() -> None:
        client, server = listener.accept()[0], socket.create_connection((HOST, server_port))
        for source, target in (client, server), (server, client):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            routes[source.fileno()] = (source, target, source is server)
            poller.register(source, select.EPOLLIN)

    def relay_data(descriptor: int) -> None:
        source, target, is_delayed = routes[descriptor]
        try:
            data = source.recv(65536)
        except ConnectionError:
            data = b""
        if not data:
            del routes[descriptor]
            source.close()
        if is_delayed:
            pending_replies.append((monotonic() + REPLY_DELAY, target, data))
        else:
            _forward_data(target, data)

    while True:
        # epoll rounds timeouts up to a millisecond, so wait on `poller` with select().
        select.select(
            [poller],
            [],
            [],
            max(0, pending_replies[0][0] - monotonic()) if pending_replies else None,
        )
        for descriptor, _ in poller.poll(0):
            if descriptor in routes:
                relay_data(descriptor)
            else:
                accept_connection()
        while pending_replies and pending_replies[0][0] <= monotonic():
            _forward_data(*pending_replies.popleft()[1:])


def _forward_data(target: socket.socket, data: bytes) -> None:
    with suppress(OSError):  # `target` is already closed
        if data:
            target.sendall(data)
        else:
            target.shutdown(socket.SHUT_WR)
