"""Converts a call of `apply_async` to an outbox message, with no network access.

Celery builds the message in the caller's context, with its routes, hooks and serializer. The
publishing process needs neither the task nor that context, and never decodes the arguments.
"""

from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any

from celery import Celery
from celery.backends.rpc import RPCBackend
from kombu import Exchange, Queue, serialization
from kombu.utils import json

from distlock._tasks.outbox.commit import store_message
from distlock._tasks.outbox.table import Message
from distlock._tasks.unique import ClaimRequest

from ._broker import get_broker


class Recorder:
    """Replaces `kombu.Producer` for the messages of `task_name`."""

    def __init__(self, app: Celery, task_name: str) -> None:
        self._app, self._broker, self.task_name = app, get_broker(app), task_name
        #: Celery uses `connection` only to translate errors.
        self.connection = self._broker.default_connection
        #: For a unique task, the claim of the message that is about to be published.
        self.claim: ClaimRequest | None = None
        #: Each message's JSON part and body. An override of `delay` may send several.
        self._messages: list[tuple[dict[str, Any], bytes]] = []
        self._reply_queues: list[Queue] = []

    def redirect_options(
        self, options: Mapping[str, Any], ignore_result: bool | None
    ) -> dict[str, Any]:
        """Return a copy of the `apply_async` `options` that uses this recorder as the producer."""
        if options.get("producer") is self:
            return dict(options)
        for name in ("producer", "connection", "publisher"):
            if options.get(name):
                raise TypeError(
                    f"The option {name!r} of {self.task_name} cannot be stored in the outbox, "
                    "which sends to the app's broker. Omit it, or use transaction.on_commit()."
                )
        ignore_result = options.get("ignore_result", ignore_result)
        if not ignore_result and isinstance(backend := self._app.backend, RPCBackend):
            self._reply_queues = [backend.binding]
        # `ignore_result=True` avoids a result backend connection. The worker reads the header.
        headers = {"ignore_result": ignore_result, **(options.get("headers") or {})}
        return {**options, "producer": self, "ignore_result": True, "headers": headers}

    def publish(self, body: object, **options: Any) -> None:
        for name in ("retry", "retry_policy", "timeout", "confirm_timeout"):
            options.pop(name, None)
        options["declare"] = [
            *map(_dump_entity, [*(options["declare"] or ()), *self._reply_queues])
        ]
        if isinstance(exchange := options["exchange"], Exchange):
            options["exchange"] = exchange.name
        if "correlation_id" not in options:  # the `task-sent` event of the previous message
            self._messages[-1][0]["event"] = {**options, "body": body}
            return
        content_type, encoding, data = serialization.dumps(body, options.pop("serializer"))
        options.update(content_type=content_type, content_encoding=encoding)
        envelope = {"task": options} | ({"unique": self.claim._asdict()} if self.claim else {})
        self._messages.append((envelope, data.encode(encoding) if isinstance(data, str) else data))

    def store_messages(self, alias: str) -> None:
        for envelope, body in self._messages:
            payload = json.dumps(envelope).encode() + b"\n" + body
            task_id = str(envelope["task"]["correlation_id"])
            store_message(alias, self._broker, Message(self.task_name, task_id, payload))


#: Set during `LockedTask.delay_on_commit()`, since `delay()` has no `producer` parameter.
current_recorder: ContextVar[Recorder | None] = ContextVar("distlock_recorder", default=None)


def _dump_entity(entity: Queue | Exchange) -> dict[str, Any]:
    """Return the full definition of `entity`, which the publishing process may not configure."""
    return {
        name: value for name, value in entity.as_dict(recurse=True).items() if value is not None
    }
