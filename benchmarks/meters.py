"""Measurement of Redis's load during a trial, and of operations' durations."""

import random
import socket
import statistics
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic

from redis import Redis

from scripts.lib.ports import HOST

from .definitions import RedisEndpoint


class RedisMeter:
    def __init__(self, endpoint: RedisEndpoint) -> None:
        self._port = endpoint.direct_redis_port
        self._client = Redis(HOST, self._port)
        self.request_count = 0

    def get_cpu_seconds(self) -> float:
        info = self._client.info("cpu")
        return float(info["used_cpu_sys"] + info["used_cpu_user"])

    def count_connections(self) -> int:
        """Return the number of open client connections, excluding this meter's."""
        return sum("O" not in client["flags"] for client in self._client.client_list()) - 1

    @contextmanager
    def count_requests(self) -> Iterator[None]:
        """Update `request_count` from MONITOR, as INFO also counts commands called by scripts."""
        with (
            socket.create_connection((HOST, self._port)) as monitor,
            monitor.makefile("rb") as lines,
        ):
            monitor.sendall(b"MONITOR\r\n")
            lines.readline()
            reader = threading.Thread(target=self._read_monitor_output, args=[lines], daemon=True)
            reader.start()
            try:
                yield
            finally:
                self._client.echo("done")
                reader.join()

    def _read_monitor_output(self, lines: Iterator[bytes]) -> None:
        for line in lines:
            origin, command = line.split(b'"', 2)[:2]
            if command == b"ECHO":
                return
            # Exclude Lua calls, connection handshakes and this meter's own commands.
            if b" lua]" not in origin and command not in (b"HELLO", b"CLIENT", b"INFO"):
                self.request_count += 1


def measure_medians(
    operations: Sequence[Callable[[], object]], seconds: float, clock: Callable[[], float]
) -> list[float]:
    """Return the median duration of each of `operations`, run in random order to avoid bias."""
    durations: list[list[float]] = [[] for _ in operations]
    for operation in operations:
        operation()
    end = monotonic() + seconds
    while monotonic() < end:
        for index in random.sample(range(len(operations)), len(operations)):
            start = clock()
            operations[index]()
            durations[index].append(clock() - start)
    return list(map(statistics.median, durations))
