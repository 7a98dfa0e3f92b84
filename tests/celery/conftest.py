"""A broker that is never flushed, and a worker that all tests share."""

import gc
import os
import signal
import sys
from functools import partial
from unittest.mock import patch
from uuid import uuid4

import pytest
from celery import Celery
from celery.app.trace import build_tracer

from distlock._tasks.outbox.broker import BrokerUnavailable
from distlock._tasks.outbox.dispatch import dispatch_batches
from distlock.celery import LockedTask
from distlock.celery._broker import CeleryBroker, get_broker
from scripts.lib.child import Child
from scripts.lib.ports import HOST
from scripts.lib.servers import RedisServer
from scripts.lib.waiting import wait_until
from tests.celery.app import app, get_report_client, use_broker


@pytest.fixture(scope="session")
def broker():
    with RedisServer() as server:
        use_broker(f"redis://{HOST}:{server.port}")
        yield server
        gc.collect()  # the finalizer of an `AsyncResult` uses its backend
        app.close()
        get_report_client().close()


def start_worker(pool, queues, concurrency=4, env=None, cwd=None):
    command = [sys.executable, "-m", "celery", "-A", "tests.celery.app", "worker", "-l", "INFO"]
    command += ["-P", pool, "-Q", queues, "-c", str(concurrency), "-n", uuid4().hex]
    command += ["--without-mingle", "--without-gossip", "--without-heartbeat"]
    env = {"CELERY_SKIP_CHECKS": "1", **(env or {})}
    return Child(command, ready=r" ready\.", env=env, cwd=cwd, stop_signal=signal.SIGKILL)


@pytest.fixture(scope="package")  # later tests would see the database session of its poller
def prefork_worker(broker, django_db_setup):
    with start_worker("prefork", "celery,other") as worker:
        yield worker


@pytest.fixture
def job(broker):
    return Job()


class Job:
    """A test's unique `key`, and the data that tasks have recorded under that key."""

    def __init__(self):
        self.key = uuid4().hex
        self._initial_message_count = 0
        self._initial_message_count = self.message_count

    @property
    def message_count(self):
        """The number of messages published during this test."""
        pushes = get_report_client().info("commandstats").get("cmdstat_lpush", {"calls": 0})
        return pushes["calls"] - self._initial_message_count

    @property
    def runs(self):
        return len(self.read_list("pids"))

    @property
    def max_concurrency(self):
        return max(map(int, self.read_list("concurrency")))

    def read_list(self, suffix):
        return get_report_client().lrange(f"{self.key}:{suffix}", 0, -1)

    def wait_for_runs(self, count):
        wait_until(lambda: self.runs >= count, description=f"{count} runs")

    def wait_for_messages(self, count):
        wait_until(lambda: self.message_count >= count, description=f"{count} messages")

    def open_gate(self, runs=1):
        get_report_client().rpush(f"{self.key}:gate", *["go"] * runs)

    def kill_run(self):
        os.kill(int(self.read_list("pids")[-1]), signal.SIGKILL)


@pytest.fixture
def local_app():
    """An app with no worker, whose messages stay in memory."""
    with Celery(uuid4().hex, broker="memory://", set_as_current=False) as local:
        local.conf.task_default_queue = local.main
        yield local


@pytest.fixture
def define_task(local_app):
    """A task factory. The default `function` returns its argument."""

    def return_argument(order_id):
        return order_id

    def define_task(function=return_argument, **options):
        options = {"base": LockedTask, "name": "job", "shared": False, "lazy": False, **options}
        return local_app.task(**options)(function)

    return define_task


@pytest.fixture
def unique_task(define_task):
    return define_task(lock="x", lock_unique="until_finished")


@pytest.fixture
def drain_queue(local_app):
    """A function that consumes and returns all queued messages."""

    def consume_messages():
        with (
            local_app.connection() as connection,
            connection.SimpleQueue(local_app.main) as simple_queue,
        ):
            messages = [simple_queue.get_nowait() for _ in range(simple_queue.qsize())]
            for message in messages:
                message.ack()
            return messages

    return consume_messages


def deliver_message(task, message):
    """Run a message through Celery's tracer, as a worker does, and return the final state."""
    args, kwargs, embedded = message.payload
    request = {**message.headers, **embedded, "delivery_info": message.delivery_info}
    trace_result = build_tracer(task.name, task, app=task.app)(request["id"], args, kwargs, request)
    return trace_result.info.state if trace_result.info else "SUCCESS"


@pytest.fixture
def dispatch_outbox(local_app):
    """A function that dispatches the outbox as a worker does, and returns the sent count."""

    def dispatch_outbox(alias="default", app=local_app):
        return sum(batch.sent_count for batch in dispatch_batches(alias, get_broker(app)))

    return dispatch_outbox


@pytest.fixture
def broker_outage():
    """A context manager in which the outbox of this process cannot connect to any broker."""
    return partial(patch.object, CeleryBroker, "publish", side_effect=BrokerUnavailable)
