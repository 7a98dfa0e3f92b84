"""The data types that define a benchmark row."""

from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from scripts.lib.ports import HOST

DISTLOCK = "distlock"
BEST_PEER = "best peer"
BEST_REDIS_PEER = "best Redis peer"


@dataclass(frozen=True)
class RedisEndpoint:
    """The Redis address for a trial. Django's settings already point at the servers."""

    redis_port: int
    #: The port for monitoring, which bypasses the delay proxy.
    direct_redis_port: int
    #: The TLS certificate and key, used by both the server and its clients.
    certificate: Path | None = None

    @property
    def redis_url(self) -> str:
        if certificate := self.certificate:
            return f"rediss://{HOST}:{self.redis_port}/0?ssl_certfile={certificate}&ssl_ca_certs={certificate}"
        return f"redis://{HOST}:{self.redis_port}/0"


#: Creates a lock for a name. Each process calls a `Library` once to get a `LockFactory`.
LockFactory = Callable[[str], AbstractContextManager[object]]
Library = Callable[[RedisEndpoint], LockFactory]
AsyncLockFactory = Callable[[str], AbstractAsyncContextManager[object]]
AsyncLibrary = Callable[[RedisEndpoint], AsyncLockFactory]


@dataclass(frozen=True)
class Sample:
    metrics: dict[str, float]
    errors: Sequence[str] = ()
    #: The number of mutual exclusion violations, or of oversold units.
    overlaps: int = 0


#: Runs a workload for the given number of seconds.
Trial = Callable[[RedisEndpoint, float], Sample]


@dataclass(frozen=True)
class Entry:
    label: str
    trial: Trial
    #: A "reference" entry is a baseline, and is never selected as the best peer.
    kind: Literal["distlock", "redis", "database", "reference"]


@dataclass(frozen=True)
class Measure:
    key: str
    title: str
    better: Literal["higher", "lower"]
    #: distlock's target speedup, keyed by an entry's label, `BEST_PEER` or `BEST_REDIS_PEER`.
    targets: dict[str, float] = field(default_factory=dict)
    max_value: float | None = None


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    entries: Sequence[Entry]
    measures: Sequence[Measure]
    rounds: int = 3
    seconds: float = 1
    quick_seconds: float = 0.5
    cores: Literal["any", "same", "separate"] = "any"
    delayed: bool = False
    tls: bool = False
    #: Whether PostgreSQL calls fsync at each commit.
    synced: bool = False
    #: Whether queue time may exceed distlock's default `WAIT`. Peers have no default timeout.
    long_queue: bool = False
    #: Whether `entries` run concurrently, which is valid only for workloads with little CPU use.
    concurrent: bool = False
