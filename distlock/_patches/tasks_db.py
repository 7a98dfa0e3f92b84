"""django-tasks-db has no hook for a worker's start, and no way to return a task to its queue."""

import sys
from traceback import walk_stack
from typing import Any

_WORKER_MODULE = "django_tasks_db.management.commands.db_worker"


def is_worker_thread() -> bool:
    """Return whether the caller runs inside the loop of `manage.py db_worker`."""
    worker_class = getattr(sys.modules.get(_WORKER_MODULE), "Worker", None)
    return worker_class is not None and any(
        frame.f_code is worker_class.run.__code__ for frame, _ in walk_stack(None)
    )


def get_row(result: object) -> Any:
    """Return the `DBTaskResult` of `result`, or `None` on another task backend."""
    return getattr(result, "db_result", None)


def discard_outcome(row: Any) -> None:
    """Prevent the worker from marking `row` as finished, after it has been returned to its queue.

    Only the `row` instance is patched. The worker then sends `task_finished` with the status READY.
    """
    row.status = "READY"
    row.set_successful = row.set_failed = lambda outcome: None
