"""A test runner that can hold a lock during each test, and ignores `EXPECTED_FAILURES`."""

import os
from contextlib import ExitStack
from typing import Any
from unittest import TestCase, TestSuite, TextTestResult

from django.test.runner import DiscoverRunner

from distlock import Lock

from .differences import EXPECTED_FAILURES

IS_LOCKED = bool(os.environ["TEST_UNDER_LOCK"])


class LockingResult(TextTestResult):
    def startTest(self, test: TestCase) -> None:
        super().startTest(test)
        self._locks = ExitStack()
        self._locks.enter_context(Lock("django-test"))

    def stopTest(self, test: TestCase) -> None:
        self._locks.close()
        super().stopTest(test)


class Runner(DiscoverRunner):
    def get_resultclass(self) -> type[TextTestResult] | None:
        return LockingResult if IS_LOCKED else None

    def suite_result(self, suite: TestSuite, result: TextTestResult, **kwargs: Any) -> int:
        expected = set[str]().union(*EXPECTED_FAILURES.values()) if IS_LOCKED else set()
        failed = {test.id().split()[0] for test, _ in [*result.failures, *result.errors]}
        unexpected = failed - expected
        self.log(f"{len(failed) - len(unexpected)} known differences, {len(unexpected)} others")
        for name in sorted(unexpected):
            self.log(f"UNEXPECTED {name}")
        return len(unexpected)
