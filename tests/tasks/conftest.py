"""Workers that all tests share, for each backend."""

import signal
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from uuid import uuid4

import pytest
from django.apps import apps

from scripts.lib.child import Child
from scripts.lib.waiting import wait_until
from tests.tasks.reports import get_report_client

ENVIRONMENT = {"DJANGO_SETTINGS_MODULE": "tests.tasks.worker_settings", "PYTHONUNBUFFERED": "1"}
# `scripts/matrix huey` installs Huey.
BACKENDS = ["database", "huey"] if find_spec("huey") else ["database"]


def start_worker(*arguments, ready):
    command = [sys.executable, "-m", "django", *arguments, "--skip-checks"]
    return Child(command, ready=ready, env=ENVIRONMENT, stop_signal=signal.SIGKILL)


def start_db_worker(queue="default"):
    options = ["--backend=database", f"--queue-name={queue}", "--interval=0.05"]
    return start_worker("db_worker", *options, "--no-startup-delay", ready="Starting worker")


@pytest.fixture(scope="module", params=BACKENDS)
def backend(request, django_db_setup):
    """The alias of a backend that has two workers or more."""
    with ExitStack() as workers:
        if request.param == "database":
            for _ in range(2):
                workers.enter_context(start_db_worker())
        else:
            options = ["--workers=3", "--worker-type=process", "--max-delay=0.1"]
            workers.enter_context(start_worker("run_huey", *options, ready="consumer started"))
        yield request.param


@pytest.fixture
def job():
    return Job()


@pytest.fixture
def product():
    return apps.get_model("shop", "Product").objects.create(name="Teapot", price=1, stock=10)


class Job:
    """A test's unique `key`, and the data that tasks have recorded under that key."""

    def __init__(self):
        self.key = uuid4().hex

    @property
    def runs(self):
        return len(self.read_list("pids"))

    def read_list(self, suffix):
        return [*map(int, get_report_client().lrange(f"{self.key}:{suffix}", 0, -1))]

    def wait_for_runs(self, count):
        wait_until(lambda: self.runs >= count, description=f"{count} runs")

    def open_gate(self, runs=1):
        get_report_client().rpush(f"{self.key}:gate", *["go"] * runs)


def wait_for_result(result):
    wait_until(lambda: result.refresh() or result.is_finished, 60)
    return result
