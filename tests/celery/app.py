"""The test tasks. Each records its runs in Redis under `key`, which is unique to a test."""

import logging
import os
import signal
import time
from ast import literal_eval
from contextlib import contextmanager
from functools import cache

from celery import Celery, Task
from django.db.models import F
from django.utils.encoding import force_str
from kombu.serialization import register
from redis import Redis

from distlock import Lock, LockLost
from distlock.celery import LockedTask

# Unlike JSON, the "literal" serializer supports sets.
register("literal", repr, lambda data: literal_eval(force_str(data)), "application/x-literal")

app = Celery("tests", set_as_current=False)
app.conf.update(
    worker_lost_wait=0.1,
    accept_content=["json", "literal"],
)


def use_broker(url):
    os.environ["TEST_BROKER_URL"] = url
    app.conf.update(broker_url=f"{url}/0", result_backend=f"{url}/0")


if "TEST_BROKER_URL" in os.environ:
    use_broker(os.environ["TEST_BROKER_URL"])
    # In a worker, two log lines for each message would slow the contention test.
    for logger in ("celery.app.trace", "celery.worker.strategy"):
        logging.getLogger(logger).setLevel(logging.WARNING)


@cache
def get_report_client():
    return Redis.from_url(
        f"{os.environ['TEST_BROKER_URL']}/1", decode_responses=True, socket_timeout=None
    )


@contextmanager
def record_run(key, gated=False):
    """Record a run and the concurrency. With `gated`, block until the test opens the gate."""
    get_report_client().rpush(f"{key}:concurrency", get_report_client().incr(f"{key}:active"))
    get_report_client().rpush(f"{key}:pids", os.getpid())
    try:
        if gated:
            assert get_report_client().blpop(f"{key}:gate", 60)
        yield
    finally:
        get_report_client().decr(f"{key}:active")


def simulate_work(key, value=None, seconds=0, gated=False, fail=False):
    with record_run(key, gated):
        time.sleep(seconds)
        if fail:
            raise ValueError("injected failure")
    return value


def define_variant(name, function=simulate_work, **options):
    options = {"base": LockedTask, "lock": "{key}", "shared": False, **options}
    return app.task(name=name, **options)(function)


#: A `lease` that expires soon after a worker is killed.
SHORT_LEASE = {"lease": 2}

exclusive = define_variant("exclusive", max_retries=0)
by_arguments = define_variant("by_arguments", lock=None)
skipping = define_variant("skipping", lock_on_busy="skip")
raising = define_variant("raising", lock_on_busy="raise")
short_max_defer = define_variant("short_max_defer", lock_max_defer=0.3)
reader = define_variant("reader", lock_options={"shared": True})
limit_two = define_variant("limit_two", lock_options={"limit": 2})
with_min_hold = define_variant("with_min_hold", lock_options={"min_hold": 60})
autoretry_all = define_variant("autoretry_all", autoretry_for=(Exception,), max_retries=0)
redelivered = define_variant(
    "redelivered",
    lock_on_busy="skip",
    lock_options={"lease": 7},  # longer than Celery needs to detect a dead child
    acks_late=True,
    reject_on_worker_lost=True,
)
until_started = define_variant("until_started", lock_unique="until_started")
until_finished = define_variant("until_finished", lock_unique="until_finished")
unique_skipping = define_variant(
    "unique_skipping", lock_unique="until_finished", lock_on_busy="skip"
)
unique_short_lease = define_variant(
    "unique_short_lease", lock_unique="until_finished", lock_options=SHORT_LEASE
)


@app.task(name="record_error", base=LockedTask, shared=False)
def record_error(request, exc, traceback):
    get_report_client().rpush(f"{request.args[0]}:calls", type(exc).__name__)


@app.task(name="get_masked_request", base=LockedTask, lock="{key}", bind=True, shared=False)
def get_masked_request(self, key, password):
    request = self.request
    return [
        request.argsrepr,
        request.kwargsrepr,
        request.parent_id,
        request.compression,
        repr(password),
    ]


if hasattr(LockedTask, "lock_once"):  # a worker of 0.1.0 also imports this module

    @app.task(name="create_item_once", base=LockedTask, lock="{key}", lock_once=True, shared=False)
    def create_item_once(key):
        from tests.testapp.models import Item

        return simulate_work(key, Item.objects.create().pk)

    @app.task(
        name="create_item_and_replace",
        base=LockedTask,
        lock="{key}",
        lock_once=True,
        bind=True,
        shared=False,
    )
    def create_item_and_replace(self, key):
        from tests.testapp.models import Item

        Item.objects.create()
        return self.replace(add_values.si(1, 2, key))


@app.task(name="sum_values", shared=False)
def sum_values(values):
    return sum(values)


@app.task(name="record_call", shared=False)
def record_call(*args, key):
    get_report_client().rpush(f"{key}:calls", "called")


@app.task(name="add_values", base=LockedTask, lock="{key}", shared=False)
def add_values(value, increment, key):
    return simulate_work(key, value + increment, seconds=0.01)


@app.task(name="record_run_times", base=LockedTask, lock="{key}", ignore_result=True, shared=False)
def record_run_times(key, seconds):
    started_at = time.time()
    simulate_work(key, seconds=seconds)
    get_report_client().rpush(f"{key}:times", f"{started_at} {time.time()}")


@app.task(name="describe_request", base=LockedTask, lock="{key}", bind=True, shared=False)
def describe_request(self, key):
    request = self.request
    return {
        "id": request.id,
        "retries": request.retries,
        "queue": request.delivery_info["routing_key"],
        "priority": request.delivery_info["priority"],
        "timelimit": request.timelimit,
        "expires": request.expires,
        "tenant": request.headers["tenant"],
    }


@app.task(
    name="ignore_sigterm", base=LockedTask, lock="{key}", lock_unique="until_finished", shared=False
)
def ignore_sigterm(key):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # on SIGTERM, the child would clear its claim
    simulate_work(key, gated=True)


def _retry_once(self, key, countdown=0, gated=False, hold_seconds=0, options=None):
    with record_run(key, gated):
        if self.request.retries:
            return "retried"
        retry = self.retry(countdown=countdown, throw=False, **(options or {}))
        time.sleep(hold_seconds)  # the retry arrives while this run holds the lock
        raise retry


skipping_retry = define_variant("skipping_retry", _retry_once, bind=True, lock_on_busy="skip")
finished_retry = define_variant(
    "finished_retry", _retry_once, bind=True, lock_unique="until_finished"
)
started_retry = define_variant("started_retry", _retry_once, bind=True, lock_unique="until_started")


@app.task(
    name="fail_with_autoretry",
    base=LockedTask,
    lock="{key}",
    lock_unique="until_finished",
    autoretry_for=(ValueError,),
    default_retry_delay=0,
    max_retries=1,
    shared=False,
)
def fail_with_autoretry(key):
    simulate_work(key, gated=True, fail=True)


lost_autoretry = define_variant("lost_autoretry", autoretry_for=(LockLost,), default_retry_delay=0)


@app.task(name="acquire_inner_lock", base=LockedTask, lock="{key}", shared=False)
def acquire_inner_lock(key):
    with record_run(key), Lock(f"{key}:inner", wait=0):
        pass


@app.task(name="increment_stock", base=LockedTask, lock="{key}", lock_on_busy="skip", shared=False)
def increment_stock(key, pk):
    from tests.testapp.models import Item

    with record_run(key):
        Item.objects.filter(pk=pk).update(stock=F("stock") + 1)


@app.task(
    name="call_recursively",
    base=LockedTask,
    lock="{key}",
    lock_unique="until_finished",
    shared=False,
)
def call_recursively(key, depth):
    if depth:
        call_recursively(key, depth - 1)
        simulate_work(key, gated=True)


class ProjectTask(Task):
    def __call__(self, key, *args, **kwargs):
        get_report_client().rpush(f"{key}:calls", "project")
        return super().__call__(key, *args, **kwargs)


class ProjectFirst(ProjectTask, LockedTask):
    pass


class LockFirst(LockedTask, ProjectTask):
    pass


class FailingStartTask(LockedTask):
    def before_start(self, task_id, args, kwargs):
        raise ValueError("injected failure")


project_first = define_variant("project_first", base=ProjectFirst)
lock_first = define_variant("lock_first", base=LockFirst)
failing_before_start = define_variant(
    "failing_before_start", base=FailingStartTask, lock_unique="until_finished"
)
