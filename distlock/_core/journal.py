"""Buffers this process's lock events until a background thread aggregates them.

Recording an event costs one `deque.append`. Durations are seconds.
"""

from collections import deque
from typing import Literal, NamedTuple

#: Maximum length of each buffer, well above the locks acquired between two aggregations.
CAPACITY = 100_000

IncidentKind = Literal["slow", "deadlock", "lost", "takeover", "ended", "forced"]
#: A hold's template, name before `KEY_FUNCTION`, label, duration, and `has_waited` flag. Every lock
#: creates this tuple, and creating a named tuple would take five times as long.
Held = tuple[str | None, str, bytes, float, bool]


class Subject(NamedTuple):
    """The lock that a journal entry refers to, and the view or task that requested the lock."""

    pattern: str
    name: str
    label: str


class Wait(NamedTuple):
    subject: Subject
    seconds: float
    busy: bool


class Incident(NamedTuple):
    subject: Subject
    kind: IncidentKind
    #: Text for the activity report, such as the blocking holder, deadlock cycle or loss reason.
    detail: str
    seconds: float = 0


class Journal:
    def __init__(self) -> None:
        self.holds: deque[Held] = deque(maxlen=CAPACITY)
        self.events: deque[Wait | Incident] = deque(maxlen=CAPACITY)
