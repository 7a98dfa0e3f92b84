"""Formats locks as terminal tables and as JSON."""

import json
import unicodedata
from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta

from distlock._conf.text import escape_invisible
from distlock._core.records import HolderInfo, LockInfo

_HEADINGS = ("NAME", "KIND", "WAITING", "FENCE", "HELD", "LEASE", "HOLDER")
#: The maximum padded column width, so that one long name does not widen every row.
_MAX_COLUMN_WIDTH = 60


def escape_text(text: str) -> str:
    """Escape control characters in `text`: a name from a request may contain terminal escapes."""
    return escape_invisible(text.replace("\\", "\\\\"))


def format_holder(holder: HolderInfo) -> str:
    label = f", {holder.label}" if holder.label else ""
    suffix = " (finished, kept by min_hold)" if holder.kept else ""
    return escape_text(f"pid {holder.pid} on {holder.host}{label}{suffix}")


def format_json(document: object) -> str:
    return json.dumps(document, default=datetime.isoformat, indent=2)


def format_locks(locks: Sequence[LockInfo]) -> str:
    return format_table([_HEADINGS, *(row for lock in locks for row in _iter_rows(lock))])


def format_table(rows: Sequence[Sequence[str]]) -> str:
    widths = [
        min(_MAX_COLUMN_WIDTH, max(map(_get_display_width, column)))
        for column in zip(*rows, strict=True)
    ]
    return "\n".join(
        "  ".join(
            cell + " " * (width - _get_display_width(cell))
            for cell, width in zip(row, widths, strict=True)
        ).rstrip()
        for row in rows
    )


def _iter_rows(lock: LockInfo) -> Iterator[tuple[str, ...]]:
    """Yield one row per holder of `lock`. Each row repeats the lock's columns, for grep."""
    kind = f"{len(lock.holders)} of {lock.limit}" if lock.kind == "counted" else lock.kind
    lock_columns = (escape_text(lock.name), kind, str(lock.waiters))
    for holder in lock.holders:
        times = (str(timedelta(seconds=round(s))) for s in (holder.held_for, holder.lease_left))
        yield (*lock_columns, str(holder.fence), *times, format_holder(holder))
    if not lock.holders:
        yield (*lock_columns, "-", "-", "-", "-")


def _get_display_width(text: str) -> int:
    if text.isascii():
        return len(text)
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else not unicodedata.combining(char)
        for char in text
    )
