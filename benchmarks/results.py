"""Aggregates samples into medians, and compares the medians with targets."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from .definitions import BEST_PEER, BEST_REDIS_PEER, DISTLOCK, Measure, Row, Sample

_PEER_KINDS = {BEST_PEER: {"redis", "database"}, BEST_REDIS_PEER: {"redis"}}


def compute_percentile(values: Sequence[float], percent: int) -> float:
    """Return the nearest-rank percentile `percent`, which is always an element of `values`."""
    return sorted(values)[math.ceil(len(values) * percent / 100) - 1]


def compute_wait_times(start: float, end: float, acquisitions: list[list[float]]) -> list[float]:
    """Return the wait times of `acquisitions`, clipped to `start` and `end`.

    Pending acquisitions are included, so that starvation affects the result.
    """
    return [
        min(granted_at, end) - max(requested_at, start)
        for requested_at, granted_at in acquisitions
        if granted_at >= start and requested_at < end
    ]


@dataclass(frozen=True)
class Spread:
    median: float
    low: float
    high: float


@dataclass(frozen=True)
class Comparison:
    measure: Measure
    distlock_spread: Spread | None
    #: The label of the entry that distlock is compared with, or "" if there is none.
    baseline_label: str = ""
    baseline_spread: Spread | None = None
    speedup: float | None = None
    target: str = ""
    is_target_met: bool = False


@dataclass(frozen=True)
class Result:
    row: Row
    samples: Mapping[str, Sequence[Sample]]

    def get_spread(self, label: str, measure: Measure) -> Spread | None:
        values = [
            sample.metrics[measure.key]
            for sample in self.samples[label]
            if measure.key in sample.metrics
        ]
        return Spread(statistics.median(values), min(values), max(values)) if values else None

    def get_errors(self, label: str) -> list[str]:
        return [error for sample in self.samples[label] for error in sample.errors]

    def count_overlaps(self, label: str) -> int:
        return sum(sample.overlaps for sample in self.samples[label])

    def is_valid(self, label: str) -> bool:
        return not self.get_errors(label) and not self.count_overlaps(label)

    def iter_comparisons(self) -> Iterator[Comparison]:
        """Yield a comparison for each target, and for the best peer if that peer has no target."""
        for measure in self.row.measures:
            for baseline_label, factor in measure.targets.items():
                yield self._create_comparison(
                    measure, self._resolve_label(baseline_label, measure), factor
                )
            best_label = self._resolve_label(BEST_PEER, measure)
            targeted_labels = {
                self._resolve_label(baseline_label, measure) for baseline_label in measure.targets
            }
            if measure.max_value is not None or (best_label and best_label not in targeted_labels):
                yield self._create_comparison(measure, best_label, None)

    def _resolve_label(self, baseline_label: str, measure: Measure) -> str:
        if baseline_label not in _PEER_KINDS:
            return baseline_label
        medians = {
            entry.label: spread.median
            for entry in self.row.entries
            if entry.kind in _PEER_KINDS[baseline_label]
            and self.is_valid(entry.label)
            and (spread := self.get_spread(entry.label, measure))
        }
        select_best = max if measure.better == "higher" else min
        return select_best(medians, key=medians.__getitem__, default="")

    def _create_comparison(
        self, measure: Measure, baseline_label: str, factor: float | None
    ) -> Comparison:
        distlock_spread, baseline_spread = (
            self.get_spread(label, measure)
            if label in self.samples and self.is_valid(label)
            else None
            for label in (DISTLOCK, baseline_label)
        )
        speedup = None
        if (
            distlock_spread
            and baseline_spread
            and distlock_spread.median
            and baseline_spread.median
        ):
            ratio = distlock_spread.median / baseline_spread.median
            speedup = ratio if measure.better == "higher" else 1 / ratio
        target, is_target_met = "", False
        if factor is not None:
            target, is_target_met = f"{factor:g}x", speedup is not None and speedup >= factor
        elif measure.max_value is not None:
            target = f"at most {measure.max_value:g}"
            is_target_met = (
                distlock_spread is not None and distlock_spread.median <= measure.max_value
            )
        return Comparison(
            measure,
            distlock_spread,
            baseline_label,
            baseline_spread,
            speedup,
            target,
            is_target_met,
        )
