"""A Celery app on RabbitMQ. Its tasks record their runs in Redis, as in tests/celery."""

import os

from celery import Celery
from kombu import Exchange, Queue
from kombu.common import Broadcast

from distlock.celery import LockedTask
from tests.celery.app import get_report_client, simulate_work

#: Queue arguments that limit a queue to one message and reject further publishes.
BOUNDED_QUEUE_ARGUMENTS = {"x-max-length": 1, "x-overflow": "reject-publish"}


def create_app(url, queue_type):
    def create_queue(name, exchange, key, **arguments):
        return Queue(name, exchange, key, queue_arguments={"x-queue-type": queue_type, **arguments})

    topic, direct = Exchange("topic", "topic"), Exchange("direct", "direct")
    app = Celery("rabbit", broker=url, set_as_current=False)
    app.conf.update(
        accept_content=["json", "literal"],
        task_default_queue="default",
        task_default_exchange_type="topic",
        task_ignore_result=True,
        worker_enable_remote_control=False,
        task_queues=[
            create_queue("default", topic, "default"),
            create_queue("reports", topic, "reports.*"),
            create_queue("audit", topic, "*.audited"),
            create_queue("mail", direct, "mail"),
            create_queue("small", direct, "small", **BOUNDED_QUEUE_ARGUMENTS),
            Broadcast("everyone"),
        ],
    )
    options = {"base": LockedTask, "lock": "{key}", "shared": False}

    @app.task(name="report", bind=True, **options)
    def record_delivery(self, key, value=None):
        request = self.request
        delivery = request.hostname, request.delivery_info["routing_key"], request.kwargsrepr, value
        get_report_client().rpush(f"{key}:seen", repr(delivery))
        simulate_work(key)

    class GatedTask(LockedTask):
        def before_start(self, task_id, args, kwargs):
            if "distlock_deferred" not in (self.request.headers or {}):
                simulate_work(*args, gated=True)

    @app.task(name="gate", **{**options, "base": GatedTask})
    def run_gated(key):
        get_report_client().rpush(f"{key}:seen", "ran")

    app.task(name="unique", lock_unique="until_started", **options)(simulate_work)
    return app


if "TEST_RABBITMQ" in os.environ:
    app = create_app(*os.environ["TEST_RABBITMQ"].split())
