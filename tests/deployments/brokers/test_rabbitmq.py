"""No task is lost or duplicated on a real RabbitMQ, with classic or quorum queues."""

import os
import signal
import sys
from contextlib import ExitStack, contextmanager

import pytest
from kombu.exceptions import OperationalError

from distlock._tasks.claims import list_claims
from scripts.lib.child import Child
from scripts.lib.rabbitmq import RabbitMQServer
from scripts.lib.waiting import wait_until
from tests.celery.conftest import Job
from tests.deployments.brokers.app import create_app
from tests.support.locks import hold_in_thread

QUEUES = ["default", "reports", "audit", "mail"]


class Site:
    def __init__(self, url, queue_type):
        self.app = create_app(url, queue_type)
        self.report, self.unique = self.app.tasks["report"], self.app.tasks["unique"]
        self._env = {"TEST_RABBITMQ": f"{url} {queue_type}", "CELERY_SKIP_CHECKS": "1"}
        self.workers = {}

    def create_worker(self, name, queues):
        command = [sys.executable, "-m", "celery", "-A", "tests.deployments.brokers.app", "worker"]
        command += ["-l", "DEBUG", "-c", "1", "-Q", queues, "-n", f"{name}@test"]
        command += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
        child = Child(command, ready=r" ready\.", env=self._env, stop_signal=signal.SIGKILL)
        self.workers[name] = child
        return child

    def count_deferrals(self, name, key):
        return self.workers[name].read_output().count(f"s. Lock {key!r} is held")

    def drain_queues(self, queues=QUEUES):
        """Wait until earlier messages on `queues` have run, including briefly deferred ones."""
        sentinel_job = Job()
        for queue in queues:
            self.report.apply_async((sentinel_job.key,), queue=queue, countdown=3)
        sentinel_job.wait_for_runs(len(queues))


@pytest.fixture(scope="module", params=["classic", "quorum"])
def site(request, broker):
    with RabbitMQServer() as server, ExitStack() as stack:
        site = Site(server.get_url(), request.param)
        stack.callback(site.app.close)
        for queue in QUEUES:
            stack.enter_context(site.create_worker(queue, queue))
        yield site


@contextmanager
def force_deferrals(site, key, *workers, deferral_count=3):
    """Hold `key` for `deferral_count` deferrals, because each deferral modifies the message."""
    with hold_in_thread(key):
        yield
        wait_until(
            lambda: all(site.count_deferrals(name, key) >= deferral_count for name in workers), 60
        )


@pytest.mark.parametrize(
    ("route", "worker", "key"),
    [
        ({}, "default", "default"),
        ({"queue": "mail"}, "mail", "mail"),
        ({"exchange": "topic", "routing_key": "reports.daily"}, "reports", "reports.daily"),
    ],
    ids=["default", "direct", "topic"],
)
def test_deferred_message_is_unchanged_and_runs_once_on_original_queue(
    site,
    job,
    route,
    worker,
    key,
):
    options = {"serializer": "literal", "kwargsrepr": "hidden", **route}
    with force_deferrals(site, job.key, worker):
        site.report.apply_async((job.key,), {"value": {"hunter2"}}, **options)
    job.wait_for_runs(1)
    site.drain_queues()
    assert job.read_list("seen") == [repr((f"{worker}@test", key, "hidden", {"hunter2"}))]


def test_deferred_countdown_message_returns_to_original_queue(site, job):
    with force_deferrals(site, job.key, "reports"):
        site.report.apply_async((job.key,), queue="reports", countdown=1)
    job.wait_for_runs(1)
    site.drain_queues()
    assert ["reports@test" in delivery for delivery in job.read_list("seen")] == [True]


def test_message_routed_to_two_queues_runs_once_per_queue(site, job):
    with force_deferrals(site, job.key, "reports", "audit"):
        site.report.apply_async((job.key,), exchange="topic", routing_key="reports.audited")
    job.wait_for_runs(2)
    site.drain_queues()
    assert sorted(delivery.split("'")[1] for delivery in job.read_list("seen")) == [
        "audit@test",
        "reports@test",
    ]


def test_broadcast_runs_once_per_worker(site, job):
    with site.create_worker("a", "everyone") as a, site.create_worker("b", "everyone") as b:
        with hold_in_thread(job.key):
            site.report.apply_async((job.key,), queue="everyone")
            for worker in (a, b):
                wait_until(lambda w=worker: w.read_output().count("waits in its worker") >= 2)
        job.wait_for_runs(2)
        site.drain_queues()
    assert sorted(delivery.split("'")[1] for delivery in job.read_list("seen")) == [
        "a@test",
        "b@test",
    ]


def fill_queue(site):
    """Publish until "small" rejects a message. A quorum queue may exceed `x-max-length` by 1."""
    filler = Job()
    with pytest.raises(OperationalError):
        for number in range(50):
            site.unique.apply_async((filler.key, number), queue="small")
    assert len(list_claims()) == number


def test_deferral_rejected_by_full_queue_is_not_lost(site, job):
    with site.create_worker("small", "small") as worker:
        with hold_in_thread(job.key):
            # Pause the worker after it receives the task, and fill the queue before the deferral.
            site.app.tasks["gate"].apply_async((job.key,), queue="small")
            job.wait_for_runs(1)
            worker.pause()
            fill_queue(site)
            job.open_gate()
            for pid in job.read_list("pids"):
                os.kill(int(pid), signal.SIGCONT)
            # With quorum queues, a delay queue accepts the message and retries its delivery.
            worker.wait_for_output(r"its queue \(OperationalError\)|is deferred")
            worker.resume()
        wait_until(lambda: job.read_list("seen"), 60)


def test_rejected_unique_task_raises_and_clears_claim(site):
    fill_queue(site)
    with site.app.connection() as connection:
        connection.default_channel.queue_purge("small")
