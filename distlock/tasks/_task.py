"""The class of the tasks that `locked_task` returns."""

from dataclasses import fields, replace
from datetime import datetime
from functools import cache
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Self

from asgiref.sync import sync_to_async
from django.tasks import Task, TaskResult
from django.utils.module_loading import import_string

from . import _sending
from ._results import follow_result

if TYPE_CHECKING:
    _Base = Task
else:

    class _Base(Task):
        """Makes `Task` subscriptable at run time. `Task` is generic only in django-stubs."""

        __slots__ = ()
        __class_getitem__ = classmethod(GenericAlias)


class LockedTask[**P, R](_Base[P, R]):
    """A `django.tasks.Task` that runs under a lock. `locked_task` creates the instances."""

    __slots__ = ()

    def enqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskResult[P, R]:
        """As `Task.enqueue`. With `lock_unique`, a duplicate returns the first `TaskResult`."""
        return _sending.enqueue_task(self, args, kwargs)

    async def aenqueue(self, /, *args: P.args, **kwargs: P.kwargs) -> TaskResult[P, R]:
        """As `enqueue`, for async code."""
        return await sync_to_async(_sending.enqueue_task)(self, args, kwargs)

    def enqueue_on_commit(self, /, *args: P.args, **kwargs: P.kwargs) -> None:
        """As `enqueue`, but store the task in the open transaction, and send it after the commit.

        If the backend is unavailable or this process dies, a worker enqueues the task.
        """
        _sending.enqueue_on_commit(self, args, kwargs)

    def get_result(self, result_id: str) -> TaskResult[P, R]:
        """As `Task.get_result`. A deferred task's result has the state of its last message."""
        return follow_result(super().get_result(result_id))

    async def aget_result(self, result_id: str) -> TaskResult[P, R]:
        """As `get_result`, for async code."""
        return await sync_to_async(self.get_result)(result_id)

    def __reduce__(self) -> tuple[object, ...]:
        # A class from `_create_subclass()` cannot be imported by name.
        values = _get_field_values(self)
        del values["func"]
        return _restore_task, (self.module_path, values)

    if TYPE_CHECKING:

        def using(
            self,
            *,
            priority: int | None = None,
            queue_name: str | None = None,
            run_after: datetime | None = None,
            backend: str | None = None,
        ) -> Self: ...


def convert_task(task: Task[..., Any]) -> LockedTask[..., Any]:
    """Return `task` as a `LockedTask` that is still an instance of its backend's `task_class`."""
    base: type = type(task)
    task_class = LockedTask if base is Task else _create_subclass(base)
    return task_class(**_get_field_values(task))


@cache
def _create_subclass(task_class: type) -> type[LockedTask[..., Any]]:
    return type(LockedTask.__name__, (LockedTask, task_class), {"__slots__": ()})


def _get_field_values(task: Task[..., Any]) -> dict[str, Any]:
    return {field.name: getattr(task, field.name) for field in fields(task) if field.init}


def _restore_task(module_path: str, values: dict[str, Any]) -> object:
    return replace(import_string(module_path), **values)
