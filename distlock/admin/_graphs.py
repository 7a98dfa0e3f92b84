"""Computes the SVG geometry of the bar graphs that `graph.html` renders."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from math import ceil

from django.utils.dateformat import format as format_date
from django.utils.timezone import localtime

from distlock._activity.report import Report
from distlock._activity.store import DAY, HOUR, STEPS, WEEK

#: Maps `Report.step` to the seconds between two labels on the time axis.
_TICK_INTERVALS = {STEPS[HOUR]: HOUR // 4, STEPS[DAY]: 6 * HOUR, STEPS[WEEK]: DAY}
#: The minimum bar height, as a fraction of the graph's height, so that non-zero values are visible.
_MIN_BAR_HEIGHT = 0.03


@dataclass
class Series:
    label: str
    #: The suffix of the colour class in `activity.css`.
    style: str
    #: One value per interval of the report.
    values: Sequence[float]

    def build_path(self, max_value: float) -> str:
        heights = {x: max(y / max_value, _MIN_BAR_HEIGHT) for x, y in enumerate(self.values) if y}
        return "".join(f"M{x}.1 1h.8v-{height:.3f}h-.8z" for x, height in heights.items())


@dataclass
class Graph:
    """A bar graph whose `series` share one scale, and are drawn in list order."""

    title: str
    report: Report
    series: list[Series]
    format_value: Callable[[float], str]

    def get_width(self) -> int:
        return len(self.report.starts)

    def format_max_value(self) -> str:
        return self.format_value(self._get_max_value())

    def get_bars(self) -> list[tuple[str, str]]:
        """Return the style and SVG path of each series, in a `get_width()` by 1 viewBox."""
        max_value = self._get_max_value()
        return [(series.style, series.build_path(max_value)) for series in self.series]

    def get_tooltips(self) -> list[str]:
        tooltips = []
        for index, start in enumerate(self.report.starts):
            end = _format_time(start + self.report.step, "H:i")
            lines = (f"{s.label}: {self.format_value(s.values[index])}" for s in self.series)
            tooltips.append("\n".join([f"{_format_time(start, 'D H:i')} - {end}", *lines]))
        return tooltips

    def get_ticks(self) -> list[tuple[str, str]]:
        """Return `(x, label)` for round local times, except labels that would be clipped."""
        step, first = self.report.step, self.report.starts[0]
        interval, duration = _TICK_INTERVALS[step], self.get_width() * step
        offset = int(_format_time(first + duration, "Z"))
        first_tick = ceil((first + offset) / interval) * interval - offset
        # Format the weekday at noon, because a DST change may shift midnight.
        shift, date_format = (DAY // 2, "D") if interval == DAY else (0, "H:i")
        return [
            (f"{100 * (tick - first) / duration:.1f}%", _format_time(tick + shift, date_format))
            for tick in range(first_tick, first + ceil(0.89 * duration), interval)
        ]

    def _get_max_value(self) -> float:
        return max(max(series.values) for series in self.series)


def _format_time(timestamp: int, date_format: str) -> str:
    return format_date(localtime(datetime.fromtimestamp(timestamp, UTC)), date_format)
