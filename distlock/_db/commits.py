"""Tracks whether a request has committed a write, which makes a retry of the request unsafe."""

from collections.abc import Iterator
from contextlib import contextmanager

from distlock._holds import work_units


class Commits:
    #: Whether any write has committed, and whether a write under a lock has committed.
    any = under_lock = False


current = work_units.commits


def record_write(under_lock: bool) -> None:
    if commits := current.get():
        commits.any = True
        commits.under_lock |= under_lock


@contextmanager
def track_commits() -> Iterator[Commits]:
    """Yield the `Commits` of the enclosing request or view, or else a new `Commits`."""
    with current.set(commits := current.get() or Commits()):
        yield commits
