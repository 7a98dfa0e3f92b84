"""The outbox loses no task on a real RabbitMQ that is stopped, frozen or full."""

import pytest
from celery import group
from django.db import transaction

from distlock._tasks.outbox import commit
from distlock.celery import send_on_commit
from distlock.models import OutboxMessage
from scripts.lib.child import Child
from scripts.lib.rabbitmq import RabbitMQServer
from scripts.lib.waiting import wait_until
from tests.celery.conftest import Job
from tests.deployments.brokers.test_rabbitmq import Site

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.timeout(180)]


@pytest.fixture(scope="module")
def server():
    with RabbitMQServer() as server:
        yield server


@pytest.fixture(scope="module")
def site(server, broker, django_db_setup):
    site = Site(server.get_url(), "quorum")
    with site.app, site.create_worker("default", "default,mail"):
        yield site


@pytest.fixture(autouse=True)
def _reset_suspension(monkeypatch):
    monkeypatch.setattr(commit, "_suspended_until", {})


def wait_for_empty_outbox():
    wait_until(lambda: not OutboxMessage.objects.exists(), 60)


def test_routes_countdowns_unique_tasks_and_canvases_are_delivered(site, job):
    with transaction.atomic():
        site.report.apply_async_on_commit([job.key, {1}], queue="mail", serializer="literal")
        site.report.apply_async_on_commit([job.key, 2], countdown=2)
        site.unique.apply_async_on_commit([job.key], countdown=3)
        site.unique.delay_on_commit(job.key)
        send_on_commit(group(site.report.s(job.key, number) for number in (3, 4)))
    assert not OutboxMessage.objects.exists()
    job.wait_for_runs(5)
    site.drain_queues(["default"])
    assert job.runs == 5


def test_worker_publishes_message_after_broker_restart(site, server, job):
    site.report.delay_on_commit(Job().key)  # pools a connection that the restart breaks
    server.kill()
    try:
        site.report.delay_on_commit(job.key)
        assert OutboxMessage.objects.get().last_error.startswith("BrokerUnavailable")
    finally:
        Child.start(server)  # restarts only the broker: epmd is still running
    wait_for_empty_outbox()
    wait_until(lambda: job.runs, 90)


def test_frozen_broker_does_not_block_caller(site, server, job):
    site.report.delay_on_commit(Job().key)
    server.pause()
    try:
        for _ in range(2):  # first with the pooled connection, then with a new connection
            commit._suspended_until.clear()
            site.report.delay_on_commit(job.key)
        assert OutboxMessage.objects.count() == 2
    finally:
        server.resume()
    wait_for_empty_outbox()
    job.wait_for_runs(2)


def test_full_queue_messages_stay_in_outbox_without_delaying_others(site, job):
    filler = Job()
    for _ in range(5):
        site.report.apply_async_on_commit([filler.key], queue="small")
    wait_until(OutboxMessage.objects.filter(attempts__gt=0).exists)
    commit._suspended_until["celery:rabbit"] = float("inf")  # only the worker may publish
    site.report.delay_on_commit(job.key)
    job.wait_for_runs(1)
    with site.create_worker("small", "small"):
        wait_for_empty_outbox()
        filler.wait_for_runs(5)
