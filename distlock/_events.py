"""Publishes lock events to their subscribers: signals, logging, statistics and OpenTelemetry.

A subscriber runs in the emitter's thread, possibly on an event loop, so it must not block.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from ._conf.patterns import get_pattern
from ._core.runtime import Runtime
from ._interrupts import is_interrupt
from .exceptions import LockBusy

if TYPE_CHECKING:
    from ._dispatch import PendingSignal

_logger = logging.getLogger("distlock")

#: Seconds after which a wait is reported as slow.
SLOW_WAIT = 1.0

type Kind = Literal[
    "acquired",
    "dequeued",  # precedes "acquired" if the caller had to wait
    "waited",  # a holder has waited in the database
    "batched",  # a caller has waited for the leader of its batch
    "busy",
    "released",
    "lost",
    "long_hold",
    "takeover",  # a waiter has found the previous holder's lease expired
    "session_ended",
    "force_released",
]
WAIT_KINDS: tuple[Kind, ...] = ("dequeued", "waited", "batched", "busy")


class Source:
    """The lock name that an event refers to, and the view or task that requested the lock."""

    fence = 0
    loss: str | None = None
    #: Whether the caller has been queued, or blocked in the database.
    has_waited = False
    #: Signals deferred until their receivers may safely block or run queries.
    pending_signals: tuple[PendingSignal, ...] = ()

    def __init__(
        self, runtime: Runtime, name: str, template: str | None = None, label: bytes = b""
    ) -> None:
        #: `given_name` is the name before `KEY_FUNCTION`.
        self.name = self.given_name = name
        self.runtime, self.template, self.label = runtime, template, label

    @property
    def pattern(self) -> str:
        return get_pattern(self.given_name, self.template)


@dataclass(slots=True)
class Event:
    """A lock event, whose fields become the public signals' arguments. Durations are seconds."""

    kind: Kind
    source: Source
    fence: int = 0
    waited: float = 0
    held_for: float = 0
    lost: bool = False
    holder: str = ""
    where: str = "redis"
    ended_at: float = 0
    error: LockBusy | None = None
    reason: str = ""
    using: str = ""
    session: int = 0

    @property
    def is_slow_wait(self) -> bool:
        return self.source.has_waited and self.waited > SLOW_WAIT


type Subscriber = Callable[[Event], None]

# Tuples, so that another thread may subscribe during `emit`.
_subscribers: dict[Kind, tuple[Subscriber, ...]] = defaultdict(tuple)


def add_subscriber(subscriber: Subscriber, *kinds: Kind) -> None:
    for kind in kinds:
        if subscriber not in _subscribers[kind]:
            _subscribers[kind] += (subscriber,)


def remove_subscriber(subscriber: Subscriber) -> None:
    for kind, subscribers in list(_subscribers.items()):
        _subscribers[kind] = tuple(other for other in subscribers if other != subscriber)


def has_subscribers(kind: Kind) -> bool:
    """Return whether `kind` has a subscriber besides the logger, or DEBUG logging is enabled."""
    return len(_subscribers[kind]) > 1 or _logger.isEnabledFor(logging.DEBUG)


def emit(event: Event) -> None:
    for subscriber in _subscribers[event.kind]:
        subscriber(event)


#: The running receivers, which are skipped so that a receiver that acquires a lock cannot recurse.
running_receivers: ContextVar[tuple[object, ...]] = ContextVar("distlock_receivers", default=())


@contextmanager
def isolate_receiver(receiver: object) -> Iterator[None]:
    """Mark `receiver` as running during the block, and log any exception except an interrupt."""
    with running_receivers.set((*running_receivers.get(), receiver)):
        try:
            yield
        except Exception as error:
            if is_interrupt(error):
                raise
            _logger.exception("The signal receiver %r failed.", receiver)
