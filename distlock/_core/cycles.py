"""Finds deadlocks in a wait-for graph, and selects their victims. This module does no I/O.

The selection is deterministic, so all processes agree on exactly one victim for each cycle.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .attempts import SHARED

#: A process id, and the serial of one of its attempts.
AttemptId = tuple[bytes, int]


class Participant(NamedTuple):
    """A holder of a lock, or a waiter in its queue."""

    id: AttemptId
    limit: int
    #: The time of the waiter's arrival or the holder's grant.
    since: int
    #: The participant's process and label, formatted as "pid host label".
    description: bytes


class LockState(NamedTuple):
    holders: Sequence[Participant]
    #: The lock's waiters, in queue order.
    waiters: Sequence[Participant]


#: Each lock name in a deadlock cycle, with its blocked holder.
Cycle = list[tuple[str, Participant]]


class Graph:
    """`locks` is keyed by name. `waits` maps a holder to the waiting attempt of the same owner."""

    def __init__(
        self, locks: Mapping[str, LockState], waits: Mapping[AttemptId, AttemptId]
    ) -> None:
        self._locks, self._waits = locks, waits
        self._arrivals = {w.id: (w.since, name) for name in locks for w in locks[name].waiters}
        # Start with all waiters blocked, and remove admissible waiters until a fixed point.
        self._blocked = set(self._arrivals)
        while (ids := {i for n in locks for i in self._get_blocked_waiters(n)}) != self._blocked:
            self._blocked = ids

    def find_cycle(self, victim: AttemptId) -> Cycle:
        """Return the cycle through `victim`, if `victim` is its most recent waiter."""
        if victim not in self._blocked:
            return []
        paths: dict[AttemptId, Cycle] = {}
        unvisited = deque([victim])
        while unvisited:
            name = self._arrivals[current := unvisited.popleft()][1]
            for holder in self._get_blocked_holders(name):
                if (waiter := self._waits[holder.id]) not in paths:
                    if (self._arrivals[waiter][0], waiter) > (self._arrivals[victim][0], victim):
                        return []
                    paths[waiter] = [*([] if current == victim else paths[current]), (name, holder)]
                    unvisited.append(waiter)
        return paths.get(victim, [])

    def _get_blocked_holders(self, name: str) -> list[Participant]:
        return [h for h in self._locks[name].holders if self._waits.get(h.id) in self._blocked]

    def _get_blocked_waiters(self, name: str) -> list[AttemptId]:
        """Return the first waiter that the blocked holders exclude, and all later waiters."""
        holders, waiters = self._get_blocked_holders(name), self._locks[name].waiters
        for index, waiter in enumerate(waiters if holders else ()):
            if not _can_admit(holders, waiter.limit):
                return [blocked.id for blocked in waiters[index:]]
        return []


def _can_admit(holders: Sequence[Participant], limit: int) -> bool:
    """Return whether a waiter with `limit` can join `holders`, as `can_admit` in state.lua does."""
    is_same_kind = min(limit, 2) == min(holders[0].limit, 2)
    return is_same_kind and (limit == SHARED or len(holders) < limit)
