"""Delivers events to Django signal receivers, whose errors must not break a lock.

Django's `asend_robust` runs receivers in a new task, which is another lock owner, and the error
handling of `send_robust` can itself raise. So this module calls the receivers directly.
"""

import threading
from collections.abc import Callable
from copy import copy
from inspect import iscoroutinefunction
from typing import Any, ClassVar

from asgiref.sync import async_to_sync, sync_to_async
from django.db import connections
from django.dispatch import Signal

from ._events import Event, Kind, Source, add_subscriber, isolate_receiver, running_receivers
from ._redis.commands import decode
from ._redis.wakeups import Wakeup

#: The maximum number of signals that a long hold queues for its release.
MAX_PENDING_SIGNALS = 100

type Arguments = dict[str, object]
type PendingSignal = tuple[LockSignal, Arguments]


class LockSignal(Signal):
    """The signal for events of `kind`. `fields` names the `Event` fields sent to receivers."""

    #: The `Lock` class, assigned by `_lock.py` to avoid a circular import.
    sender: ClassVar[type]

    def __init__(self, kind: Kind, description: str, *fields: str) -> None:
        super().__init__()
        self._kind, self._fields = kind, fields
        self.__doc__ = f"{description} Arguments: {', '.join(f'`{name}`' for name in fields)}."

    def connect(self, *args: Any, **kwargs: Any) -> None:
        add_subscriber(
            self._handle_event, self._kind
        )  # lazily, since a subscriber slows every lock
        super().connect(*args, **kwargs)

    def _handle_event(self, event: Event) -> None:
        if not self.receivers:
            return
        source = event.source
        arguments = {name: getattr(event, name) for name in self._fields}
        arguments.update(name=source.name, template=source.template, label=decode(source.label))
        if event.error and event.where != "redis":
            # Until the release, the error's traceback would keep an unreferenced hold alive.
            arguments["error"] = copy(event.error)
        if event.kind in ("lost", "session_ended"):  # these are emitted on threads that may block
            self.send_event(arguments)
        elif len(source.pending_signals) < MAX_PENDING_SIGNALS or event.kind == "released":
            source.pending_signals += ((self, arguments),)

    def send_event(self, arguments: Arguments) -> None:
        for receiver in self._get_receivers():
            with isolate_receiver(receiver):
                call = async_to_sync(receiver) if iscoroutinefunction(receiver) else receiver
                call(signal=self, sender=self.sender, **arguments)
        if threading.current_thread().name == "distlock-reporter":
            connections.close_all()  # request_finished never closes this thread's connections

    async def asend_event(self, arguments: Arguments) -> None:
        for receiver in self._get_receivers():
            with isolate_receiver(receiver):
                call = receiver if iscoroutinefunction(receiver) else sync_to_async(receiver)
                await call(signal=self, sender=self.sender, **arguments)

    def _get_receivers(self) -> list[Callable[..., Any]]:
        groups: Any = self._live_receivers(self.sender)
        running = running_receivers.get()
        return [receiver for group in groups for receiver in group if receiver not in running]


async def send_pending_signals(source: Source, wakeup_type: type[Wakeup]) -> None:
    """Send `source.pending_signals`. Receivers may block, acquire locks and run queries."""
    pending, source.pending_signals = source.pending_signals, ()
    for signal, arguments in pending:
        if wakeup_type.blocking:
            signal.send_event(arguments)
        else:
            await signal.asend_event(arguments)
