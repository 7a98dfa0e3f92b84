"""A read-modify-write increment of a counter, which is safe only under the lock."""

import os
import random
import signal
import threading
import time
from contextvars import ContextVar
from typing import Any

from django.db import connections, transaction

from scripts.faults.history import Journal
from scripts.faults.site.models import Counter, Increment

#: Released on SIGUSR1. The lock holder that acquires this semaphore suspends the process.
freeze_request = threading.Semaphore(0)

_INCREMENT = """
    WITH proof AS (INSERT INTO site_increment (operation) VALUES (%s))
    UPDATE site_counter SET value = %s WHERE id = %s
"""


def freeze_process() -> None:
    # Signal this thread: with a process-directed SIGSTOP, the thread would briefly keep running.
    signal.pthread_kill(threading.get_ident(), signal.SIGSTOP)


class Operation:
    def __init__(self, journal: Journal, index: int, pk: int, rng: random.Random) -> None:
        self.id = f"{os.getpid()}-{journal.opened_at}-{index}"
        self.pk = pk
        self.is_holding = False
        self._journal = journal
        self._freeze_at = rng.choice(["granted", "read", "written"])
        # Occasional long holds exercise lease renewal and widen the window for faults.
        self._work_duration = rng.choices([0.001, 0.03, 0.5], weights=[1000, 20, 1])[0]

    def record_event(self, event: str, detail: object = "") -> None:
        self._journal.write(self.id, event, detail)

    def read_counter(self) -> int:
        self.reach_checkpoint("granted")
        return int(Counter.objects.values_list("value", flat=True).get(pk=self.pk))

    def write_counter(self, value: int) -> None:
        self.reach_checkpoint("read")
        time.sleep(self._work_duration)
        with transaction.atomic(savepoint=False):
            Increment.objects.create(operation=self.id)
            self.record_event("in transaction")
            Counter.objects.filter(pk=self.pk).update(value=value + 1)
            self.record_event("in transaction")
            self.reach_checkpoint("written")

    def save_counter(self, counter: Counter) -> None:
        self.reach_checkpoint("read")
        time.sleep(self._work_duration)
        counter.value += 1
        with transaction.atomic():
            counter.save()
            self.record_event("in transaction")
            Increment.objects.create(operation=self.id)
            self.reach_checkpoint("written")

    def write_in_autocommit(self, value: int) -> None:
        """Write `value + 1` to the counter and insert an `Increment` row, in one statement."""
        self.reach_checkpoint("read")
        time.sleep(self._work_duration)
        connection: Any = connections["default"]

        def run_before_send() -> None:
            del connection.validate_no_broken_transaction
            self.reach_checkpoint("written")

        # Django calls this method after distlock's checks, just before the driver sends the SQL.
        connection.validate_no_broken_transaction = run_before_send
        try:
            with connection.cursor() as cursor:
                cursor.execute(_INCREMENT, [self.id, value + 1, self.pk])
        finally:
            vars(connection).pop("validate_no_broken_transaction", None)

    def increment_counter(self) -> None:
        with transaction.atomic(savepoint=False):
            value = self.read_counter()
            self.record_event("in transaction")
            self.write_counter(value)

    def reach_checkpoint(self, point: str) -> None:
        if not self.is_holding:
            self.is_holding = True
            self.record_event("acquired")
        if point == self._freeze_at and freeze_request.acquire(blocking=False):
            freeze_process()


current_operation: ContextVar[Operation] = ContextVar("operation")
