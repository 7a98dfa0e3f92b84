"""A Celery project with a non-idempotent task. `main()` sends each order several times."""

import os
import random
import sys
import time

from celery import Celery
from django.db.models import F

from distlock.celery import LockedTask

app = Celery(broker=os.environ["CHAOS_BROKER_URL"])
app.conf.update(task_ignore_result=True, worker_lost_wait=0.1, worker_prefetch_multiplier=1)


@app.task(
    name="fulfil",
    base=LockedTask,
    lock="order:{pk}",
    lock_options={"lease": 1, "atomic": True},
    lock_once=os.environ["CHAOS_VARIANT"] == "lock_once",
    acks_late=True,
    reject_on_worker_lost=True,
)
def fulfil_order(pk: int) -> None:
    # Celery workers import this module before django.setup().
    from scripts.faults.site.models import Counter

    Counter.objects.filter(pk=pk).update(value=F("value") + 1)
    time.sleep(0.01)  # widen the window for faults inside the transaction


def main() -> None:
    from scripts.faults.site.models import Counter

    order_count, delivery_count = map(int, sys.argv[1:])
    Counter.objects.bulk_create(Counter(pk=pk, value=0) for pk in range(order_count))
    # Randomize the sort keys, to produce both adjacent and widely separated duplicates.
    rng = random.Random(0)
    messages = [
        (pk + rng.choice([0, 0, 3, 100]) * rng.random(), pk)
        for pk in range(order_count)
        for _ in range(delivery_count)
    ]
    for _, pk in sorted(messages):
        fulfil_order.delay(pk)
