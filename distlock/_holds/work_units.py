"""Labels holds with the running request or Celery task, and aborts the holds that either leaks."""

import atexit
import math
import sys
import threading
from contextvars import ContextVar
from typing import TYPE_CHECKING, Protocol

from django.core.signals import request_finished, request_started
from django.http import HttpRequest

from distlock._conf.process import detect_fork, get_running_runtime
from distlock._core.attempts import HELD
from distlock._logging import logger
from distlock._redis.clock import monotonic

from . import scope
from .grant import owned_grants

if TYPE_CHECKING:
    from distlock._db.commits import Commits

MAX_LABEL = 200

#: The running views and tasks, innermost last. A task may run inside a request or another task.
labels: ContextVar[tuple[str, ...]] = ContextVar("distlock_labels", default=("",))
#: The `Commits` of the running request or task, or `None` outside `track_commits()`.
commits: ContextVar[Commits | None] = ContextVar("distlock_commits", default=None)
#: The running request, from which a run record takes its user.
current_request: ContextVar[HttpRequest | None] = ContextVar("distlock_request", default=None)
_started_at: ContextVar[float] = ContextVar("distlock_work_started_at", default=math.inf)


class _Task(Protocol):
    name: str


def install() -> None:
    request_started.connect(_start_unit, weak=False)
    request_finished.connect(_finish_unit, weak=False)
    if sys.modules.get("celery"):
        from celery.signals import task_postrun, task_prerun

        task_prerun.connect(_start_unit)
        task_postrun.connect(_finish_unit)


def _start_unit(task: _Task | None = None, **kwargs: object) -> None:
    detect_fork()
    _started_at.set(monotonic())
    if task:
        labels.set((*labels.get(), task.name))
    elif commits.get():  # an interrupt prevented the previous request from resetting `commits`
        commits.set(None)


def _finish_unit(**kwargs: object) -> None:
    """Abort the holds whose `Hold` was dropped, as by an exception before `release()`.

    Otherwise this thread would keep such a hold forever, and the hold would guard its next request.
    """
    started_at = _started_at.get()
    _started_at.set(math.inf)
    labels.set(labels.get()[:-1] or ("",))
    if "task" not in kwargs:
        current_request.set(None)
    for hold in reversed(scope.get_holds()) if scope.get_innermost() else ():
        if not hold.is_open or hold.handle_created_at < started_at:
            continue
        # With max_hold, the caller may intend the lock to expire.
        if hold.handle and not hold.handle() and hold.options.max_hold == math.inf:
            logger.warning("Lock %r was never released, so it ends with its work.", hold.name)
            hold.abort()


@atexit.register
def _release_at_exit() -> None:
    """Release the main thread's grants only, because a daemon thread may still be running."""
    if runtime := get_running_runtime():
        for grant in list(owned_grants.values()):
            if grant.phase is HELD and grant.owner() is threading.main_thread():
                grant.runtime.renewer.release_in_background(grant)
        runtime.wait_for_releases()
