"""Enqueues a task with its claim, either immediately or through the outbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import partial
from typing import Any

from django.tasks import Task, TaskResult, TaskResultStatus
from django.tasks.backends.immediate import ImmediateBackend
from django.tasks.exceptions import TaskResultDoesNotExist
from django.utils import timezone
from django.utils.json import normalize_json
from django.utils.module_loading import import_string

from distlock._tasks.claims import ExistingClaim
from distlock._tasks.outbox import table
from distlock._tasks.outbox.commit import call_on_commit, select_alias, store_message
from distlock._tasks.unique import ClaimRequest, Headers

from . import _database
from ._messages import Message, get_definition, has_workers
from ._results import follow_result

type AnyTask = Task[Any, Any]
type AnyResult = TaskResult[Any, Any]


def enqueue_task(
    task: AnyTask,
    args: Sequence[object],
    kwargs: Mapping[str, object],
    claim_name: str | None = None,
) -> AnyResult:
    """Enqueue `task` and return its result. For a duplicate, return the pending task's result."""
    backend, policy = task.get_backend(), get_definition(task).policy
    message = Message.parse(args, kwargs)
    message.headers = None  # `kwargs` may contain the headers of an earlier message
    results: list[AnyResult] = []

    def publish_message(task_id: str, headers: Headers) -> str:
        results.append(follow_result(backend.enqueue(task, *message.build_arguments(headers))))
        return results[-1].id

    def is_pending(existing: ExistingClaim) -> bool:
        try:
            results.append(follow_result(backend.get_result(existing.task_id)))
        except TaskResultDoesNotExist:  # purged, rolled back, or not yet committed
            return False
        except NotImplementedError:
            results.append(_create_pending_result(task, existing.task_id, message))
            return existing.status == "trusted"
        return not results[-1].is_finished

    if policy.unique and not isinstance(backend, ImmediateBackend):
        name = claim_name or policy.get_claim_name(message.args, message.kwargs)
        due_in = max(0, (task.run_after - timezone.now()).total_seconds()) if task.run_after else 0
        request = ClaimRequest(name, policy.name, due_in, due_in + policy.unique_ttl, False)
        request.publish_message(publish_message, "", is_pending=is_pending)
    else:
        publish_message("", {})
    return results[-1]


def _create_pending_result(task: AnyTask, task_id: str, message: Message) -> AnyResult:
    args, kwargs = message.build_arguments({})
    return TaskResult(
        task=task,
        id=task_id,
        status=TaskResultStatus.READY,
        enqueued_at=None,
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=args,
        kwargs=kwargs,
        backend=task.backend,
        errors=[],
        worker_ids=[],
    )


def enqueue_on_commit(task: AnyTask, args: Sequence[object], kwargs: Mapping[str, object]) -> None:
    backend, policy, alias = task.get_backend(), get_definition(task).policy, select_alias(None)
    # Validates the arguments before the commit, and copies them.
    args, kwargs = json.loads(json.dumps(normalize_json([args, kwargs])))
    if not has_workers(backend):
        call_on_commit(alias, partial(enqueue_task, task, args, kwargs))
        return
    # Enqueue in the transaction only if no claim is needed, and a run before the release defers.
    if _database.get_alias(backend) == alias and not policy.unique and policy.on_busy == "defer":
        enqueue_task(task, args, kwargs)
        return
    payload = {
        "task": task.module_path,
        "args": args,
        "kwargs": kwargs,
        "priority": task.priority,
        "queue_name": task.queue_name,
        "run_after": task.run_after and task.run_after.isoformat(),
        "claim": policy.unique and policy.get_claim_name(args, kwargs),
    }
    message = table.Message(policy.name, "", json.dumps(payload).encode())
    store_message(alias, BackendBroker(task.backend), message)


class BackendBroker:
    """Publishes the outbox's messages to the backend `alias` of the `TASKS` setting."""

    def __init__(self, alias: str) -> None:
        self._alias, self.destination = alias, f"tasks:{alias}"

    def publish(self, payload: bytes, timeout: float) -> None:
        """Enqueue the task in `payload`. `timeout` is unused: the backend has its own timeouts."""
        fields = json.loads(payload)
        task = import_string(fields["task"]).using(
            backend=self._alias,
            priority=fields["priority"],
            queue_name=fields["queue_name"],
            run_after=fields["run_after"] and datetime.fromisoformat(fields["run_after"]),
        )
        enqueue_task(task, fields["args"], fields["kwargs"], fields["claim"])
