"""The outbox stores a canvas as one task, `send_canvas`, which sends the canvas from a worker.

Sending a group or a chord needs the result backend, so a canvas cannot be recorded directly.
"""

import time
from collections.abc import Iterator
from copy import deepcopy
from typing import Any
from uuid import uuid4

from celery import Celery, Task, shared_task
from celery.canvas import Signature, chunks, maybe_signature
from kombu.exceptions import EncodeError

from distlock._interrupts import is_interrupt
from distlock._logging import logger
from distlock._tasks.outbox.broker import describe_error

TASK_NAME = "distlock.send_canvas"
RETRY_INTERVAL = 2

_COMPOSITES = ("chain", "group", "chord")
#: The options of a canvas's first task that determine its route and encoding.
_TRANSPORT_OPTIONS = ("queue", "exchange", "routing_key", "priority", "serializer", "compression")


@shared_task(
    name=TASK_NAME, bind=True, ignore_result=True, acks_late=True, reject_on_worker_lost=True
)
def send_canvas(self: Task[Any, Any], canvas: dict[str, Any]) -> None:
    while True:  # retry() would drop the task if the broker is unavailable
        try:
            self.app.signature(deepcopy(canvas)).apply_async()
            return
        except TypeError, ValueError, NotImplementedError, EncodeError:
            raise  # the canvas is not valid
        except Exception as error:
            if is_interrupt(error):
                raise
            logger.warning("A canvas could not be sent, and is retried: %s", describe_error(error))
            time.sleep(RETRY_INTERVAL)


def wrap_canvas(canvas: Signature[Any]) -> Signature[Any]:
    """Return the signature of the task that sends `canvas`, with the route of its first task."""
    app, copy = canvas.app, _copy_with_ids(canvas, canvas.app)
    first_task = next(_iterate_tasks(copy), None)
    options = {}
    # A task that this project does not define may have a worker without distlock.
    if first_task is not None and (task := app.tasks.get(first_task["task"])):
        values = {name: getattr(task, name, None) for name in _TRANSPORT_OPTIONS}
        values |= first_task.options | canvas.options
        options = {name: values[name] for name in _TRANSPORT_OPTIONS if values[name] is not None}
        options["route_name"] = first_task.task
    return app.signature(TASK_NAME, [copy], argsrepr="(...)", **options)


def _copy_with_ids(node: Any, app: Celery) -> Any:
    """Copy `node` with ids that survive a redelivery. `freeze()` would use the result backend."""
    if not isinstance(node, dict):  # the tasks of a chain or a group
        return node and [_copy_with_ids(child, app) for child in node]
    signature: Any = maybe_signature(node, app)
    copy = signature.group() if isinstance(signature, chunks) else signature.clone()
    if copy.subtask_type == "chord":
        app.backend.ensure_chords_allowed()
    if copy.subtask_type != "chain":  # a chain has the id of its last task
        copy.options.setdefault("task_id", str(uuid4()))
    if copy.subtask_type in _COMPOSITES:
        for key in copy.kwargs.keys() & {"tasks", "header", "body"}:
            copy.kwargs[key] = _copy_with_ids(copy.kwargs[key], app)
    return copy


def _iterate_tasks(node: Any) -> Iterator[Signature[Any]]:
    if node.subtask_type not in _COMPOSITES:
        yield node
        return
    tasks = node.kwargs.get("header", node.kwargs.get("tasks"))
    for child in [tasks] if isinstance(tasks, dict) else tasks:
        yield from _iterate_tasks(child)
