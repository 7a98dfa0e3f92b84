"""Sells a product in batches, while killing and suspending the sellers and flushing Redis."""

import itertools
import random
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import psycopg

from scripts.faults.launch import create_database, create_site_process
from scripts.lib.child import Child
from scripts.lib.servers import PostgresServer, RedisServer
from scripts.lib.waiting import wait_until

PROCESS_COUNT, THREAD_COUNT = 3, 24
#: Suspension seconds, below and above the lease. Both suffice for waiters to detect a flush.
FREEZE_DURATIONS = (0.75, 1.6)
SOLD, SOLD_OUT, INVALID, REFUSED, IN_DOUBT = "sold", "sold-out", "bad", "refused", "in-doubt"
VIOLATIONS = ("Oversold", "Applied twice", "Told sold, with no order", "Refused, with an order")


class Fault(NamedTuple):
    signal: str | None
    #: When to inject the fault: "before" or "after" a leader's COMMIT, or `None` for any time.
    position: str | None = None
    flushes_redis: bool = False

    def __str__(self) -> str:
        position = self.position and f"{self.position} a commit"
        flush = "with a flush" if self.signal and self.flushes_redis else None
        return " ".join(filter(None, [self.signal or "Flushes", position, flush]))


FAULTS = [
    Fault(None, flushes_redis=True),
    *itertools.starmap(
        Fault, itertools.product(["Kills", "Freezes"], [None, "before", "after"], [False, True])
    ),
]


def run_purchases(
    purchase_count: int,
    stock: int,
    postgres: PostgresServer,
    distributed: bool,
    fault_interval: float = 0.3,
) -> Counter[str]:
    """Return the counts of injected faults, purchase outcomes and `VIOLATIONS`."""
    url, counts, rng = create_database(postgres), Counter[str](), random.Random(0)
    with RedisServer() as redis, psycopg.connect(url, autocommit=True) as database:
        database.execute("INSERT INTO site_counter (id, value) VALUES (1, %s)", [stock])
        journal = redis.directory / "outcomes"
        env = {"database_url": url, "redis_url": redis.get_url(), "distributed": str(distributed)}
        with ExitStack() as stack:
            sellers = [
                stack.enter_context(create_site_process("buyers", journal, ready="ready", **env))
                for _ in range(PROCESS_COUNT)
            ]
            deadline = time.monotonic() + 180 + purchase_count / 100
            for fault in itertools.cycle(FAULTS):
                if journal.read_bytes().count(b"\n") >= purchase_count and len(counts) == len(
                    FAULTS
                ):
                    break
                if time.monotonic() > deadline:
                    raise TimeoutError(f"The sale timed out.\n{sellers[0].read_output()[-5000:]}")
                time.sleep(fault_interval)
                seller = rng.choice(sellers)
                if fault.position:
                    seller = _stop_leader(sellers, journal.parent, fault.position)
                _inject_fault(fault, seller, redis, rng.choice(FREEZE_DURATIONS))
                counts[str(fault)] += 1

        # Read the stock and orders in one statement: a killed seller's commit may be in progress.
        [(remaining_stock, stored_purchases)] = database.execute(
            "SELECT value, ARRAY(SELECT operation FROM site_increment) FROM site_counter"
        )
        outcomes = dict(line.split() for line in journal.read_text().splitlines())
    orders = {operation.partition("/")[0] for operation in stored_purchases}
    counts.update(outcomes.values())
    counts.update({"Purchases": len(outcomes), "Orders": len(orders), "Left": remaining_stock})
    violation_counts = (
        abs(len(stored_purchases) + remaining_stock - stock),
        len(stored_purchases) - len(orders),
        sum(outcome == SOLD and purchase not in orders for purchase, outcome in outcomes.items()),
        sum(
            outcome not in (SOLD, IN_DOUBT) and purchase in orders
            for purchase, outcome in outcomes.items()
        ),
    )
    counts.update(dict(zip(VIOLATIONS, violation_counts, strict=True)))
    return counts


def _stop_leader(sellers: list[Child], directory: Path, position: str) -> Child:
    """Return the first of `sellers` to reach `position` and suspend itself with SIGSTOP."""
    (request := directory / position).touch()
    wait_until(lambda: not request.exists())
    [claim] = directory.glob("stopped-*")
    claim.unlink()
    return next(seller for seller in sellers if claim.name == f"stopped-{seller.process.pid}")


def _inject_fault(fault: Fault, seller: Child, redis: RedisServer, seconds: float) -> None:
    if fault.signal:
        seller.pause()
    if fault.flushes_redis:
        with redis.create_client() as client:
            client.flushall()
    if fault.signal == "Kills":
        seller.kill()
        seller.start()
    elif fault.signal:
        time.sleep(seconds)
        seller.resume()
