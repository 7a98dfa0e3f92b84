"""Fails if Django or unittest changes a target of `distlock._patches.test_cases`."""

import unittest

import pytest
from django.test import SimpleTestCase

from distlock._patches import test_cases
from distlock._redis.clock import monotonic


@pytest.mark.parametrize("should_fail", [False, True])
def test_callback_receives_the_start_time_after_the_cleanups(monkeypatch, should_fail):
    class ExampleTests(SimpleTestCase):
        def test_example(self):
            self.addCleanup(calls.append, "cleanup")
            calls.append(monotonic())
            self.assertFalse(should_fail)

    for name in ("run", "doCleanups"):  # restores the methods that `install` replaces
        monkeypatch.setattr(SimpleTestCase, name, getattr(SimpleTestCase, name))
    calls, result = [], unittest.TestResult()
    test_cases.install.__wrapped__(calls.append)
    installed_at = monotonic()
    ExampleTests("test_example")(result)

    ran_at, cleanup, started_at = calls
    assert cleanup == "cleanup"
    assert installed_at <= started_at <= ran_at
    assert result.wasSuccessful() != should_fail
