"""Computes the delay of a deferred task. All durations are in seconds."""

import random
from contextlib import suppress

from distlock._conf.process import get_process
from distlock._inspection.locks import describe_lock
from distlock._redis.commands import Script, encode, read_lua
from distlock.exceptions import LockBusy, LockError, LockUnavailable

#: Bounds of a deferral's delay. `MAX_DELAY` is far below the visibility timeout of any broker.
MIN_DELAY, MAX_DELAY = 0.02, 60.0
#: The maximum delay of a lock's only deferred task, regardless of the holder's age.
MAX_POLL_INTERVAL = 5.0
#: Bounds of the interval between the due times of consecutive deferred tasks.
MIN_SLOT_INTERVAL, MAX_SLOT_INTERVAL = 0.002, 0.1

_RESERVE_SLOT = Script(read_lua(__package__, "reserve_slot"))


def compute_delay(error: LockError, elapsed: float) -> float:
    # Bound the delay by the time `elapsed` since the first deferral: later holds may be short.
    max_delay = min(max(1.0, elapsed), MAX_DELAY)
    if isinstance(error, LockBusy) and not error.__cause__:
        with suppress(LockUnavailable):
            if delay := _reserve_slot(error.name, max_delay):
                return delay
    return max_delay * random.uniform(0.25, 1)


def _reserve_slot(name: str, max_delay: float) -> float | None:
    """Return a delay that staggers the deferred tasks of `name` at about the lock's release rate.

    Random delays would either overload the broker or keep the lock idle.
    """
    lock, runtime = describe_lock(name), get_process().runtime
    age = max((holder.held_for for holder in lock.holders), default=0)
    interval = max(MIN_SLOT_INTERVAL, min(age, MAX_SLOT_INTERVAL) / (lock.limit or 1))
    key = runtime.prefix + b":turn:" + encode(name)
    delay_ms = runtime.call(_RESERVE_SLOT(key, int(interval * 1000), int(max_delay * 1000)), name)
    return max(delay_ms / 1000, MIN_DELAY, min(age / 4, MAX_POLL_INTERVAL)) if delay_ms else None
