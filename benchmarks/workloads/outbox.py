"""Measures the outbox's overhead for a sender, and the rate at which a backlog drains."""

import resource
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any

from celery import Celery
from django.db import connection, transaction
from redis import Redis

from distlock._tasks.outbox.dispatch import dispatch_batches
from distlock.celery import LockedTask
from distlock.celery._broker import get_broker
from distlock.models import OutboxMessage

from ..definitions import RedisEndpoint, Sample
from ..store.models import Product

WARM_UP_SECONDS = 0.1

_COPY_MESSAGE = """
    INSERT INTO distlock_outboxmessage (id, destination, task_name, task_id, payload, tenant,
        created_at, due_at, attempts, claim_token, last_error)
    SELECT lpad(n::text, 32, '0'), destination, task_name, task_id, payload, tenant,
        created_at, n, 0, '', ''
    FROM distlock_outboxmessage, generate_series(1, %s) n
"""


def send_through_outbox(task: Any, number: int) -> None:
    task.delay_on_commit(number)


def send_directly(task: Any, number: int) -> None:
    """Publish `task` on commit, as `delay_on_commit()` does without an outbox."""
    transaction.on_commit(partial(task.delay, number))


def measure_sending(
    send: Callable[[Any, int], None], endpoint: RedisEndpoint, seconds: float
) -> Sample:
    """Measure the rate of transactions that each run one UPDATE and call `send` once."""
    task, sent_count = _create_task(endpoint), 0
    for duration in WARM_UP_SECONDS, seconds:
        count_before, start = sent_count, monotonic()
        while (elapsed := monotonic() - start) < duration:
            with transaction.atomic():
                Product.objects.filter(pk=1).update(stock=0)
                send(task, sent_count)
            sent_count += 1
    return Sample(
        {"rate": (sent_count - count_before) / elapsed}, _verify_counts(endpoint, sent_count)
    )


def measure_draining(message_count: int, endpoint: RedisEndpoint, seconds: float) -> Sample:
    task = _create_task(endpoint)
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("TRUNCATE distlock_outboxmessage")
        task.delay_on_commit(0)  # copies of this message form the backlog
        cursor.execute(_COPY_MESSAGE, [message_count])
    batches = dispatch_batches("default", get_broker(task.app))
    start, sent_count = monotonic(), next(batches).sent_count
    memory_before = _get_peak_memory()
    sent_count += sum(batch.sent_count for batch in batches)
    rate, growth = sent_count / (monotonic() - start), _get_peak_memory() - memory_before
    return Sample({"rate": rate, "memory": growth}, _verify_counts(endpoint, message_count + 1))


def _create_task(endpoint: RedisEndpoint) -> Any:
    @Celery(broker=endpoint.redis_url).task(name="empty", base=LockedTask)
    def do_nothing(number: int) -> None: ...

    return do_nothing


def _get_peak_memory() -> float:
    """Return the peak resident set size in MiB."""
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def _verify_counts(endpoint: RedisEndpoint, expected_count: int) -> list[str]:
    counts = Redis.from_url(endpoint.redis_url).llen("celery"), OutboxMessage.objects.count()
    if counts == (expected_count, 0):
        return []
    return [f"Of {expected_count} tasks, {counts[0]} are queued and {counts[1]} are in the outbox."]
