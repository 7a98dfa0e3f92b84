"""`lock_unique`: sends a message with its claim, and clears a claim that no run has cleared."""

from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cache
from typing import Any
from uuid import uuid4

from celery import Celery, Task, signals
from celery.app.task import Context
from celery.exceptions import TimeLimitExceeded, WorkerLostError
from celery.result import AsyncResult
from celery.utils.time import maybe_make_aware

from distlock._patches.celery import patch_revoke
from distlock._tasks import unique
from distlock._tasks.claims import clear_claim, mark_revoked

from ._policy import PolicyTask
from ._requeue import acquire_confirming_producer

#: With any of these options, a caller or a task depends on the message, so a duplicate is sent.
_DEPENDENT_OPTIONS = ("task_id", "link", "link_error", "chain", "chord", "group_id")


def create_claim_request(
    task: PolicyTask, name: str, options: Mapping[str, Any]
) -> unique.ClaimRequest:
    due_at = options.get("countdown") or options.get("eta") or 0
    due_in = max(0, _get_seconds_until(task.app, due_at))
    lifetime = due_in + task._lock_policy.unique_ttl
    if expires := options.get("expires", task.expires):
        lifetime = min(lifetime, _get_seconds_until(task.app, expires))
    has_dependents = any(map(options.get, _DEPENDENT_OPTIONS))
    return unique.ClaimRequest(name, task.name, due_in, lifetime, even_if_duplicate=has_dependents)


def send_unique(
    task: PolicyTask,
    apply_async: Callable[..., AsyncResult[Any]],
    options: dict[str, Any],
    claim_name: str,
    previous_token: str = "",
) -> AsyncResult[Any] | None:
    result = None

    def publish_message(task_id: str, headers: unique.Headers) -> None:
        nonlocal result
        changes = {"task_id": task_id, "headers": (options.get("headers") or {}) | headers}
        if options.get("producer") or options.get("connection"):
            result = apply_async(**options | changes)
            return
        with acquire_confirming_producer(task.app) as producer:
            result = apply_async(**options | changes | {"producer": producer})

    request = create_claim_request(task, claim_name, options)
    task_id = options["task_id"] or str(uuid4())
    if existing_id := request.publish_message(publish_message, task_id, previous_token):
        result = task.AsyncResult(existing_id)
        result.ignored = options.get("ignore_result", task.ignore_result)
    return result


@cache
def install_cleanup() -> None:
    """Connect the claim cleanup receivers. Projects without unique tasks avoid their overhead."""
    signals.task_postrun.connect(_handle_postrun)
    signals.task_revoked.connect(_handle_revoked)
    signals.task_failure.connect(_handle_failure)
    patch_revoke(unique.suppress_outage()(mark_revoked))


def _handle_postrun(sender: Task[Any, Any], **kwargs: object) -> None:
    """Clear the claim if `before_start` or another base class bypassed `LockedTask.__call__`."""
    if not sender.request.is_eager:
        unique.clear_message_claim(sender.request.headers)


def _handle_revoked(request: Context, **kwargs: object) -> None:
    unique.clear_message_claim(request.headers)


def _handle_failure(sender: PolicyTask, task_id: str, exception: object, **call: Any) -> None:
    """Clear the claim of a killed child process, but not its lock: the child may still run."""
    is_killed = isinstance(exception, WorkerLostError | TimeLimitExceeded)
    if is_killed and getattr(sender, "lock_unique", None):
        # After a time limit, `sender.request` has no headers.
        claim, policy = unique.parse_claim(sender.request.headers), sender._lock_policy
        with unique.suppress_outage():
            name = claim.name if claim else policy.get_claim_name(call["args"], call["kwargs"])
            clear_claim(name, task_id)


def _get_seconds_until(app: Celery, moment: float | str | datetime) -> float:
    if isinstance(moment, str):
        moment = datetime.fromisoformat(moment)
    if isinstance(moment, datetime):
        return float((maybe_make_aware(moment) - app.now()).total_seconds())
    return moment
