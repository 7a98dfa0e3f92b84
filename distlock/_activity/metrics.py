"""The metrics in one row of statistics. Rows from any process or interval can be merged.

A metric's name is one letter. Merging takes the maximum of uppercase metrics, and sums the others.
Durations are microseconds. `w<index>` and `h<index>` count the waits and holds in a histogram bin.
"""

from bisect import bisect_left, bisect_right
from typing import NamedTuple, Self

WAITED, HELD, MAX_WAIT, MAX_HOLD = "w", "h", "W", "H"
ACQUIRED, BUSY, LOST, COUNT, LATEST = "a", "b", "l", "c", "T"
_DURATIONS = {"waited": WAITED, "longest_wait": MAX_WAIT, "held": HELD, "longest_hold": MAX_HOLD}
_COUNTS = {"busy": BUSY, "acquired": ACQUIRED, "lost": LOST, "waits": COUNT}

#: Upper bounds of the bins, in seconds: zero, then 0.1 ms to one day, by a factor of 1.4.
_BINS = (0.0, *(0.0001 * 2 ** (step / 2) for step in range(60)), float("inf"))


class Percentiles(NamedTuple):
    """Duration percentiles in seconds. `p50`, `p95` and `p99` are estimated from the histogram."""

    p50: float
    p95: float
    p99: float
    max: float


class Metrics(dict[str, int]):
    def __missing__(self, name: str) -> int:
        return 0

    @classmethod
    def unpack(cls, packed: bytes) -> Self:
        tokens = packed.decode().split()
        return cls(zip(tokens[::2], map(int, tokens[1::2]), strict=True))

    def pack(self) -> str:
        return " ".join([f"{name} {value}" for name, value in self.items()])

    def add(self, other: dict[str, int]) -> None:
        for name, value in other.items():
            current = self.get(name, 0)
            self[name] = max(current, value) if name < "a" else current + value

    def get_seconds(self, name: str) -> float:
        return self[name] / 1e6

    def get_percentiles(self, kind: str) -> Percentiles | None:
        """Return percentiles for `kind` (`WAITED` or `HELD`), or `None` without samples."""
        bins = sorted((int(name[1:]), self[name]) for name in self if name[0] == kind != name)
        if not (total := sum(count for _, count in bins)):
            return None
        maximum = self.get_seconds(kind.upper())
        p50, p95, p99 = (_estimate_percentile(bins, total * q, maximum) for q in (0.5, 0.95, 0.99))
        return Percentiles(p50, p95, p99, maximum)

    def format_percentiles(self, kind: str) -> list[str]:
        return [format_duration(seconds) for seconds in self.get_percentiles(kind) or ()]

    def get_totals(self, *keys: str) -> dict[str, float]:
        """Return the totals for `keys` (default: all): `int` counts and `float` seconds."""
        seconds = {key: self.get_seconds(name) for key, name in _DURATIONS.items()}
        values = seconds | {key: self[name] for key, name in _COUNTS.items()}
        return {key: values[key] for key in keys or values}


def compute_totals(kind: str, durations: list[float]) -> dict[str, int]:
    """Return the sum and maximum of `durations` (sorted seconds), in microseconds."""
    return {kind: round(sum(durations) * 1e6), kind.upper(): round(durations[-1] * 1e6)}


def build_histogram(kind: str, durations: list[float]) -> dict[str, int]:
    counts, start = {}, 0
    while start < len(durations):
        index = bisect_left(_BINS, durations[start])
        end = bisect_right(durations, _BINS[index], start)
        counts[f"{kind}{index}"], start = end - start, end
    return counts


def format_duration(seconds: float) -> str:
    """Format `seconds` with two or three digits, and a unit that needs no translation."""
    for unit, size, limit in [("ms", 0.001, 1000), ("s", 1, 100), ("min", 60, 100)]:
        if (value := seconds / size) < limit - 0.5:
            return f"{value:.{int(0 < value < 9.95)}f} {unit}"
    return f"{seconds / 3600:.1f} h"


def _estimate_percentile(bins: list[tuple[int, int]], rank: float, maximum: float) -> float:
    for index, count in bins:
        if rank <= count:
            low, high = _BINS[max(index - 1, 0)], min(_BINS[index], maximum)
            return min(low + (high - low) * rank / count, maximum)
        rank -= count
    return maximum
