"""The `distlock` logger, and its subscribers to events."""

import logging
import time

from ._events import WAIT_KINDS, Event, Kind, add_subscriber, isolate_receiver, running_receivers
from ._redis.commands import decode

logger = logging.getLogger("distlock")

#: Seconds between slow-wait warnings for a pattern, and the maximum patterns per interval.
WARNING_INTERVAL, MAX_PATTERNS = 60.0, 100

#: Maps an event kind to its log level, message, and the `Event` fields after the lock name.
_MESSAGES: dict[Kind, tuple[int, str, str]] = {
    "acquired": (logging.DEBUG, "Acquired lock %r with fence %d after %.3f s.", "fence waited"),
    "waited": (logging.DEBUG, "The holder of lock %r waited %.3f s for its %s.", "waited where"),
    "released": (logging.DEBUG, "Released lock %r after %.3f s.", "held_for"),
    "busy": (logging.INFO, "Lock %r was still busy after %.3f s.", "waited"),
    "lost": (logging.ERROR, "Lock %r was lost: %s.", "reason"),
    "long_hold": (logging.WARNING, "Lock %r has been held for %.0f s, by %r.", "held_for holder"),
    "session_ended": (
        logging.WARNING,
        "A former holder of lock %r still had a transaction open in the %r database, so its "
        "session (%d) has been ended.",
        "using session",
    ),
}

_warned_at: dict[str, float] = {}


def install() -> None:
    add_subscriber(_warn_of_slow_wait, *WAIT_KINDS)
    add_subscriber(_log_event, *_MESSAGES)


def _log_event(event: Event) -> None:
    level, message, fields = _MESSAGES[event.kind]
    if logger.isEnabledFor(level) and logger not in running_receivers.get():
        with isolate_receiver(logger):
            values = [getattr(event, name) for name in fields.split()]
            logger.log(level, message, event.source.name, *values)


def _warn_of_slow_wait(event: Event) -> None:
    if not event.is_slow_wait:
        return
    now, source = time.monotonic(), event.source
    for pattern, warned_at in list(_warned_at.items()):
        if abs(now - warned_at) >= WARNING_INTERVAL:  # a project's tests may move this clock back
            _warned_at.pop(pattern, None)
    if source.pattern not in _warned_at and len(_warned_at) < MAX_PATTERNS:
        _warned_at[source.pattern] = now
        logger.warning(
            "%s waited %.1f s for lock %r, held by %s.",
            decode(source.label) or "A caller",
            event.waited,
            source.name,
            event.holder or "someone else",
        )
