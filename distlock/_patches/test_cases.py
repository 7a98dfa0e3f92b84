"""Runs a callback after each test, for which Django has no signal. Imported only in test runs."""

import math
from collections.abc import Callable
from functools import cache
from unittest import TestCase, TestResult

from django.test import SimpleTestCase

from distlock._redis.clock import monotonic


@cache
def install(after_test: Callable[[float], None]) -> None:
    """Call `after_test` with a test's monotonic start time, after the test's own cleanups."""
    # The process's first lock calls `install`, so the running test needs no start time.
    started_at = -math.inf
    run, do_cleanups = SimpleTestCase.run, SimpleTestCase.doCleanups

    def run_test(self: TestCase, result: TestResult | None = None) -> TestResult | None:
        nonlocal started_at
        started_at = monotonic()
        return run(self, result)

    def run_cleanups(self: TestCase) -> None:
        try:
            return do_cleanups(self)
        finally:
            after_test(started_at)

    SimpleTestCase.run = run_test  # type: ignore[method-assign]
    SimpleTestCase.doCleanups = run_cleanups  # type: ignore[method-assign]
