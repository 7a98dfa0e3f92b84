"""`locked_task`: builds a task's policy, and wraps its function."""

import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, Concatenate, Literal, Protocol, overload

from asgiref.sync import async_to_sync
from django.tasks import TaskContext, task
from django.tasks.exceptions import InvalidTask
from django.utils.json import normalize_json

from distlock._tasks.policy import ATTRIBUTES, Policy, TaskOptions, validate_option_names
from distlock._templates import NameSource, get_signature

from ._messages import Definition
from ._run import run_task
from ._task import LockedTask, convert_task


class _Decorator(Protocol):
    def __call__[**P, R](self, function: Callable[P, R], /) -> LockedTask[P, R]: ...


class _ContextDecorator(Protocol):
    def __call__[**P, R](
        self, function: Callable[Concatenate[TaskContext[Any, Any], P], R], /
    ) -> LockedTask[P, R]: ...


@overload
def locked_task[**P, R](function: Callable[P, R], /) -> LockedTask[P, R]: ...
@overload
def locked_task(*, takes_context: Literal[True], **options: object) -> _ContextDecorator: ...
@overload
def locked_task(*, takes_context: Literal[False] = False, **options: object) -> _Decorator: ...
def locked_task(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """As `django.tasks.task`, for a task that runs under a lock.

    Two runs never overlap. A task whose lock is busy is deferred. On a backend that cannot
    defer, the task waits in its worker.

    Args:
        function: A module-level function or coroutine function.
        **options: The options of `task()`, and `lock` and the `lock_*` options of
            `distlock.celery.LockedTask`. `acks_late=True` declares that a run is safe to repeat, so
            the task runs again if it loses its lock or its `db_worker` is killed.

    Raises:
        TypeError, ValueError, InvalidTask: At task definition, if an option is invalid.
    """
    if function is None:
        return partial(_create_task, **options)
    if not inspect.isfunction(function):
        raise TypeError(
            f'locked_task() decorates a function, not {function!r}. Pass a name as lock="...".'
        )
    return _create_task(function, **options)


def _create_task(
    function: Callable[..., Any],
    /,
    lock: NameSource | None = None,
    acks_late: bool = False,
    takes_context: bool = False,
    **options: Any,
) -> LockedTask[..., Any]:
    validate_option_names(options)
    lock_options = TaskOptions()
    for name in options.keys() & ATTRIBUTES:
        setattr(lock_options, name, options.pop(name))
    if takes_context and next(iter(get_signature(function).parameters), None) != "context":
        raise InvalidTask("With takes_context=True, the first parameter must be named 'context'.")
    name = f"{function.__module__}.{function.__qualname__}"
    # `context` is not an argument of the message, so lock and claim names exclude it.
    unbound = partial(function, None) if takes_context else function
    policy = Policy(lock_options, name, unbound, lock, normalize_json)
    body = async_to_sync(function) if inspect.iscoroutinefunction(function) else function
    definition = Definition(policy, body, takes_context, acks_late)

    # Some backends call `Task.func` and not `Task.call()`, so the lock is in the function.
    @wraps(function)
    def run_locked(*args: object, **kwargs: object) -> object:
        return run_task(definition, args, kwargs)

    vars(run_locked).update(lock_definition=definition, __signature__=_WRAPPER_SIGNATURE)
    # Only the `TaskContext` identifies the message, so the wrapper always sets `takes_context`.
    return convert_task(task(run_locked, takes_context=True, **options))


_WRAPPER_SIGNATURE = inspect.signature(lambda context, *args, **kwargs: None)
