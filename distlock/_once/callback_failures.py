"""Marks a run record as failed if an `on_commit` callback raises before the run's callbacks finish.

Django skips all callbacks after a failed callback, so earlier callbacks of the transaction also
count. Django has no failure hook, so the entries of `connection.run_on_commit` are wrapped.
"""

from collections.abc import Callable
from functools import partial

from django.db import connections

from distlock._db.guard import get_guard

from . import run_records

#: The `(key, ran_by)` pairs of run records.
Records = set[tuple[str, str]]


class _MarkingCallback:
    def __init__(self, callback: Callable[[], object], alias: str, incomplete: Records) -> None:
        self._callback, self._alias = callback, alias
        #: The records whose callbacks have not all run. One transaction's callbacks share the set.
        self.incomplete = incomplete

    def __repr__(self) -> str:
        return repr(self._callback)

    def __call__(self) -> None:
        try:
            self._callback()
        except BaseException:
            # The lock is still held, so a waiting duplicate call reads the failure mark.
            if self.incomplete:
                run_records.add_failure_marks(self._alias, self.incomplete)
            raise


def has_non_robust_callbacks(alias: str, start_index: int) -> bool:
    """Return whether `alias` has a non-robust `on_commit` callback from `start_index` onward."""
    return not all(robust for _, _, robust in connections[alias].run_on_commit[start_index:])


def mark_on_failure(alias: str, records: Records) -> None:
    """Mark `records` as failed if an already registered callback raises."""
    connection = connections[alias]
    if (guard := get_guard(connection)) and guard.is_in_test():
        return  # nothing commits under TestCase, and tests compare the captured callbacks
    entries = connection.run_on_commit
    # Stop at the last wrapped entry, so that many records in one transaction take linear time.
    start_index, incomplete = len(entries), Records()
    for _, callback, _ in reversed(entries):
        if isinstance(callback, _MarkingCallback):
            incomplete = callback.incomplete
            break
        start_index -= 1
    incomplete |= records
    connection.on_commit(partial(incomplete.difference_update, records))
    entries[start_index:] = [
        (savepoints, callback if robust else _MarkingCallback(callback, alias, incomplete), robust)
        for savepoints, callback, robust in entries[start_index:]
    ]
