"""After an `on_commit` callback of a `run_once` function raises, repeats raise `LockError`."""

import threading
from functools import partial

import pytest
from django.db import connection, connections, transaction

from distlock import LockError, LockLost, run_once
from distlock._once.run_records import FAILURE_MARK
from distlock.models import RunRecord
from scripts.lib.waiting import wait_until
from tests.support.locks import get_queue_length, revoke_lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def raise_error():
    raise ConnectionError


@run_once("job:{key}", wait=30)
def run_job(key, callback=None, robust=False):
    if callback:
        transaction.on_commit(callback, robust=robust)
    return Item.objects.create().pk


def get_marked_names():
    marked_records = RunRecord.objects.filter(ran_by__startswith=FAILURE_MARK)
    return sorted(marked_records.values_list("name", flat=True))


def test_duplicate_after_callback_failure_raises_with_after_commit(using):
    job = run_once("job", using=using)(lambda: transaction.on_commit(raise_error, using))
    with pytest.raises(ConnectionError):
        job()
    with pytest.raises(LockError, match="outbox") as exc_info:
        job()
    assert exc_info.value.after_commit
    assert connections[using].run_on_commit == []


def test_successful_or_robust_callback_sets_no_failure_mark():
    assert run_job(1, lambda: None) == run_job(1)
    assert run_job(2, raise_error, robust=True) == run_job(2)


def test_only_runs_with_incomplete_callbacks_are_marked():
    with pytest.raises(ConnectionError), transaction.atomic():
        run_job("complete", lambda: None)
        transaction.on_commit(raise_error)
        run_job("no callback")
        run_job("dropped", lambda: None)
    assert get_marked_names() == ["job:dropped"]


def test_callback_failure_marks_nested_and_outer_runs():
    with pytest.raises(ConnectionError):
        run_once("outer")(partial(run_job, 1, raise_error))()
    assert get_marked_names() == ["job:1", "outer"]


def test_waiting_duplicate_detects_failure_mark(in_thread):
    is_running = threading.Event()

    @run_once("job", wait=30)
    def run_blocking_job():
        is_running.set()
        wait_until(lambda: get_queue_length("job"))
        transaction.on_commit(raise_error)

    first_call = in_thread(run_blocking_job)
    assert is_running.wait(30)
    with pytest.raises(LockError, match="outbox"):
        run_blocking_job()
    assert isinstance(first_call.exception(30), ConnectionError)


def lose_lock():
    revoke_lock("job:1")
    Item.objects.create()


def close_connection():
    connection.connection.close()
    raise ConnectionError


@pytest.mark.parametrize("callback", [lose_lock, close_connection])
def test_failure_mark_is_written_after_lock_or_connection_loss(callback):
    if callback is close_connection and connection.vendor == "sqlite":
        pytest.skip("SQLite has no connection to lose")
    with pytest.raises((LockLost, ConnectionError)):
        run_job(1, callback)
    assert get_marked_names() == ["job:1"]


@pytest.mark.django_db
def test_testcase_captures_only_registered_callback(django_capture_on_commit_callbacks):
    with django_capture_on_commit_callbacks() as callbacks:
        run_job(1, raise_error)
    assert callbacks == [raise_error]
