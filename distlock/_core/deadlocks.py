"""Detects deadlocks in the background, while an owner holds one lock and waits for another.

Redis stores each lock's holders and waiters, but not their owners. Each process publishes its
holder-to-waiter edges, and traverses the edges from its own waiters to the blocking processes.
"""

import json
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any

from distlock._redis.commands import Command, create_command, encode
from distlock._redis.threads import BatchThread
from distlock.exceptions import LockUnavailable

from .attempts import ACQUIRING, HELD, RESEND, AttemptTable
from .cycles import AttemptId, Cycle, Graph, LockState, Participant
from .records import format_holder
from .scripts import PUBLISH_WAITS

#: Seconds of waiting before the first scan, and the minimum between two scans.
SCAN_INTERVAL = 0.3
#: TTL of the published waits. Exceeds `SCAN_INTERVAL`, but soon excludes a frozen process.
WAITS_TTL_MS = 2000

#: A waiting attempt's serial and lock name, and the serials of its owner's held attempts.
_Wait = tuple[int, str, list[int]]


class DeadlockDetector:
    def __init__(
        self,
        prefix: bytes,
        process_id: bytes,
        attempts: AttemptTable,
        call_all: Callable[[Sequence[Command]], list[Any]],
    ) -> None:
        self._lock_prefix, self._waits_prefix = prefix + b":lock:", prefix + b":waits:"
        self._process_id, self._attempts, self._call_all = process_id, attempts, call_all
        self._next_scan_at = 0.0
        self._thread = BatchThread("deadlocks", self._scan_waits)
        self.close = self._thread.close

    def schedule_scan(self, now: float) -> None:
        """Queue a scan if one is due. The renewer calls this while any attempt waits."""
        if now < self._next_scan_at:
            return
        self._next_scan_at = now + SCAN_INTERVAL
        attempts, cutoff = list(self._attempts.values()), now - SCAN_INTERVAL
        waiting = {a.owner: a for a in attempts if a.phase is ACQUIRING and a.queued_at < cutoff}
        holds: dict[Hashable, list[int]] = {}
        for attempt in attempts if waiting else ():
            if attempt.phase is HELD and attempt.owner in waiting:
                holds.setdefault(attempt.owner, []).append(attempt.serial)
        if holds:
            self._thread.put([(waiting[o].serial, waiting[o].name, holds[o]) for o in holds])

    def _scan_waits(self, snapshots: list[list[_Wait]]) -> None:
        waits, key = snapshots[-1], self._waits_prefix + self._process_id
        with suppress(LockUnavailable):  # each waiter detects an outage through its own requests
            self._call_all([PUBLISH_WAITS(key, json.dumps(waits), WAITS_TTL_MS)])
            if not (cycles := self._find_cycles(waits)):
                return
            # The locks are not read atomically, so accept only a cycle that two reads agree on.
            for serial, cycle in self._find_cycles(waits).items():
                if cycles.get(serial) == cycle and (attempt := self._attempts.get(serial)):
                    attempt.cycle = tuple((name, format_holder(h.description)) for name, h in cycle)
                    attempt.notify_waiter(RESEND)

    def _find_cycles(self, waits: list[_Wait]) -> dict[int, Cycle]:
        """Return the cycles whose victim is in this process, by the victim's serial."""
        graph = self._read_graph(waits)
        return {s: cycle for s, *_ in waits if (cycle := graph.find_cycle((self._process_id, s)))}

    def _read_graph(self, local_waits: list[_Wait]) -> Graph:
        locks: dict[str, LockState] = {}
        # For each holder, the waiting attempt of the same owner, and the name that it requests.
        waits: dict[AttemptId, AttemptId] = {}
        requested: dict[AttemptId, str] = {}
        visited: set[bytes] = set()

        def add_waits(process: bytes, process_waits: Iterable[_Wait]) -> None:
            visited.add(process)
            for serial, name, held_serials in process_waits:
                for held in held_serials:
                    waits[process, held], requested[process, held] = (process, serial), name

        add_waits(self._process_id, local_waits)
        names = list({name for _, name, _ in local_waits})
        while names:
            hashes = self._run_command("HGETALL", self._lock_prefix, map(encode, names))
            locks.update(zip(names, map(_parse_lock, hashes), strict=True))
            holders = [holder.id for name in names for holder in locks[name].holders]
            processes = list({process for process, _ in holders} - visited)
            published = self._run_command("HVALS", self._waits_prefix, processes)
            for process, values in zip(processes, published, strict=True):
                add_waits(process, json.loads(values[0]) if values else ())
            names = list({requested[id_] for id_ in holders if id_ in requested} - locks.keys())
        return Graph(locks, waits)

    def _run_command(self, name: str, prefix: bytes, suffixes: Iterable[bytes]) -> list[Any]:
        return self._call_all([create_command(name, prefix + s, key=prefix + s) for s in suffixes])


def _parse_lock(fields: list[bytes]) -> LockState:
    """Parse `fields`, a lock's HGETALL reply in the format that state.lua defines."""
    entries: dict[bytes, list[tuple[int, Participant]]] = {b"H": [], b"W": []}
    for field, value in zip(fields[::2], fields[1::2], strict=True):
        if b":" in field and value[:1] in entries:
            phase, serial, since, _, number, limit, _, _, _, holder = value.split(b" ", 9)
            id_ = field.partition(b":")[0], int(serial)
            entries[phase].append((int(number), Participant(id_, int(limit), int(since), holder)))
    return LockState(*([entry for _, entry in sorted(group)] for group in entries.values()))
