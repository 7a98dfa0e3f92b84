"""Faults as context managers, and their seeded random ordering."""

import os
import random
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

from redis.exceptions import OutOfMemoryError

from scripts.faults.cell import WORKER_COUNT, Cell
from scripts.lib.waiting import wait_until

FREEZE_HOLDER, FREEZE_WAITER = signal.SIGUSR1, signal.SIGUSR2
#: Fault durations in seconds, below and above the reservation, socket timeout and lease.
DURATIONS = (0.1, 0.3, 0.7, 1.5)


@contextmanager
def freeze_worker(freeze_signal: signal.Signals, cell: Cell, worker_index: int) -> Iterator[None]:
    worker = cell.workers[worker_index]
    worker.wait_for_output("ready")
    worker.process.send_signal(freeze_signal)
    wait_until(
        lambda: os.WIFSTOPPED(os.waitpid(worker.pid, os.WUNTRACED | os.WNOHANG)[1]),
        timeout=60,
        description="a worker to stop itself",
    )
    try:
        yield
    finally:
        worker.resume()


@contextmanager
def kill_worker(freeze_signal: signal.Signals, cell: Cell, worker_index: int) -> Iterator[None]:
    worker = cell.workers[worker_index]
    with freeze_worker(freeze_signal, cell, worker_index):
        worker.kill()
        worker.start()
    yield


@contextmanager
def restart_redis(cell: Cell) -> Iterator[None]:
    cell.primary.kill()
    yield
    cell.primary.start()


@contextmanager
def flush_redis(cell: Cell) -> Iterator[None]:
    with cell.primary.create_client() as client, repeat_action(client.flushall):
        yield


@contextmanager
def pause_redis(cell: Cell) -> Iterator[None]:
    cell.primary.pause()
    yield
    cell.primary.resume()


@contextmanager
def exhaust_memory(cell: Cell) -> Iterator[None]:
    with limit_memory(cell, "noeviction", headroom=-100_000):
        yield


@contextmanager
def force_eviction(cell: Cell) -> Iterator[None]:
    """Fill Redis's memory under `volatile-ttl`, which evicts the short-lived lock keys first."""
    with cell.primary.create_client() as client:

        def write_filler_key() -> None:
            with suppress(OutOfMemoryError):
                client.set(f"filler:{random.random()}", bytes(100_000), ex=3600)

        with limit_memory(cell, "volatile-ttl", headroom=50_000), repeat_action(write_filler_key):
            yield
        for key in client.scan_iter("filler:*"):
            client.delete(key)


@contextmanager
def limit_memory(cell: Cell, policy: str, headroom: int) -> Iterator[None]:
    with cell.primary.create_client() as client:
        memory = client.info("memory")
        used_bytes = memory["used_memory"] - memory["mem_not_counted_for_evict"]
        client.config_set("maxmemory-policy", policy)
        client.config_set("maxmemory", used_bytes + headroom)
        yield
        client.config_set("maxmemory", 0)


@contextmanager
def promote_replica(cell: Cell) -> Iterator[None]:
    """Fail over to a replica that missed the latest writes, which restores released holds."""
    with cell.replica.create_client() as client:
        client.replicaof("NO", "ONE")
    yield
    cell.primary, cell.replica = cell.replica, cell.primary
    cell.proxy.redis_port = cell.primary.port
    cell.replica.kill()
    cell.replica.start()
    cell.start_replication()


@contextmanager
def drop_replies(cell: Cell) -> Iterator[None]:
    def is_lock_command(command: list[bytes]) -> bool:
        return command[0].upper() in {b"EVALSHA", b"SET"}

    with repeat_action(partial(cell.proxy.drop_next_reply, is_lock_command)):
        yield
    cell.proxy.drop_next_reply(lambda command: False)


@contextmanager
def delay_replies(cell: Cell) -> Iterator[None]:
    def randomize_delay() -> None:
        cell.proxy.delay = random.choice([0.05, 0.4, 1.2])

    with repeat_action(randomize_delay):
        yield
    cell.proxy.delay = 0


def drop_traffic(cell: Cell) -> AbstractContextManager[None]:
    return cell.proxy.drop_traffic()


def disconnect_subscribers(cell: Cell) -> AbstractContextManager[None]:
    return repeat_action(partial(cell.proxy.close_connections, only_subscribed=True))


@contextmanager
def repeat_action(action: Callable[[], object]) -> Iterator[None]:
    stop_event = threading.Event()

    def run_loop() -> None:
        while not stop_event.wait(0.04):
            action()

    action()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(run_loop)
        try:
            yield
        finally:
            stop_event.set()
        future.result()


PROCESS_FAULTS = {
    "holder killed": partial(kill_worker, FREEZE_HOLDER),
    "waiter killed": partial(kill_worker, FREEZE_WAITER),
    "holder frozen": partial(freeze_worker, FREEZE_HOLDER),
    "waiter frozen": partial(freeze_worker, FREEZE_WAITER),
}
REDIS_FAULTS: dict[str, Callable[[Cell], AbstractContextManager[None]]] = {
    "Redis restarted empty": restart_redis,
    "Redis flushed": flush_redis,
    "Redis paused": pause_redis,
    "Redis out of memory": exhaust_memory,
    "Redis evicting": force_eviction,
    "Redis failed over": promote_replica,
    "replies dropped": drop_replies,
    "replies delayed": delay_replies,
    "network black hole": drop_traffic,
    "subscription cut": disconnect_subscribers,
}
FAULT_NAMES = [*PROCESS_FAULTS, *REDIS_FAULTS]


@dataclass(frozen=True)
class Step:
    """A single fault, or a process fault combined with a Redis fault."""

    faults: tuple[str, ...]
    seconds: float
    worker_index: int

    def inject_fault(self, fault: str, cell: Cell) -> AbstractContextManager[None]:
        if fault in PROCESS_FAULTS:
            return PROCESS_FAULTS[fault](cell, self.worker_index)
        return REDIS_FAULTS[fault](cell)


def generate_steps(seed: int) -> Iterator[Step]:
    """Yield steps indefinitely, in rounds that contain every fault, shuffled by `seed`."""
    rng = random.Random(seed)
    while True:
        steps: list[tuple[str, ...]] = [(name,) for name in FAULT_NAMES]
        steps += zip(
            PROCESS_FAULTS, rng.sample(list(REDIS_FAULTS), len(PROCESS_FAULTS)), strict=True
        )
        rng.shuffle(steps)
        for faults in steps:
            # A kill is instantaneous, so any duration would be subtracted from the measured
            # recovery time.
            has_duration = any("killed" not in fault for fault in faults)
            yield Step(faults, rng.choice(DURATIONS) * has_duration, rng.randrange(WORKER_COUNT))


def plan_steps(fault_count: int, seed: int) -> list[Step]:
    """Return the first steps for `seed` that contain at least `fault_count` faults."""
    steps, selected = generate_steps(seed), []
    while fault_count > 0:
        selected.append(next(steps))
        fault_count -= len(selected[-1].faults)
    return selected
