"""Starts a worker's threads, which dispatch the outbox and recover the rows of killed workers.

`django.tasks` has no signal for a worker's start, so the threads start with the first locked task.
Under `db_worker`, the threads start earlier, at the first database connection.
"""

import os
import threading
from collections.abc import Iterator
from functools import partial

from django.db import close_old_connections
from django.db.backends.signals import connection_created
from django.dispatch import receiver
from django.tasks import task_backends

from distlock._patches import tasks_db
from distlock._tasks.outbox.dispatch import BatchResult, dispatch_batches
from distlock._tasks.outbox.poller import Poller
from distlock._tasks.outbox.table import get_aliases

from . import _database
from ._messages import has_workers
from ._sending import BackendBroker

_start_lock = threading.Lock()
#: The pid of the process that runs the pollers. A forked child inherits no poller threads.
_started_pid: int | None = None


def get_brokers() -> list[BackendBroker]:
    return [BackendBroker(backend.alias) for backend in task_backends.all() if has_workers(backend)]


def start_pollers() -> None:
    global _started_pid
    with _start_lock:
        if _started_pid == os.getpid():
            return
        _started_pid = os.getpid()
    for alias in get_aliases():
        Poller(alias, partial(_dispatch_outbox, alias)).start()
    # Recovery has a separate thread, so that a slow broker does not delay the heartbeats.
    for alias in set(filter(None, map(_database.get_alias, task_backends.all()))):
        Poller(
            alias, _database.Recovery(alias), "The running tasks in %r cannot be checked: %s"
        ).start()


def _dispatch_outbox(alias: str) -> Iterator[BatchResult]:
    close_old_connections()  # a backend may use another alias
    for broker in get_brokers():
        yield from dispatch_batches(alias, broker)


@receiver(connection_created, dispatch_uid=__name__)
def _handle_connection(**kwargs: object) -> None:
    if _started_pid is None and tasks_db.is_worker_thread():
        start_pollers()
