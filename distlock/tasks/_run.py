"""Adapts `TaskRun` to a call of a task's function."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

from django.tasks import TaskResult
from django.tasks.backends.immediate import ImmediateBackend
from django.utils import timezone

from distlock._patches import tasks_db
from distlock._tasks import unique
from distlock._tasks.runs import MessageIgnored, RequeueError, TaskRun

from . import _database, _workers
from ._messages import Definition, Message, has_workers
from ._results import create_deferral_error

_running_id: ContextVar[str | None] = ContextVar("distlock_running_result", default=None)


def run_task(
    definition: Definition, args: Sequence[object], kwargs: Mapping[str, object]
) -> object:
    """Run the task of `definition`. `args[0]` is a `TaskContext` if a backend makes the call."""
    # Avoid isinstance(), because the django-tasks backport has its own `TaskContext` class.
    result = getattr(args[0], "task_result", None) if args else None
    context_count = int(result is not None or definition.takes_context)
    message = Message.parse(args[context_count:], kwargs)
    if result is not None and (
        result.id == _running_id.get() or result.task.module_path != definition.policy.name
    ):
        result = None  # a running task has passed its own context to a direct call
    run = DjangoRun(definition, args[:1] if definition.takes_context else (), message, result)
    try:
        with _running_id.set(run.task_id or _running_id.get()):
            return run.execute(message.args or (), message.kwargs or {})
    finally:
        unique.clear_message_claim(message.headers)


class DjangoRun(TaskRun):
    def __init__(
        self,
        definition: Definition,
        context_args: Sequence[object],
        message: Message,
        result: TaskResult[..., Any] | None,
    ) -> None:
        is_inline = result is None or isinstance(result.task.get_backend(), ImmediateBackend)
        task_id = result.id if result else None
        super().__init__(definition.policy, task_id, None if is_inline else message)
        self.is_idempotent = definition.acks_late
        self._body, self._context_args = definition.body, context_args
        self._message, self._result, self._row = message, result, tasks_db.get_row(result)
        #: The id of the new message, if a deferral has enqueued a new message.
        self._successor_id: str | None = None

    def execute(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        if self._result and has_workers(self._result.task.get_backend()):
            _workers.start_pollers()
        try:
            with _database.track_run(self._row) if self._row else nullcontext():
                return super().execute(args, kwargs)
        except MessageIgnored:
            if self._successor_id is None:
                return None
        raise create_deferral_error(self._successor_id)

    def call_body(self, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        return self._body(*self._context_args, *args, **kwargs)

    def requeue_message(self, delay: float) -> None:
        if not (self._result and (task := self._result.task).get_backend().supports_defer):
            raise RequeueError
        run_after = timezone.now() + timedelta(seconds=delay)

        def publish_message(task_id: str, headers: unique.Headers) -> str:
            args, kwargs = self._message.build_arguments(headers)
            if self._row and tasks_db.is_worker_thread():
                _database.requeue_row(self._row, args, kwargs, run_after)
                tasks_db.discard_outcome(self._row)
                return task_id
            successor = task.get_backend().enqueue(task.using(run_after=run_after), args, kwargs)
            self._successor_id = successor.id
            return successor.id

        if claim := unique.parse_claim(self._message.headers):
            lifetime = delay + self.policy.unique_ttl
            request = unique.ClaimRequest(claim.name, self.policy.name, delay, lifetime, True)
            request.publish_message(publish_message, self._result.id, claim.token)
        else:
            publish_message(self._result.id, {})
