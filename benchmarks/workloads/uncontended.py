"""Measures one thread that acquires and releases an uncontended lock."""

import socket
import threading
from collections.abc import Callable
from time import perf_counter

from scripts.lib.ports import HOST

from ..definitions import Library, LockFactory, RedisEndpoint, Sample

WARM_UP_SECONDS = 0.05


def measure_uncontended_lock(library: Library, endpoint: RedisEndpoint, seconds: float) -> Sample:
    create_lock = library(endpoint)

    def acquire_and_release() -> None:
        with create_lock("free"):
            pass

    return Sample(
        {"time": _measure_mean_microseconds(acquire_and_release, seconds)},
        overlaps=_allows_second_holder(create_lock),
    )


def measure_two_round_trips(endpoint: RedisEndpoint, seconds: float) -> Sample:
    with socket.create_connection((HOST, endpoint.redis_port)) as redis:

        def ping_twice() -> None:
            redis.send(b"PING\r\n")
            redis.recv(16)
            redis.send(b"PING\r\n")
            redis.recv(16)

        return Sample({"time": _measure_mean_microseconds(ping_twice, seconds)})


def _measure_mean_microseconds(operation: Callable[[], None], seconds: float) -> float:
    operation()  # open the connection before the measurement
    for duration in WARM_UP_SECONDS, seconds:
        call_count, start = 0, perf_counter()
        while (elapsed := perf_counter() - start) < duration:
            operation()
            call_count += 1
    return elapsed / call_count * 1e6


def _allows_second_holder(create_lock: LockFactory) -> bool:
    entered = threading.Event()

    def acquire_lock() -> None:
        with create_lock("free"):
            entered.set()

    with create_lock("free"):
        threading.Thread(target=acquire_lock, daemon=True).start()
        return entered.wait(0.03)
