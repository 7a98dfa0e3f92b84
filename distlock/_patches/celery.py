"""Changes to Celery and kombu, and uses of their undocumented interfaces.

Only `distlock.celery` imports this module, so `import distlock` does not import Celery.
"""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any

from celery import Task
from celery.app.base import pydantic_wrapper  # type: ignore[attr-defined]
from celery.app.control import Control
from celery.utils.functional import maybe_list
from celery.worker.control import Panel
from celery.worker.request import Request
from kombu.transport.virtual import Channel


def patch_revoke(callback: Callable[[Iterable[str]], None]) -> None:
    """Call `callback(task_ids)` after each revocation.

    Celery sends `task_revoked` only when a worker discards the message, which may be hours later.
    `Control.revoke` covers a caller that calls `delay()` immediately after `revoke()`. The worker's
    `revoke` command covers a caller that has not imported the tasks.
    """

    def wrap_revoke(original: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(original)
        def revoke_tasks(owner: object, /, task_id: object, *args: object, **kwargs: object) -> Any:
            reply = original(owner, task_id, *args, **kwargs)
            callback(map(str, maybe_list(task_id) or ()))
            return reply

        return revoke_tasks

    Control.revoke = wrap_revoke(Control.revoke)  # type: ignore[method-assign]
    Panel.data["revoke"] = wrap_revoke(Panel.data["revoke"])


def expose_content_type(request: Request) -> None:
    """Add `content_type` to the properties of `request`. Only AMQP brokers include it there."""
    properties = request.request_dict["properties"]
    request.request_dict["properties"] = {"content_type": request.content_type, **properties}


def clear_binding_cache(channel: Channel, queue_name: str) -> None:
    """Make the next `declare()` bind `queue_name` again. kombu has no documented reset."""
    channel.state.queue_bindings_delete(queue_name)


def create_argument_converter(
    task: Task[Any, Any], body: Callable[..., object]
) -> Callable[..., Any] | None:
    """For a `pydantic=True` task, return a function that returns the validated `(args, kwargs)`.

    Celery converts a message's dicts to models only inside `body`, after the lock is named.
    """
    if not hasattr(body, "dump_arguments"):
        return None
    get_arguments = wraps(body)(lambda *args, **kwargs: (args, kwargs))
    return pydantic_wrapper(task.app, get_arguments, task.name, strict=False)  # type: ignore[no-any-return]
