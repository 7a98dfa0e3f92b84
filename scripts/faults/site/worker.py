"""A process whose threads increment counters until SIGTERM.

SIGUSR1 suspends the process while a lock is held, and SIGUSR2 while threads are only waiting.
"""

import itertools
import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from redis import exceptions
from redis_lock import NotAcquired

from distlock import LockError
from scripts.faults.history import Journal
from scripts.faults.site.operation import (
    Operation,
    current_operation,
    freeze_process,
    freeze_request,
)
from scripts.faults.site.routes import ROUTES

THREAD_COUNT = 3
SIGNALS = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
LOCK_ERRORS = (LockError, exceptions.LockError, NotAcquired)


class Worker:
    def __init__(self, journal_directory: Path, counter_ids: list[int]) -> None:
        self.journal = Journal(journal_directory)
        self.counter_ids = counter_ids
        self.routes = ROUTES[os.environ["CHAOS_VARIANT"]]
        self.operation_indexes = itertools.count()
        self.running: set[Operation] = set()
        self.stop_event = threading.Event()

    def run_operations(self, rng: random.Random) -> None:
        while not self.stop_event.wait(rng.uniform(0, 0.01)):
            route = rng.choice(self.routes)
            operation = Operation(
                self.journal, next(self.operation_indexes), rng.choice(self.counter_ids), rng
            )
            current_operation.set(operation)
            operation.record_event("began", f"{operation.pk} {route.__name__}")
            self.running.add(operation)
            try:
                route(operation)
                outcome = "ok"
            except LOCK_ERRORS:
                outcome = "refused"
            except Exception as error:
                traceback.print_exc()
                outcome = type(error).__name__
            self.running.remove(operation)
            operation.record_event("ended", outcome)

    def has_only_waiters(self) -> bool:
        running = list(self.running)
        return bool(running) and not any(operation.is_holding for operation in running)


def main() -> None:
    seed, journal_directory, *counter_ids = sys.argv[1:]
    worker = Worker(Path(journal_directory), list(map(int, counter_ids)))
    signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
    rngs = (random.Random(f"{seed} {index}") for index in range(THREAD_COUNT))
    threads = [threading.Thread(target=worker.run_operations, args=[rng]) for rng in rngs]
    for thread in threads:
        thread.start()
    print("ready", flush=True)
    while (signal_number := signal.sigwait(SIGNALS)) != signal.SIGTERM:
        if signal_number == signal.SIGUSR1:
            freeze_request.release()
        else:
            while not worker.has_only_waiters():
                time.sleep(0.001)
            freeze_process()
    worker.stop_event.set()
    for thread in threads:  # async_to_sync cannot start threads after the main thread exits
        thread.join()
