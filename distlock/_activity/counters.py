"""Aggregates a process's journal into rows of metrics."""

from collections import defaultdict, deque
from collections.abc import Iterator
from itertools import repeat

from distlock._conf.patterns import get_pattern
from distlock._core.journal import Incident, Journal, Subject, Wait
from distlock._redis.commands import decode

from .metrics import (
    ACQUIRED,
    BUSY,
    COUNT,
    HELD,
    LATEST,
    LOST,
    MAX_WAIT,
    WAITED,
    Metrics,
    build_histogram,
    compute_totals,
)
from .store import INCIDENTS, LABELS, NAMES, PATTERNS, SLOW_WAITS, Rows, Section

#: The maximum length in characters of each part of a row's key. Longer parts are truncated.
MAX_TEXT_LENGTH = 200


class Counters:
    def __init__(self) -> None:
        self.rows: Rows = {}

    def read_journal(self, journal: Journal, now: float) -> None:
        """Move the entries of `journal` into `rows`. Grouping the entries reduces row updates."""
        holds: dict[tuple[str, bytes, bool], list[float]] = defaultdict(list)
        for template, name, label, held_for, has_waited in _pop_entries(journal.holds):
            holds[get_pattern(name, template), label, has_waited].append(held_for)
        for (pattern, label, has_waited), durations in holds.items():
            self._add_holds(pattern, decode(label), has_waited, sorted(durations))

        waits: dict[tuple[Subject, bool], list[float]] = defaultdict(list)
        for event in _pop_entries(journal.events):
            if isinstance(event, Wait):
                waits[event.subject, event.busy].append(event.seconds)
            else:
                self._add_incident(event, int(now))
        for (subject, is_busy), durations in waits.items():
            self._add_waits(subject, is_busy, sorted(durations))

    def _add_holds(
        self, pattern: str, label: str, has_waited: bool, durations: list[float]
    ) -> None:
        metrics = {ACQUIRED: len(durations), **compute_totals(HELD, durations)}
        zero_waits = {} if has_waited else {f"{WAITED}0": len(durations)}
        self._add_row(PATTERNS, (pattern,), metrics | build_histogram(HELD, durations) | zero_waits)
        self._add_row(LABELS, (pattern, _strip_task_id(label)), metrics)

    def _add_waits(self, subject: Subject, is_busy: bool, durations: list[float]) -> None:
        pattern, name, label = subject
        metrics = {BUSY: is_busy * len(durations), **compute_totals(WAITED, durations)}
        self._add_row(PATTERNS, (pattern,), metrics | build_histogram(WAITED, durations))
        self._add_row(LABELS, (pattern, _strip_task_id(label)), metrics)
        self._add_row(NAMES, (pattern, name), metrics | {COUNT: len(durations)})

    def _add_incident(self, incident: Incident, now: int) -> None:
        (pattern, name, label), kind, detail, seconds = incident
        # Identical incidents within one minute share a row.
        key = (pattern, name, _strip_task_id(label), detail, str(now // 60))
        metrics = {MAX_WAIT: round(seconds * 1e6), LATEST: now, COUNT: 1}
        if kind == "slow":
            self._add_row(SLOW_WAITS, key, metrics)
        else:
            self._add_row(INCIDENTS, (kind, *key), metrics)
        if kind == "lost":
            self._add_row(PATTERNS, (pattern,), {LOST: 1})

    def _add_row(self, section: Section, key: tuple[str, ...], metrics: dict[str, int]) -> None:
        rows = self.rows.setdefault(section, {})
        key = tuple([t if len(t) <= MAX_TEXT_LENGTH else t[:MAX_TEXT_LENGTH] + "…" for t in key])
        rows.setdefault(key, Metrics(dict.fromkeys(section.ranked_by, 0))).add(metrics)


def _pop_entries[T](entries: deque[T]) -> Iterator[T]:
    """Pop the items that are now in `entries`. Other threads may append concurrently."""
    return map(deque.popleft, repeat(entries, len(entries)))


def _strip_task_id(label: str) -> str:
    return label.partition("[")[0]
