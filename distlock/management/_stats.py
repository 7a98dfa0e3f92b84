"""Formats an activity report as terminal text and as JSON."""

from dataclasses import asdict
from datetime import datetime
from typing import Any

from django.utils.timezone import localtime

from distlock._activity.metrics import ACQUIRED, BUSY, HELD, LOST, WAITED, format_duration
from distlock._activity.report import Incident, Pattern, Report

from ._display import escape_text, format_json, format_table

MAX_ROWS = 20

_PATTERN_HEADINGS = (
    "PATTERN",
    "WAITED",
    "ACQUIRED",
    "BUSY",
    "LOST",
    "WAIT p50/p95/p99/max",
    "HOLD p50/p95/p99/max",
)
_INCIDENT_HEADINGS = ("WHEN", "INCIDENT", "COUNT", "WAITED", "NAME", "VIEW OR TASK", "DETAIL")
_WAIT_KEYS = ("waited", "longest_wait", "busy")
_HOLD_KEYS = ("held", "longest_hold", "acquired")


def format_report(report: Report) -> str:
    if not (report.patterns or report.incidents):
        return f"No activity since {_format_time(report.since)}."
    parts = [f"Since {_format_time(report.since)}."]
    for headings, rows in [
        (_PATTERN_HEADINGS, [*map(_build_pattern_row, report.patterns)]),
        (_INCIDENT_HEADINGS, [*map(_build_incident_row, report.incidents)]),
    ]:
        if rows:
            hidden_count = len(rows) - MAX_ROWS
            table = format_table([headings, *rows[:MAX_ROWS]])
            footer = f"\nand {hidden_count} more, which --json shows" if hidden_count > 0 else ""
            parts.append(table + footer)
    return "\n\n".join(parts)


def serialize_report(report: Report) -> str:
    document = {
        "since": report.since,
        "patterns": [_serialize_pattern(pattern) for pattern in report.patterns],
        "incidents": [asdict(incident) for incident in report.incidents],
    }
    return format_json(document)


def _format_time(timestamp: datetime) -> str:
    return f"{localtime(timestamp):%Y-%m-%d %H:%M:%S %Z}"


def _build_pattern_row(pattern: Pattern) -> tuple[str, ...]:
    total = pattern.total
    counts = (str(total[name]) for name in (ACQUIRED, BUSY, LOST))
    percentiles = (" / ".join(total.format_percentiles(kind)) for kind in (WAITED, HELD))
    waited = format_duration(total.get_seconds(WAITED))
    return escape_text(pattern.pattern), waited, *counts, *percentiles


def _build_incident_row(incident: Incident) -> tuple[str, ...]:
    texts = (escape_text(text) or "-" for text in (incident.name, incident.label, incident.detail))
    waited = format_duration(incident.waited) if incident.waited else "-"
    return _format_time(incident.at), incident.kind, str(incident.count), waited, *texts


def _serialize_pattern(pattern: Pattern) -> dict[str, Any]:
    total = pattern.total
    wait, hold = total.get_percentiles(WAITED), total.get_percentiles(HELD)
    return {
        "pattern": pattern.pattern,
        **total.get_totals(*_WAIT_KEYS, *_HOLD_KEYS, "lost"),
        "wait": wait and wait._asdict(),
        "hold": hold and hold._asdict(),
        "names": [
            {"name": name, **metrics.get_totals("waits", *_WAIT_KEYS)}
            for name, metrics in pattern.get_top_names()
        ],
        "labels": [
            {"label": label, **metrics.get_totals(*_HOLD_KEYS, *_WAIT_KEYS)}
            for label, metrics in pattern.get_top_holders()
        ],
    }
