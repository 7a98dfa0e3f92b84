"""Compatibility with the processes and messages of 0.1.0 and 0.2.0, as in a rolling deploy."""

import os
import signal
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import pytest
from django.db import connection

from distlock import Lock, LockBusy
from distlock._core.presence import GRACE_PERIOD
from distlock._tasks.claims import list_claims
from distlock.models import RunRecord
from scripts.lib.child import Child
from scripts.lib.waiting import wait_until
from tests.celery import app as tasks
from tests.celery.conftest import start_worker
from tests.support.locks import acquire_once, get_queue_length, hold_in_thread
from tests.support.processes import parent
from tests.testapp.models import Item

COMMITS = {"0.1.0": "423ccfe", "0.2.0": "4e39737"}
ROOT = Path(__file__).parents[2]

SETUP_SCRIPT = """
import django, os, signal, threading
django.setup()
import distlock
from distlock import Lock
assert distlock.__file__.startswith(os.getcwd())
"""
INCREMENT_SCRIPT = """
from tests.testapp.models import Item
for _ in range(100):
    with Lock("count", wait=60, atomic=True):
        Item.objects.update(stock=Item.objects.get().stock + 1)
"""


@pytest.fixture(scope="module")
def release_options(request, tmp_path_factory):
    """The options that make a child process import a release, by default the oldest."""
    version = getattr(request, "param", "0.1.0")
    directory = tmp_path_factory.mktemp("release")
    command = ["git", "archive", COMMITS[version], "distlock", "shop"]
    archive = subprocess.run(command, cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip(f"{version} was NOT tested: this checkout lacks commit {COMMITS[version]}.")
    subprocess.run(["tar", "-x"], input=archive.stdout, cwd=directory, check=True)
    return {"cwd": directory, "env": {"PYTHONPATH": f"{directory}{os.pathsep}{ROOT}"}}


@pytest.fixture
def start_old_process(release_options):
    def start_old_process(code, ready=None):
        command = [sys.executable, "-u", "-c", SETUP_SCRIPT + code]
        return Child(command, ready=ready, stop_signal=signal.SIGKILL, **release_options)

    return start_old_process


def wait_for_success(process):
    assert process.process.wait(60) == 0, process.read_output()
    return process.read_output()


def increment_stock():
    exec(INCREMENT_SCRIPT, {"Lock": Lock})


@pytest.mark.django_db(transaction=True)
def test_old_and_new_processes_are_mutually_exclusive(start_old_process, spawn):
    Item.objects.create(stock=0)
    with (
        Lock("count") as handle,
        start_old_process(INCREMENT_SCRIPT) as first,
        start_old_process(INCREMENT_SCRIPT) as second,
    ):
        new = [spawn(increment_stock), spawn(increment_stock)]
        wait_until(lambda: get_queue_length("count") == 4)
        handle.release()
        for process, other in zip((first, second), new, strict=True):
            wait_for_success(process)
            other.result(60)
    assert Item.objects.get().stock == 400


@pytest.mark.slow
def test_killed_old_holder_keeps_full_lease(start_old_process):
    with start_old_process(
        "with Lock('job', lease=600): print('held'); signal.pause()", "held"
    ) as holder:
        holder.kill()
        with pytest.raises(LockBusy):
            acquire_once("job", wait=GRACE_PERIOD + 1)


def hold_lock():
    with Lock("job", lease=600):
        parent.send()
        parent.receive(60)


@pytest.mark.slow
def test_old_waiter_lists_new_holder_and_acquires_after_its_lease_is_shortened(
    start_old_process, spawn
):
    holder = spawn(hold_lock)
    holder.receive()
    code = "print(distlock.list_locks()[0].holders[0].pid); Lock('job', wait=60).acquire()"
    with start_old_process(code) as waiter:
        wait_until(lambda: get_queue_length("job"))
        holder.kill()
        acquire_once("job", wait=30)
        assert wait_for_success(waiter).split() == [str(holder.pid)]


@pytest.mark.parametrize("first", ["old", pytest.param("new", marks=pytest.mark.slow)])
def test_task_deferred_by_one_version_runs_on_other_version(
    start_old_process, release_options, job, first
):
    deferring_options, running_options = (
        (release_options, {}) if first == "old" else ({}, release_options)
    )
    call = f"until_finished.apply_async(({job.key!r}, 'done'), queue={job.key!r})"

    def send_task(uses_old_version):
        if not uses_old_version:
            return tasks.until_finished.apply_async((job.key, "done"), queue=job.key).id
        with start_old_process(
            f"from tests.celery.app import until_finished\nprint({call})"
        ) as sender:
            return wait_for_success(sender).strip()

    task_id = send_task(first == "old")
    with hold_in_thread(job.key), start_worker("solo", job.key, **deferring_options) as worker:
        job.wait_for_messages(3)
        worker.process.terminate()  # a warm shutdown requeues prefetched messages
        worker.process.wait(30)
    assert send_task(first != "old") == task_id
    with start_worker("solo", job.key, **running_options):
        assert tasks.app.AsyncResult(task_id).get(30) == "done"
    assert (job.runs, list_claims()) == (1, [])


DEFINE_TASKS = """
from celery import Celery
from distlock.celery import LockedTask
app = Celery(broker="memory://", set_as_current=False)
options = {"base": LockedTask, "shared": False}
def return_value(value, body=None):
    return body() if body else value
once = app.task(name="once", lock_once=True, **options)(return_value)
options |= {"lock_unique": "until_finished", "lock_unique_on": "value", "lock_on_busy": "raise"}
unique = app.task(name="unique", **options)(return_value)
"""
RUN_TASKS = """
once(7), once("7"), once("8")
print("id", unique.delay("7").id)
unique(9, lambda: unique("7", lambda: (print("held"), signal.pause())))
"""


@pytest.mark.parametrize("release_options", ["0.2.0"], indirect=True)
@pytest.mark.django_db(transaction=True)
def test_default_names_match_locks_records_and_claims_of_previous_release(start_old_process):
    exec(DEFINE_TASKS, namespace := {})
    once_task, unique_task = namespace["once"], namespace["unique"]
    with start_old_process(DEFINE_TASKS + RUN_TASKS, "held") as process:
        for value in ("7", 9, "9"):
            with pytest.raises(LockBusy):
                unique_task(value)
        assert f"id {unique_task.delay('7').id}" in process.read_output()
    assert ([once_task(7), once_task("7"), once_task("8")], RunRecord.objects.count()) == (
        [7, "7", "8"],
        3,
    )


MIGRATE_SCRIPT = """
from django.core.management import call_command
call_command("migrate", "distlock", verbosity=0)
with Lock("job", atomic=True), django.db.connection.cursor() as cursor:
    cursor.execute("SELECT 1")
"""
UPGRADE_SCRIPT = """
import django
django.setup()
from django.core.management import call_command
from distlock import Lock, run_once
from distlock.models import Fence, OutboxMessage
with Lock("job", atomic=True):
    assert Fence.objects.count() == 1
call_command("migrate", "distlock", verbosity=0)
print(run_once("job")(lambda: 1)(), run_once("job")(lambda: 2)(), Fence.objects.count())
assert not OutboxMessage.objects.exists()
"""


@pytest.mark.parametrize(
    ("release_options", "vendor"),
    [
        ("0.1.0", "sqlite"),
        pytest.param("0.1.0", "postgres", marks=pytest.mark.postgres),
        pytest.param("0.2.0", "postgres", marks=pytest.mark.postgres),
    ],
    indirect=["release_options"],
)
@pytest.mark.django_db(transaction=True)
def test_database_of_previous_release_is_migrated(release_options, tmp_path, vendor):
    url = f"sqlite:///{tmp_path}/old.sqlite3"
    if vendor == "postgres":
        connection.cursor().execute(f"CREATE DATABASE {(name := 'old_' + uuid4().hex)}")
        url = f"{os.environ['TEST_DATABASE_URL'].rpartition('/')[0]}/{name}"
    env = {"TEST_DATABASE_URL": url}
    options = {**release_options, "env": release_options["env"] | env}
    with Child([sys.executable, "-c", SETUP_SCRIPT + MIGRATE_SCRIPT], **options) as old_process:
        wait_for_success(old_process)
    with Child([sys.executable, "-c", UPGRADE_SCRIPT], env=env) as new:
        assert wait_for_success(new).split() == ["1", "1", "1"]
