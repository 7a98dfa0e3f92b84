"""Results that follow a deferred task, on backends where a deferral is a new message."""

import re
from dataclasses import fields
from typing import TYPE_CHECKING, Any

from asgiref.sync import sync_to_async
from django.tasks import TaskResult, TaskResultStatus

if TYPE_CHECKING:
    _Base = TaskResult[Any, Any]
else:
    _Base = TaskResult

_SUCCESSOR_PATTERN = re.compile(r"TaskDeferred: Deferred as task (\S+)\s*\Z")
_IDENTITY_FIELDS = ("task", "id", "args", "kwargs", "backend")


class TaskDeferred(Exception):
    """Raised for a deferred message, so that the backend does not report it as successful."""

    __module__ = "distlock.tasks"


def create_deferral_error(successor_id: str) -> TaskDeferred:
    """Return an error whose stored traceback links a deferred message to `successor_id`."""
    return TaskDeferred(f"Deferred as task {successor_id}")


class FollowingResult(_Base):
    """A `TaskResult` with the id of a task's first message and the state of its last message."""

    __slots__ = ()

    def refresh(self) -> None:
        _copy_state(_find_last_result(self.task.get_backend().get_result(self.id)), self)

    async def arefresh(self) -> None:
        await sync_to_async(self.refresh)()


def follow_result(result: TaskResult[Any, Any]) -> TaskResult[Any, Any]:
    """Return `result` with the state of its last message, also after each `refresh()`."""
    backend = result.task.get_backend()
    if not (backend.supports_defer and backend.supports_get_result):
        return result
    values = {field.name: getattr(result, field.name) for field in fields(TaskResult) if field.init}
    _copy_state(_find_last_result(result), following := FollowingResult(**values))
    return following


def _find_last_result(result: TaskResult[..., Any]) -> TaskResult[..., Any]:
    while result.status == TaskResultStatus.FAILED and result.errors:
        if not (match := _SUCCESSOR_PATTERN.search(result.errors[-1].traceback)):
            break
        result = result.task.get_backend().get_result(match[1])
    return result


def _copy_state(source: TaskResult[..., Any], target: TaskResult[..., Any]) -> None:
    for field in fields(TaskResult):
        if field.name not in _IDENTITY_FIELDS:
            object.__setattr__(target, field.name, getattr(source, field.name))
