"""Threads and asyncio tasks in several processes increment a counter by read-modify-write."""

import threading
import time
from collections import Counter
from functools import partial

from asgiref.sync import async_to_sync, sync_to_async
from django.db import transaction
from django.test import override_settings

from distlock import Lock, LockError
from scripts.lib.waiting import wait_until
from tests.support.processes import parent
from tests.support.threads import start_thread
from tests.testapp.models import Item

NAME = "counter"
KEY = b"distlock:lock:counter"
PROCESS_COUNT = 2


class Load:
    def __init__(self, spawn, overrides, options):
        self._item = Item.objects.create()
        self._start = partial(spawn, _run_workers, overrides, self._item.pk, options)
        self._processes = [self._start() for _ in range(PROCESS_COUNT)]
        self.wait_for_progress()

    def add_process(self):
        self._processes.append(self._start())

    def wait_for_progress(self):
        """Wait until every worker has completed two more increments."""
        for process in self._processes:
            process.send("progress")
        for process in self._processes:
            process.receive(60)

    def finish(self):
        """Stop the workers, assert that no update was lost, and return error counts by type."""
        self.wait_for_progress()
        for process in self._processes:
            process.send("stop")
        outcomes = sum((process.result() for process in self._processes), Counter())
        self._item.refresh_from_db()
        done_count = outcomes.pop("done")
        assert self._item.stock == done_count, (self._item.stock, done_count, outcomes)
        return dict(outcomes)


def _run_workers(overrides, pk, options):
    override_settings(**overrides).enable()
    lock, stop = Lock(NAME, **{"wait": 30, **options}), threading.Event()
    counters = {_increment: Counter(), async_to_sync(_aincrement): Counter()}

    def repeat_increment(increment, counter):
        while not stop.is_set():
            try:
                increment(lock, pk)
                counter["done"] += 1
            except LockError as error:
                counter[type(error).__name__] += 1

    def wait_for_increments(worker, counter):
        target_count = counter["done"] + 2
        # worker.result() re-raises the exception of a worker that has exited.
        wait_until(
            lambda: worker.result() if worker.done() else counter["done"] >= target_count, 50
        )

    workers = [
        start_thread(repeat_increment, increment, counter)
        for increment, counter in counters.items()
    ]
    while parent.receive(90) == "progress":
        for worker, counter in zip(workers, counters.values(), strict=True):
            wait_for_increments(worker, counter)
        parent.send()
    stop.set()
    for worker in workers:
        worker.result()
    return sum(counters.values(), Counter())


def _increment(lock, pk):
    with lock:
        _increment_stock(pk)


async def _aincrement(lock, pk):
    async with lock:
        await sync_to_async(_increment_stock)(pk)


@transaction.atomic
def _increment_stock(pk):
    item = Item.objects.get(pk=pk)
    time.sleep(0.005)
    item.stock += 1
    item.save()
