"""Detects whether a project's tests are running in this process."""

import os
import sys

from django.conf import settings


def is_test_run() -> bool:
    """Return whether `setup_test_environment()` has run. Django sends no signal for that call."""
    has_outbox = hasattr(sys.modules.get("django.core.mail"), "outbox")
    return has_outbox and "testserver" in settings.ALLOWED_HOSTS


def get_test_worker_name() -> str | None:
    """Return this process's worker name in a parallel test run, or `None`."""
    # Django has no public equivalent of `_worker_id`.
    worker_id = getattr(sys.modules.get("django.test.runner"), "_worker_id", 0)
    return f"worker{worker_id}" if worker_id else os.environ.get("PYTEST_XDIST_WORKER")
