"""A deployment for fault injection: workers, a proxy, and a Redis primary with a replica."""

import itertools
import math
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psycopg

from scripts.faults.history import HANG_TIMEOUT
from scripts.faults.launch import create_site_process
from scripts.lib.child import Child
from scripts.lib.ports import HOST
from scripts.lib.proxy import FaultProxy
from scripts.lib.servers import RedisServer

LEASE = 1
WAIT = 2
WORKER_COUNT = 3
COUNTER_COUNT = 2


@dataclass
class Cell:
    primary: RedisServer
    replica: RedisServer
    proxy: FaultProxy
    workers: list[Child]
    database: psycopg.Connection[Any]
    counter_ids: list[int]

    def read_counters(self) -> list[int]:
        query = "SELECT value FROM site_counter WHERE id = ANY(%s) ORDER BY id"
        return [value for (value,) in self.database.execute(query, [self.counter_ids])]

    def wait_for_increments(self, count: int) -> None:
        """Wait for `count` increments. On timeout, `measure_recovery_time()` reports the hang."""
        target, deadline = (
            sum(self.read_counters()) + count,
            time.monotonic() + HANG_TIMEOUT + count / 10,
        )
        while sum(self.read_counters()) < target and time.monotonic() < deadline:
            time.sleep(0.05)

    def measure_recovery_time(self) -> float:
        """Return the seconds until each counter changes twice, or `math.inf` on timeout.

        A single change could be a delayed write by the previous holder.
        """
        start_time = time.monotonic()
        previous_values, change_counts = self.read_counters(), [0] * COUNTER_COUNT
        while min(change_counts) < 2:
            if time.monotonic() - start_time > HANG_TIMEOUT:
                return math.inf
            time.sleep(0.02)
            values = self.read_counters()
            change_counts = [
                count + (old != new)
                for count, old, new in zip(change_counts, previous_values, values, strict=True)
            ]
            previous_values = values
        return time.monotonic() - start_time

    def start_replication(self) -> None:
        with self.replica.create_client() as client:
            client.replicaof(HOST, str(self.primary.port))


_counter_ids = itertools.count(1)


@contextmanager
def run_cell(variant: str, database_url: str, journal_directory: Path, seed: str) -> Iterator[Cell]:
    with ExitStack() as stack:
        database = stack.enter_context(psycopg.connect(database_url, autocommit=True))
        counter_ids = list(itertools.islice(_counter_ids, COUNTER_COUNT))
        for pk in counter_ids:
            database.execute("INSERT INTO site_counter (id, value) VALUES (%s, 0)", [pk])
        # Use diskless replication, so that a restarted server finds no RDB file to load.
        config = "repl-diskless-sync-delay 0\nrepl-diskless-load swapdb"
        primary, replica = (stack.enter_context(RedisServer(config=config)) for _ in range(2))
        proxy = stack.enter_context(FaultProxy(primary.port))
        workers = [
            stack.enter_context(
                create_site_process(
                    "worker",
                    f"{seed}/{index}",
                    journal_directory,
                    *counter_ids,
                    variant=variant,
                    database_url=database_url,
                    redis_url=proxy.get_url(),
                )
            )
            for index in range(WORKER_COUNT)
        ]
        cell = Cell(primary, replica, proxy, workers, database, counter_ids)
        cell.start_replication()
        yield cell
