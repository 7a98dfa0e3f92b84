"""Descriptions of locks and holders, parsed from the values of a lock's hash (see state.lua)."""

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, Literal

from distlock._redis.clock import monotonic
from distlock._redis.commands import decode

from .attempts import EXCLUSIVE, SHARED

Kind = Literal["exclusive", "shared", "counted"]
#: A lock's name, the values of its hash, and Redis's time. Times are microseconds.
Snapshot = tuple[str, list[bytes], int]
#: Phase, start time, remaining lease, fence or position, limit, lease, and "pid host label".
_Entry = tuple[str, int, int, int, int, int, str]

_KINDS: dict[int, Kind] = {SHARED: "shared", EXCLUSIVE: "exclusive"}
_LIVE_PHASES = frozenset(b"WRHK")
_RANKS = {"H": 0, "K": 0, "R": 1, "W": 2}
#: Minimum seconds for which a hold must last to count as long.
LONG_HOLD = 60.0


# `frozen=True` would triple the cost of construction.
@dataclass(slots=True)
class HolderInfo:
    """One holder of a lock, from `list_locks`. Durations are seconds on Redis's clock.

    Attributes:
        fence: This hold's fence, which `force_release` takes.
        host, pid: The holder's process.
        label: The holder's view or task, or "".
        acquired_at, held_for: The time of the grant, and the seconds since then.
        lease, lease_left: The lease's total and remaining duration.
        kept: Whether the holder has released the lock, but `min_hold` still retains the lock.
    """

    fence: int
    host: str
    pid: int
    label: str
    acquired_at: datetime
    held_for: float
    lease: float
    lease_left: float
    kept: bool


@dataclass(slots=True)
class WaiterInfo:
    """A caller in a lock's queue: its process, label, requested `kind` and seconds `waited`."""

    host: str
    pid: int
    label: str
    kind: Kind
    waited: float


@dataclass(slots=True)
class LockInfo:
    """A lock that is held or waited for, from `list_locks`.

    Attributes:
        name: The lock's name in Redis, which includes what `KEY_FUNCTION` adds.
        holders: A `HolderInfo` for each holder, oldest first.
        waiters: The length of `queue`.
        queue: Each waiter's `host`, `pid`, `label`, `kind` and seconds `waited`, in queue order.
        kind: "exclusive", "shared" or "counted".
        limit: The maximum number of holders. `None` for a shared lock.
    """

    name: str
    holders: list[HolderInfo]
    waiters: int
    queue: list[WaiterInfo]
    kind: Kind
    limit: int | None


@dataclass(slots=True)
class Summary:
    """The fields for searching, filtering and sorting, far cheaper to build than a `LockInfo`."""

    name: str
    kind: str
    #: The arguments from which `get_details()` builds the full record.
    source: Any
    #: The holders' pids, hosts and labels.
    holders: str = ""
    #: The negated time of the oldest grant, a sort key that is constant between reads.
    seniority: float = -math.inf
    lease_left: float = 0
    waiters: int = 0
    long: bool = False
    late: bool = False

    def get_details(self) -> LockInfo:
        return parse_lock(self.name, *self.source)


def is_long(held_for: float, lease: float) -> bool:
    """Return whether `held_for` is long enough for a log warning and an admin badge."""
    return held_for > LONG_HOLD and held_for > 2 * lease


def is_late(lease_left: float, lease: float) -> bool:
    """Return whether a renewal is overdue. A live holder renews with two thirds of `lease` left."""
    return 2 * lease_left < lease


def summarize_lock(name: str, values: list[bytes], now: int) -> Summary | None:
    """Return the `Summary` of lock `name`, or `None` if `values` has no holder or waiter."""
    if not (entries := _parse_entries(values, now)):
        return None
    # Store tuples, because the garbage collector untracks tuples of immutable values.
    summary = Summary(name, _get_kind(entries[0][4]), (tuple(values), now))
    for phase, since, ttl, _, limit, lease, owner in entries:
        if phase in "WR":
            summary.waiters += 1
            continue
        if -since > summary.seniority:
            summary.kind, summary.seniority = _get_kind(limit), -since
            summary.lease_left = ttl
        summary.holders += owner + " "
        if phase == "H":
            summary.long |= is_long((now - since) / 1e6, lease / 1e6)
            summary.late |= is_late(ttl, lease)
    return summary


def _get_kind(limit: int) -> Kind:
    return _KINDS.get(limit, "counted")


def _parse_entries(values: Iterable[bytes], now: int) -> list[_Entry]:
    """Parse `values`, omitting tombstones and expired holds that no script has deleted yet."""
    entries = []
    for value in values:
        if value[0] in _LIVE_PHASES:
            phase, _, since, time, number, limit, lease, _, _, owner = decode(value).split(" ", 9)
            if (ttl := int(time) - now) > 0 or phase == "W":
                entries.append((phase, int(since), ttl, int(number), int(limit), int(lease), owner))
    return entries


def parse_lock(name: str, values: Iterable[bytes], now: int) -> LockInfo:
    holders, queue = [], []
    # Sort holders by fence, then reservations, then waiters by position.
    entries = sorted(_parse_entries(values, now), key=lambda entry: (_RANKS[entry[0]], entry[3]))
    for phase, since, ttl, fence, limit, lease, owner in entries:
        pid, host, label = owner.split(" ", 2)
        elapsed = max(now - since, 0) / 1e6
        if phase in "HK":
            times = datetime.fromtimestamp(since / 1e6, UTC), elapsed, lease / 1e6, ttl / 1e6
            holders.append(HolderInfo(fence, host, int(pid), label, *times, kept=phase == "K"))
        else:
            queue.append(WaiterInfo(host, int(pid), label, _get_kind(limit), elapsed))
    limit = entries[0][4] if entries else EXCLUSIVE
    return LockInfo(name, holders, len(queue), queue, _get_kind(limit), limit or None)


def format_holder(holder: bytes) -> str:
    """Format the "pid host label" from a script's reply. Return "" if `holder` is empty."""
    if not holder:
        return ""
    pid, host, label = decode(holder).split(" ", 2)
    return f"{label + ', ' if label else ''}pid {pid} on {host}"


class HolderHistory:
    """Caches the holders named in recent replies, since only a key's first waiter polls Redis."""

    def __init__(self) -> None:
        self._samples: deque[tuple[float, bytes, int, bytes]] = deque(maxlen=1000)

    def add(self, key: bytes, holder: bytes, held_for: int) -> None:
        self._samples.append((monotonic(), key, held_for, holder))

    def get_longest_holder(self, key: bytes, since: float) -> str:
        """Return the holder of `key` with the longest hold among samples after `since`, or ""."""
        longest = 0, b""
        if self._samples and self._samples[-1][0] >= since:
            for sampled_at, sampled_key, held_for, holder in reversed(self._samples.copy()):
                if sampled_at < since:
                    break
                if sampled_key == key:
                    longest = max(longest, (held_for, holder))
        return format_holder(longest[1])
