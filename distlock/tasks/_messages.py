"""Task definitions and messages. `django.tasks` lacks headers, so they go in a keyword argument."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from django.tasks import Task
from django.tasks.backends.base import BaseTaskBackend
from django.tasks.backends.dummy import DummyBackend
from django.tasks.backends.immediate import ImmediateBackend

from distlock._tasks.policy import Policy
from distlock._tasks.unique import Headers

HEADERS_ARGUMENT = "_distlock"


@dataclass(frozen=True)
class Definition:
    policy: Policy
    #: The undecorated function, callable from sync code.
    body: Callable[..., object]
    takes_context: bool
    acks_late: bool


@dataclass
class Message:
    args: Sequence[Any] | None
    kwargs: Mapping[str, Any] | None
    headers: Headers | None

    @classmethod
    def parse(cls, args: Sequence[object], kwargs: Mapping[str, Any]) -> Self:
        kwargs = dict(kwargs)
        return cls(args, kwargs, dict(kwargs.pop(HEADERS_ARGUMENT, ())))

    def build_arguments(self, new_headers: Headers) -> tuple[list[Any], dict[str, Any]]:
        """Return the `args` and `kwargs` to enqueue, with `new_headers` added to the headers."""
        kwargs = dict(self.kwargs or {})
        if headers := (self.headers or {}) | new_headers:
            kwargs[HEADERS_ARGUMENT] = headers
        return list(self.args or ()), kwargs


def get_definition(task: Task[..., Any]) -> Definition:
    """Return the `Definition` of `task`. Raise `KeyError` if `task` is not a locked task."""
    definition: Definition = vars(task.func)["lock_definition"]
    return definition


def has_workers(backend: BaseTaskBackend) -> bool:
    return not isinstance(backend, ImmediateBackend | DummyBackend)
