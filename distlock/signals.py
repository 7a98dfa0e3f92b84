"""Signals, sent once for each name in a lock, except on re-entry. Receiver errors are logged.

The sender is `Lock`. Every signal has the arguments `name`, `template` (the name's pattern, or
`None`) and `label` (the view or task, or ""), besides its specific arguments. Durations are
seconds.
"""

from ._dispatch import LockSignal

__all__ = [
    "lock_acquired",
    "lock_busy",
    "lock_lost",
    "lock_released",
    "lock_waited",
    "session_ended",
]

lock_acquired = LockSignal("acquired", "A name has been granted.", "fence", "waited", "holder")
lock_waited = LockSignal(
    "waited",
    "The holder has waited again, in the database. Sent at the release.",
    *("waited", "holder", "where", "ended_at"),
)
lock_released = LockSignal("released", "A name has been released.", "fence", "held_for", "lost")
lock_busy = LockSignal(
    "busy", "A wait has ended in `LockBusy`.", "error", "waited", "where", "ended_at"
)
lock_lost = LockSignal(
    "lost", "A holder has detected a loss, usually on a background thread.", "fence", "reason"
)
session_ended = LockSignal(
    "session_ended",
    "A holder has terminated a former holder's database session, on a background thread.",
    *("fence", "using", "session"),
)
