"""Tasks of `django.tasks` that run under a lock."""

from ._decorator import locked_task
from ._results import TaskDeferred
from ._task import LockedTask

__all__ = ["LockedTask", "TaskDeferred", "locked_task"]
