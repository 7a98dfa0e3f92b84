"""Releases leaked locks after each test. pytest loads this module through an entry point."""

from collections.abc import Generator, Iterator

import pytest

from distlock._redis.clock import monotonic

from . import _isolation


@pytest.fixture(autouse=True)
def _distlock_isolation() -> Iterator[None]:
    """Release a test's leaked locks. Wider-scoped fixtures run earlier, so their locks are kept."""
    _isolation.track_records()
    started_at = monotonic()
    yield
    _isolation.release_leaked_locks(since=started_at)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call() -> Generator[None, object, object]:
    started_at = monotonic()
    try:
        return (yield)
    finally:
        _isolation.release_leaked_holds(since=started_at)
