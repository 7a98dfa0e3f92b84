"""The deferral of a busy task, tested one message at a time."""

import time
from unittest.mock import patch

from kombu.exceptions import OperationalError

from distlock import Lock
from distlock._tasks.claims import list_claims
from distlock.testing import held_elsewhere, unavailable
from scripts.lib.waiting import wait_until
from tests.celery.conftest import deliver_message
from tests.support.locks import hold_in_thread


def test_max_defer_counts_from_first_deferral_of_each_attempt(define_task, drain_queue):
    def retry_task(self):
        raise self.retry()

    task = define_task(retry_task, bind=True, lock="x", lock_max_defer=600)
    task.apply_async()
    with held_elsewhere("x"):
        deliver_message(task, *drain_queue())
        [first] = drain_queue()
        first.headers["distlock_deferred"] -= 500_000
        deliver_message(task, first)
        [second] = drain_queue()
        assert second.headers["distlock_deferred"] == first.headers["distlock_deferred"]
        second.headers["distlock_deferred"] -= 500_000
        assert deliver_message(task, second) == "FAILURE"
    assert deliver_message(task, second) == "RETRY"
    assert "distlock_deferred" not in drain_queue()[0].headers


def test_failed_requeue_retries_in_worker(unique_task, drain_queue, in_thread):
    unique_task.delay(7)
    with patch.object(unique_task.app, "send_task", side_effect=OperationalError) as send:
        with hold_in_thread("x"):
            run = in_thread(deliver_message, unique_task, *drain_queue())
            wait_until(lambda: send.called)
        assert run.result(30) == "SUCCESS"
    assert list_claims() == []


def test_redis_outage_inside_body_is_not_deferred(define_task, drain_queue):
    def acquire_during_outage():
        with unavailable(), Lock("inner"):
            pass

    task = define_task(acquire_during_outage)
    task.delay()
    assert (deliver_message(task, *drain_queue()), drain_queue()) == ("FAILURE", [])


def test_delay_stays_short_after_long_deferral(define_task, drain_queue):
    task = define_task(lock="x")
    for number in range(5):
        task.delay(number)
    with held_elsewhere("x"), patch.object(task.app, "send_task") as send:
        countdowns = []
        for message in drain_queue():
            message.headers["distlock_deferred"] = (time.time() - 60) * 1000
            deliver_message(task, message)
            countdowns.append(send.call_args.kwargs["countdown"])
    assert max(countdowns) < 10  # after 60 s, a random delay would be at least 15 s
