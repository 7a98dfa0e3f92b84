"""Tasks that record their runs in Redis, under the test's `key`."""

from django.db.models import F

from distlock import Lock
from distlock.tasks import locked_task
from shop.models import Product
from tests.support.locks import revoke_lock
from tests.tasks.reports import record_run


@locked_task(lock="{key}")
def exclusive(key, **options):
    return record_run(key, **options)


@locked_task
def default_name(key, number=0):
    return record_run(key)


@locked_task(lock="{key}", lock_options={"limit": 2})
def limited(key, **options):
    return record_run(key, **options)


@locked_task(lock="{key}", lock_options={"min_hold": 60})
def periodic(key):
    return record_run(key)


@locked_task(lock="{key}", lock_on_busy="skip")
def skipping(key):
    return record_run(key)


@locked_task(lock="{key}", lock_on_busy="raise")
def raising(key):
    return record_run(key)


@locked_task(lock="{key}", lock_max_defer=0.1, lock_options={"wait": 0})
def time_limited(key):
    return record_run(key)


@locked_task(lock="{key}", acks_late=True)
def repeatable(key, **options):
    return record_run(key, **options)


@locked_task(lock="{key}", lock_unique="until_started")
def until_started(key, **options):
    return record_run(key, **options)


@locked_task(lock="{key}", lock_unique="until_finished", lock_unique_on="key")
def until_finished(key, **options):
    return record_run(key, **options)


@locked_task(lock="{key}", lock_once=True)
def sell_once(key, pk, **options):
    Product.objects.filter(pk=pk).update(stock=F("stock") - 1)
    return record_run(key, **options)


@locked_task(lock="{key}", lock_options={"atomic": True})
def sell_and_fail(key, pk):
    Product.objects.filter(pk=pk).update(stock=F("stock") - 1)
    raise ValueError(key)


@locked_task(lock="{key}", acks_late=True, lock_unique="until_finished")
def lose_first_lock(key, items):
    items.append(run_number := record_run(key))
    if run_number == 1:
        revoke_lock(key)
    return items


@locked_task(lock="{key}")
def lose_lock(key):
    record_run(key)
    revoke_lock(key)


@locked_task(lock="outer:{key}")
def acquire_inner_lock(key):
    record_run(key)
    with Lock(key, wait=0):
        pass


@locked_task(lock=lambda key: key, takes_context=True)
def describe_context(context, key):
    return [context.task_result.id, context.task_result.kwargs.get("key")]


@locked_task(lock="{key}")
async def count_products(key):
    async with Lock(key, wait=0):  # the body owns the task's lock
        return await Product.objects.acount()
