"""The Redis layout of statistics: one hash of rows per interval, at three resolutions.

Each section of a hash has a byte budget, so memory is bounded for any number of lock names.
"""

import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial
from heapq import nlargest
from typing import NamedTuple

from distlock._core.runtime import Runtime
from distlock._redis.commands import Command, Script, create_command, decode, encode, read_lua

from .metrics import ACQUIRED, COUNT, HELD, LATEST, MAX_WAIT, WAITED, Metrics

HOUR, DAY, WEEK = 3600, 86400, 7 * 86400
#: Maps each retention period to its interval length, in seconds.
STEPS = {HOUR: 120, DAY: HOUR, WEEK: 6 * HOUR}
#: The maximum rows per section in one write, which bounds how long the script blocks Redis.
MAX_ROWS = 100

#: freezegun does not patch a function that is wrapped in a `partial`.
get_wall_time: Callable[[], float] = partial(time.time)

_ADD = Script(read_lua(__package__, "activity_add"))
#: Separates the parts of a row's key. The byte 0xFF never occurs in UTF-8.
_SEPARATOR = b"\xff"


class Section(NamedTuple):
    field_prefix: bytes
    #: The section's maximum size in bytes per interval.
    budget: int
    #: The two metrics that rank the rows. Trimming keeps the rows with the highest values.
    ranked_by: tuple[str, str]


#: The totals of each name pattern, keyed by pattern.
PATTERNS = Section(b"p", 36_000, (WAITED, ACQUIRED))
#: The totals of each holder label, keyed by pattern and label.
LABELS = Section(b"v", 18_000, (HELD, WAITED))
#: The totals of each lock name, keyed by pattern and name.
NAMES = Section(b"n", 14_000, (WAITED, COUNT))
#: The slow waits, keyed by pattern, name, label, detail and minute.
SLOW_WAITS = Section(b"s", 12_000, (MAX_WAIT, LATEST))
#: The incidents other than slow waits, keyed by kind, pattern, name, label, detail and minute.
INCIDENTS = Section(b"i", 10_000, (LATEST, COUNT))

_SECTIONS = {item.field_prefix: item for item in (PATTERNS, LABELS, NAMES, SLOW_WAITS, INCIDENTS)}

Rows = dict[Section, dict[tuple[str, ...], Metrics]]


def get_key(prefix: bytes, step: int, start: int) -> bytes:
    """Return the key of the interval at `start`. The hash tag maps all keys to one cluster slot."""
    return b"%b:{activity}:%d:%d" % (prefix, step, start)


def build_write_commands(prefix: bytes, rows: Rows, now: float) -> Iterator[Command]:
    """Yield one idempotent command per resolution, which adds `rows` to the interval at `now`."""
    arguments: list[object] = []
    for section, by_key in rows.items():
        first, second = section.ranked_by
        top = nlargest(MAX_ROWS, by_key.items(), key=lambda row: (row[1][first], row[1][second]))
        for key, metrics in top:
            field = section.field_prefix + _SEPARATOR.join(map(encode, key))
            arguments += field, metrics.pack(), section.budget
    for period, step in STEPS.items():
        start = int(now // step * step)
        ttl = int((start + step + period - now) * 1000)
        yield _ADD(get_key(prefix, step, start), secrets.token_urlsafe(6), ttl, *arguments)


def read_rows(runtime: Runtime, step: int, starts: range) -> Iterator[tuple[int, Rows]]:
    """Yield the start and the rows of each interval in `starts`."""
    keys = [get_key(runtime.prefix, step, start) for start in starts]
    replies = runtime.call_all([create_command("HGETALL", key, key=key) for key in keys])
    for start, reply in zip(starts, replies, strict=True):
        rows: Rows = {section: {} for section in _SECTIONS.values()}
        for field, value in zip(reply[::2], reply[1::2], strict=True):
            if section := _SECTIONS.get(field[:1]):
                key = tuple(map(decode, field[1:].split(_SEPARATOR)))
                rows[section][key] = Metrics.unpack(value)
        yield start, rows
