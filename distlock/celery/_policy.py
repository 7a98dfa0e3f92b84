"""Adapts `Policy` to a Celery task, and `TaskRun` to a Celery request."""

import inspect
from collections.abc import Mapping, Sequence
from contextvars import ContextVar
from functools import cached_property
from typing import TYPE_CHECKING, Any

from billiard.einfo import ExceptionInfo
from celery.app.task import Context
from celery.canvas import Signature
from celery.contrib.django.task import DjangoTask
from celery.exceptions import Ignore
from celery.worker.request import Request
from kombu.utils.json import JSONEncoder

from distlock._lock import get_transaction_alias
from distlock._patches.celery import create_argument_converter
from distlock._tasks.policy import Policy, TaskOptions, validate_option_names
from distlock._tasks.runs import MessageIgnored, TaskRun
from distlock._templates import NameSource, get_signature

from . import _requeue
from ._outbox import send_on_commit

if TYPE_CHECKING:
    _Base = DjangoTask[..., Any]
else:
    _Base = DjangoTask

#: The id of the running message. Detects a task's recursive call, which inherits the request.
_running_task_id: ContextVar[str | None] = ContextVar("distlock_running_task", default=None)
#: The only key in the recorded result of a replaced run. The key maps to the task id.
_REPLACED_KEY = "distlock_replaced"
#: The request attributes that refer to tasks which depend on the message.
_DEPENDENT_ATTRIBUTES = ("callbacks", "errbacks", "chain", "chord", "group")


class PolicyTask(TaskOptions, _Base):
    lock: NameSource | None = None

    @cached_property
    def _lock_policy(self) -> Policy:
        """The task's `Policy`, created on first use, after Celery applies `task_annotations`."""
        return create_policy(self)

    def on_replace(self, sig: Signature[Any]) -> Any:
        if self._lock_policy.options.atomic and not self.request.is_eager:
            raise ReplacementRequested(sig)
        return super().on_replace(sig)


def create_policy(task: PolicyTask) -> Policy:
    validate_option_names(vars(type(task)))
    name, source = str(task.name or type(task).__name__), task.lock
    # Celery stores each option as a class attribute, which binds a plain function as a method.
    if inspect.ismethod(source) and source.__self__ is task:
        first_parameter = next(iter(get_signature(source.__func__).parameters), None)
        source = source if first_parameter == "self" else source.__func__
    body = inspect.getattr_static(type(task), "run").__get__(task)  # `task.run` adds the lock
    convert_arguments = create_argument_converter(task, body)
    return Policy(task, name, body, source, convert_celery_value, convert_arguments)


def convert_celery_value(value: object) -> object:
    """Convert `value`, an errback's request or traceback or a kombu type, to JSON data."""
    if isinstance(value, Context | Request):
        return value.id
    if isinstance(value, ExceptionInfo):
        return type(value).__name__
    return JSONEncoder().default(value)


class ReplacementRequested(Ignore):
    """Raised by `replace()`, and caught inside the transaction so that the transaction commits."""

    def __init__(self, signature: Signature[Any]) -> None:
        super().__init__("Replaced by new task")
        self.signature = signature


class CeleryRun(TaskRun):
    def __init__(self, task: PolicyTask) -> None:
        self._task, request = task, task.request
        super().__init__(task._lock_policy, request.id, None if is_inline(request) else request)
        self.is_idempotent = task.acks_late
        self.has_dependents = any(map(request.get, _DEPENDENT_ATTRIBUTES))

    def execute(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if self.message:
            _requeue.restore_route(self._task.request)
        try:
            with _running_task_id.set(self.task_id if self.message else _running_task_id.get()):
                result = super().execute(args, kwargs)
        except MessageIgnored as error:
            raise Ignore(*error.args) from None
        if not (type(result) is dict and result.keys() == {_REPLACED_KEY}):
            return result
        # The replacement task inherits `task_id`, stores the result and continues the canvas.
        if result[_REPLACED_KEY] == self.task_id:
            raise Ignore("Replaced by new task")
        return None

    def call_body(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        try:
            return super().call_body(args, kwargs)
        except ReplacementRequested as replacement:
            send_on_commit(replacement.signature, using=get_transaction_alias(self.lock))
            return {_REPLACED_KEY: self.task_id}

    def requeue_message(self, delay: float) -> None:
        _requeue.requeue_message(self._task, delay)


def is_inline(request: Context) -> bool:
    """Return whether the call of `request` has no message of its own."""
    return bool(request.called_directly or request.is_eager or request.id == _running_task_id.get())
