"""Aggregates the statistics of a period, for the admin and `manage.py distlock stats`."""

from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, datetime

from distlock._conf.patterns import group_patterns
from distlock._conf.process import get_process

from . import store
from .metrics import ACQUIRED, COUNT, HELD, LATEST, MAX_WAIT, WAITED, Metrics
from .store import INCIDENTS, LABELS, NAMES, PATTERNS, SLOW_WAITS, STEPS, WEEK, Rows


@dataclass
class Pattern:
    """The merged statistics of the stored patterns that `group_patterns` maps to `key`."""

    key: str
    variants: set[str] = field(default_factory=set)
    total: Metrics = field(default_factory=Metrics)
    #: The metrics of each interval with activity, keyed by the interval's start time.
    timeline: dict[int, Metrics] = field(default_factory=lambda: defaultdict(Metrics))
    names: dict[str, Metrics] = field(default_factory=lambda: defaultdict(Metrics))
    labels: dict[str, Metrics] = field(default_factory=lambda: defaultdict(Metrics))

    @property
    def pattern(self) -> str:
        """The display name: the shortest of `variants`, preferring a `{field}` template."""
        return min(self.variants, key=lambda text: ("{" not in text, len(text), text))

    def get_top_names(self) -> list[tuple[str, Metrics]]:
        return sorted(self.names.items(), key=lambda row: (-row[1][WAITED], -row[1][COUNT]))

    def get_top_holders(self) -> list[tuple[str, Metrics]]:
        return sorted(self.labels.items(), key=lambda row: (-row[1][HELD], -row[1][WAITED]))

    def get_top_waiters(self) -> list[tuple[str, Metrics]]:
        waiters = [row for row in self.labels.items() if row[1][WAITED]]
        return sorted(waiters, key=lambda row: -row[1][WAITED])


@dataclass
class Incident:
    """A group of `count` identical incidents in one minute. `at` and `waited` are the maxima."""

    at: datetime
    kind: str
    pattern: str
    name: str
    label: str
    detail: str
    waited: float
    count: int


@dataclass
class Report:
    #: `step` is the interval length in seconds, and `starts` has each interval's start time. The
    #: last interval is incomplete.
    step: int
    starts: range
    #: The name patterns, in descending order of total wait time.
    patterns: list[Pattern]
    #: The incidents, in descending order of `Incident.at`.
    incidents: list[Incident]

    @property
    def since(self) -> datetime:
        return datetime.fromtimestamp(self.starts[0], UTC)

    def get_incidents(self, pattern: Pattern) -> list[Incident]:
        """Return the incidents of `pattern`. Forced releases have no pattern, and match by name."""
        matching = [item for item in self.incidents if item.pattern in pattern.variants]
        names = {item.name for item in matching} | pattern.names.keys()
        forced = [item for item in self.incidents if not item.pattern and item.name in names]
        return _sort_incidents(matching + forced)


def read_report(seconds: float) -> Report:
    """Return the report for the last `seconds`, extended back to an interval boundary.

    Raises:
        LockUnavailable: Redis cannot be reached.
    """
    if not 0 < seconds <= WEEK:
        raise ValueError("Activity is kept for a week, so the period must be from 1s to 7d.")
    step = next(step for period, step in STEPS.items() if seconds <= period)
    now = store.get_wall_time()
    starts = range(int((now - seconds) // step * step), int(now) + 1, step)
    intervals = list(store.read_rows(get_process().runtime, step, starts))
    patterns = _create_patterns([rows for _, rows in intervals])
    incident_metrics: dict[tuple[str, ...], Metrics] = defaultdict(Metrics)
    for start, rows in intervals:
        for (pattern,), metrics in rows[PATTERNS].items():
            patterns[pattern].total.add(metrics)
            patterns[pattern].timeline[start].add(metrics)
        for (pattern, name), metrics in rows[NAMES].items():
            patterns[pattern].names[name].add(metrics)
        for (pattern, label), metrics in rows[LABELS].items():
            patterns[pattern].labels[label].add(metrics)
        for key, metrics in rows[SLOW_WAITS].items():
            incident_metrics["slow", *key].add(metrics)
        for key, metrics in rows[INCIDENTS].items():
            incident_metrics[key].add(metrics)

    ranked = list({item.key: item for item in patterns.values() if item.timeline}.values())
    ranked.sort(key=lambda item: (-item.total[WAITED], -item.total[ACQUIRED], item.pattern))
    incidents = [_create_incident(key, metrics) for key, metrics in incident_metrics.items()]
    return Report(step, starts, ranked, _sort_incidents(incidents))


def _create_patterns(intervals: list[Rows]) -> dict[str, Pattern]:
    """Map each pattern in `intervals` to an empty `Pattern`, with one instance per group."""
    variants = {
        key[1] if section is INCIDENTS else key[0]
        for rows in intervals
        for section, metrics in rows.items()
        for key in metrics
    }
    keys = group_patterns(variants)
    groups = {key: Pattern(key) for key in keys.values()}
    for variant, key in keys.items():
        groups[key].variants.add(variant)
    return {variant: groups[key] for variant, key in keys.items()}


def _create_incident(key: tuple[str, ...], metrics: Metrics) -> Incident:
    kind, pattern, name, label, detail, _minute = key
    at, waited = datetime.fromtimestamp(metrics[LATEST], UTC), metrics.get_seconds(MAX_WAIT)
    count = 1 if kind == "forced" else metrics[COUNT]  # a retried release is recorded twice
    return Incident(at, kind, pattern, name, label, detail, waited, count)


def _sort_incidents(incidents: list[Incident]) -> list[Incident]:
    return sorted(incidents, key=lambda item: (item.at, item.waited), reverse=True)
