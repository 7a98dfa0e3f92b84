from django.apps import apps

from distlock import batched
from distlock._batching import queues
from distlock._batching.distributed import replies
from distlock._redis.commands import create_command

#: The items of each call of `record_sales`.
batches = []


def get_sales():
    """Return `Sale.objects` lazily, because conftest.py imports this module before app loading."""
    return apps.get_model("testapp.Sale").objects


def record_sales(pk, buyers):
    """Save a `Sale` for each of `buyers`. A callable buyer's return value is its result."""
    batches.append([buyer if isinstance(buyer, str) else "?" for buyer in buyers])
    get_sales().bulk_create(get_sales().model(item_id=pk, buyer=buyer) for buyer in batches[-1])
    return [buyer.upper() if isinstance(buyer, str) else buyer() for buyer in buyers]


def create_seller(**options):
    return batched("item:{pk}", **{"wait": 30, **options})(record_sales)


sell_item = create_seller()


def get_buyers(using="default"):
    return "".join(get_sales().using(using).order_by("pk").values_list("buyer", flat=True))


def count_queued_calls():
    """Count the calls in this process's queues, and in the queues in Redis."""
    count = sum(len(queue) for queues in list(queues._queues.values()) for queue in queues)
    for runtime, subscriber in list(replies._subscribers.items()):
        if subscriber.mailboxes:
            for key in runtime.call(create_command("KEYS", runtime.prefix + b":batch:*")):
                count += int(runtime.call(create_command("HGET", key, "count", key=key)) or 0)
    return count


def get_outcomes(futures):
    """Return each future's result, or the class of its exception."""
    return [type(error) if (error := f.exception(30)) else f.result() for f in futures]
