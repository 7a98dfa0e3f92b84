"""django-tasks-db: defers a task in its own row, and recovers the rows of killed workers.

django-tasks-db leaves the row of a killed worker RUNNING forever. So each worker renews a heartbeat
key in Redis for each running locked task, and polls for RUNNING rows that have no heartbeat key.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from traceback import format_exception
from typing import Any

from django.core.exceptions import SuspiciousOperation
from django.db import router
from django.tasks import TaskResultStatus
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.exceptions import InvalidTaskBackend, TaskException
from django.utils import timezone
from django.utils.module_loading import import_string

from distlock._conf.process import get_process
from distlock._logging import logger
from distlock._redis.clock import monotonic
from distlock._redis.commands import Command, create_command
from distlock._tasks.claims import get_key
from distlock._tasks.outbox.poller import POLL_INTERVAL
from distlock._tasks.runs import LOST_HEADER, MAX_LOSSES
from distlock.exceptions import LockError

from ._messages import Message, get_definition

#: A `DBTaskResult`. django-tasks-db is optional, so its models are not imported.
type Row = Any

#: The TTL of a heartbeat key, in seconds.
HEARTBEAT_TTL = 2.5 * POLL_INTERVAL
#: Seconds without a heartbeat before a row is recovered. A Redis restart deletes all heartbeats.
RECOVERY_DELAY = 2.5 * POLL_INTERVAL

#: The heartbeat keys of this process's runs.
_running_keys: set[str] = set()


def get_alias(backend: BaseTaskBackend) -> str | None:
    """Return the database that stores the tasks of `backend`, or `None` for another backend."""
    module = sys.modules.get("django_tasks_db.backend")
    is_database_backend = module and isinstance(backend, module.DatabaseBackend)
    return router.db_for_write(_get_model()) if is_database_backend else None


def requeue_row(row: Row, args: list[Any], kwargs: dict[str, Any], run_after: datetime) -> None:
    arguments = {"args": args, "kwargs": kwargs}
    _update_row(row, status=TaskResultStatus.READY, args_kwargs=arguments, run_after=run_after)


@contextmanager
def track_run(row: Row) -> Iterator[None]:
    """Send heartbeats for `row`. A run shorter than `POLL_INTERVAL` may need no Redis request."""
    _running_keys.add(key := _get_run_key(row))
    try:
        yield
    finally:
        _running_keys.discard(key)


class Recovery:
    """Sends this process's heartbeats, and recovers the rows in `alias` without a heartbeat."""

    def __init__(self, alias: str) -> None:
        self._alias = alias
        #: When each run was first seen with no heartbeat, in consecutive polls.
        self._missing_since: dict[str, float] = {}

    def __call__(self) -> Iterator[Row]:
        previous, self._missing_since = self._missing_since, {}  # an error resets the timers
        runtime, ttl = get_process().runtime, int(HEARTBEAT_TTL * 1000)
        runtime.call_all([_create_command("SET", key, "", "PX", ttl) for key in [*_running_keys]])
        running = _get_model().objects.using(self._alias).filter(status=TaskResultStatus.RUNNING)
        rows = {_get_run_key(row): row for row in running.order_by() if _is_locked_task(row)}
        replies = runtime.call_all([_create_command("EXISTS", key) for key in rows])
        for (key, row), is_alive in zip(rows.items(), replies, strict=True):
            if not is_alive:
                since = self._missing_since[key] = previous.get(key, monotonic())
                if monotonic() - since >= RECOVERY_DELAY:
                    _recover_row(row)
                    yield row


def _recover_row(row: Row) -> None:
    """Requeue `row` if its task is safe to repeat. Otherwise, mark `row` as failed."""
    definition = get_definition(row.task)
    message = Message.parse(row.args_kwargs["args"], row.args_kwargs["kwargs"])
    loss_count = (message.headers or {}).get(LOST_HEADER, 0) + 1
    label = f"{row.task_path}[{row.pk}]"
    if not (definition.acks_late or definition.policy.once):
        reason = "Only a task with lock_once=True or acks_late=True runs again."
    elif loss_count > MAX_LOSSES:
        reason = f"It has been interrupted {loss_count} times."
    else:
        logger.warning("The worker of task %s has stopped responding, so it runs again.", label)
        requeue_row(row, *message.build_arguments({LOST_HEADER: loss_count}), timezone.now())
        return
    error = LockError(f"The worker of task {label} has stopped responding. {reason}")
    logger.error("%s", error)
    _update_row(
        row,
        status=TaskResultStatus.FAILED,
        finished_at=timezone.now(),
        exception_class_path=f"{LockError.__module__}.{LockError.__qualname__}",
        traceback="".join(format_exception(error)),
    )


def _update_row(row: Row, **values: object) -> None:
    """Write `values` to `row`, unless its run has ended or another worker has recovered `row`."""
    rows = type(row).objects.filter(pk=row.pk, status=TaskResultStatus.RUNNING)
    rows.filter(worker_ids=row.worker_ids).update(**values)


def _is_locked_task(row: Row) -> bool:
    # The row may belong to another release, or to a backend that this process does not have.
    with suppress(KeyError, ImportError, SuspiciousOperation, TaskException, InvalidTaskBackend):
        return bool(get_definition(row.task))
    return False


def _get_run_key(row: Row) -> str:
    return f"{row.pk}:{len(row.worker_ids)}"


def _create_command(name: str, run_key: str, *args: object) -> Command:
    key = get_key("running", run_key)
    return create_command(name, key, *args, key=key)


def _get_model() -> Any:
    return import_string("django_tasks_db.models.DBTaskResult")
