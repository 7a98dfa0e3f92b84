"""Stores Celery tasks in the outbox, and makes every worker dispatch the outbox."""

from collections.abc import Callable
from functools import partial
from typing import Any

from celery import Celery, bootsteps, signals
from celery.canvas import Signature
from celery.exceptions import NotRegistered
from celery.worker import WorkController
from django.apps import apps

from distlock._tasks.outbox.commit import call_on_commit, select_alias
from distlock._tasks.outbox.dispatch import dispatch_batches
from distlock._tasks.outbox.poller import Poller
from distlock._tasks.outbox.table import get_aliases

from ._broker import get_broker
from ._canvas import wrap_canvas
from ._recording import Recorder, current_recorder


def send_on_commit(signature: Signature[Any], *, using: str | None = None) -> None:
    """Store a task or a canvas in the open transaction, to be sent after the commit.

    If the broker is unavailable or this process dies, a worker sends the message. Delivery is
    at least once, and happens only if the transaction commits.

    Args:
        signature: The task signature, such as `fulfil.s(order.pk)`, or a chain, group or chord.
        using: The alias that stores the message. By default, the alias of the open transaction.

    Raises:
        ImproperlyConfigured: The `using` database has no outbox table.
    """
    if not isinstance(signature, Signature):
        raise TypeError(
            "send_on_commit() takes a signature, such as fulfil.s(order_id), not "
            f"{type(signature).__name__}."
        )
    alias = select_alias(using)
    if signature.app.conf.task_always_eager:
        call_on_commit(alias, signature.apply_async)
        return
    if signature.subtask_type:
        signature = wrap_canvas(signature)
    try:
        app, ignore_result = signature.type.app, signature.type.ignore_result
    except NotRegistered:
        app, ignore_result = signature.app.amqp.app, None  # resolves the `current_app` proxy
    recorder = Recorder(app, signature["task"])
    signature.apply_async(**recorder.redirect_options(signature.options, ignore_result))
    recorder.store_messages(alias)


def record_on_commit(
    app: Celery, task_name: str, send: Callable[[], object], using: str | None
) -> None:
    """As `send_on_commit`, for a `send` that calls `LockedTask.apply_async`."""
    alias = select_alias(using)
    if app.conf.task_always_eager:
        call_on_commit(alias, send)
        return
    with current_recorder.set(recorder := Recorder(app, task_name)):
        send()
    recorder.store_messages(alias)


class OutboxStep(bootsteps.StartStopStep):
    """Dispatches the outbox from the main process of a worker."""

    label = "distlock outbox"
    requires = ("celery.worker.components:Pool",)

    def __init__(self, parent: WorkController, **kwargs: object) -> None:
        self._pollers: list[Poller] = []

    def start(self, parent: WorkController) -> None:
        if apps.ready and apps.is_installed("distlock"):
            self._pollers = [
                Poller(alias, partial(dispatch_batches, alias, get_broker(parent.app)))
                for alias in get_aliases()
            ]
        for poller in self._pollers:
            poller.start()

    def stop(self, parent: WorkController) -> None:
        while self._pollers:
            self._pollers.pop().stop()

    terminate = stop


@signals.worker_init.connect
def _add_step(sender: WorkController, **kwargs: object) -> None:
    sender.app.steps["worker"].add(OutboxStep)
