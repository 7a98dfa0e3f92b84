"""Plots the first measure of each row as a bar chart, with one bar per entry."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from .report import format_number
from .results import Result

MAX_COLUMNS = 3
COLOURS = {"distlock": "#0c7c59", "redis": "#8a9bb0", "database": "#c9a66b", "reference": "#d9d9d9"}


def plot_results(results: Sequence[Result], path: Path) -> None:
    column_count = min(MAX_COLUMNS, len(results))
    row_count = math.ceil(len(results) / column_count)
    figure = Figure(figsize=(5 * column_count, 2.4 * row_count), layout="constrained")
    for index, result in enumerate(results, start=1):
        _draw_panel(figure.add_subplot(row_count, column_count, index), result)
    figure.savefig(path, dpi=100)


def _draw_panel(axes: Any, result: Result) -> None:
    measure, entries = result.row.measures[0], result.row.entries
    for index, entry in enumerate(entries):
        spread = result.get_spread(entry.label, measure)
        if spread is None or not result.is_valid(entry.label):
            axes.text(0, index, " failed", va="center")
            continue
        error_bars = [[spread.median - spread.low], [spread.high - spread.median]]
        axes.barh(index, spread.median, xerr=error_bars, color=COLOURS[entry.kind])
        axes.text(spread.high, index, f" {format_number(spread.median)}", va="center")
    axes.set_yticks(range(len(entries)), [entry.label for entry in entries])
    axes.set_ylim(len(entries) - 0.4, -0.6)
    axes.margins(x=0.2)
    axes.set_title(result.row.name, loc="left", fontweight="bold")
    axes.set_xlabel(f"{measure.title} ({measure.better} is better)")
    axes.spines[["top", "right"]].set_visible(False)
