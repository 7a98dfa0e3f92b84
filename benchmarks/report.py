"""Formats results as Markdown tables, padded for terminal output."""

from collections.abc import Sequence

from .results import Comparison, Result, Spread

START_MARKER, END_MARKER = "<!-- results -->", "<!-- end of results -->"


_HEADER = ["Measure", "distlock", "Against", "Theirs", "Times better"]


def format_summary(results: Sequence[Result]) -> str:
    """Return the comparison table of `results` for the terminal, including targets."""
    lines = [
        [
            result.row.name,
            *_format_cells(comparison),
            comparison.target,
            comparison.target and ("yes" if comparison.is_target_met else "**no**"),
        ]
        for result in results
        for comparison in result.iter_comparisons()
    ]
    return _format_table(["Row", *_HEADER, "Target", "Met"], lines)


def format_docs_table(results: Sequence[Result]) -> str:
    """Return the docs table of `results`, without repeated values, targets or column padding."""
    lines = [["Work", *_HEADER], ["---"] * (len(_HEADER) + 1)]
    for result in results:
        title, measure = f"**{result.row.name}**: {result.row.title}", None
        for comparison in result.iter_comparisons():
            cells = _format_cells(comparison)
            lines.append(
                [title, *(["", "", *cells[2:]] if comparison.measure is measure else cells)]
            )
            title, measure = "", comparison.measure
    table = "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
    invalid_entries = [
        f"{label} in `{result.row.name}`"
        for result in results
        for label in result.samples
        if not result.is_valid(label)
    ]
    invalid_list = ", ".join(invalid_entries) or "none"
    return f"{table}\n\nContenders with an error or an overlap: {invalid_list}."


def _format_cells(comparison: Comparison) -> list[str]:
    return [
        comparison.measure.title,
        _format_spread(comparison.distlock_spread),
        comparison.baseline_label,
        _format_spread(comparison.baseline_spread),
        "" if comparison.speedup is None else f"{comparison.speedup:.2f}x",
    ]


def format_details(result: Result) -> str:
    row = result.row
    header = ["", *(measure.title for measure in row.measures), "Errors", "Overlaps"]
    lines = [
        [
            label,
            *(_format_spread(result.get_spread(label, measure)) for measure in row.measures),
            str(len(result.get_errors(label))),
            str(result.count_overlaps(label)),
        ]
        for label in result.samples
    ]
    first_errors = [
        f"First error of {label}: `{errors[0]}`"
        for label in result.samples
        if (errors := result.get_errors(label))
    ]
    return "\n\n".join(
        [f"### {row.name}", f"{row.title}.", _format_table(header, lines), *first_errors]
    )


def replace_between_markers(page: str, text: str) -> str:
    before, after = page[: page.index(START_MARKER)], page[page.index(END_MARKER) :]
    return f"{before}{START_MARKER}\n\n{text}\n\n{after}"


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _format_spread(spread: Spread | None) -> str:
    if spread is None:
        return ""
    if spread.low == spread.high:
        return format_number(spread.median)
    median, low, high = map(format_number, (spread.median, spread.low, spread.high))
    return f"{median} ({low} to {high})"


def _format_table(header: list[str], lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    separator = ["-" * width for width in widths]
    return "\n".join(
        f"| {' | '.join(map(str.ljust, cells, widths, strict=True))} |"
        for cells in [header, separator, *lines]
    )
