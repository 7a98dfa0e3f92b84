"""Measures buyers that repeatedly purchase one product over keep-alive HTTP connections."""

import asyncio
import math
import random
import re
from time import monotonic

from django.db import connection
from django.db.models import Count

from scripts.lib.ports import HOST

from ..definitions import RedisEndpoint, Sample
from ..results import compute_percentile, compute_wait_times
from ..store.models import Product
from ..store.server import Server
from ..store.views import ViewFactory

STOCK = 1_000_000
WARM_UP_SALES = 10
#: Seconds for gunicorn to start each buyer's thread, and for the connection pools to fill.
ARRIVAL_INTERVAL, POOL_WARM_UP_SECONDS = 0.001, 0.3
REQUEST = b"POST /1/buy/ HTTP/1.1\r\nHost: store\r\nContent-Length: 0\r\n\r\n"
INVALID_REQUEST = REQUEST.replace(b"/buy/", b"/buy/?bad")


def measure_sale(
    buyer_count: int,
    view_factory: ViewFactory,
    endpoint: RedisEndpoint,
    seconds: float,
    invalid_ratio: float = 0,
) -> Sample:
    """Run the sale. `invalid_ratio` is the fraction of purchases that violate a constraint."""
    reset_store()
    server = Server(view_factory, endpoint, buyer_count)
    server.start()

    requests: list[list[float]] = []
    errors: list[str] = []
    start, connection_count = asyncio.run(
        _generate_load(server, buyer_count, seconds, invalid_ratio, requests, errors)
    )
    sample = summarize_sale(start, seconds, requests, errors)
    sample.metrics["held"] = connection_count
    return sample


def reset_store() -> None:
    with connection.cursor() as cursor:
        cursor.execute("TRUNCATE store_product, store_sale")
    Product.objects.create(pk=1, stock=STOCK)
    connection.close()  # a forked process must not inherit the connection


def summarize_sale(
    start: float, seconds: float, requests: list[list[float]], errors: list[str]
) -> Sample:
    """Return the sale's `Sample`. `requests` has `[start time, success time or inf]` pairs."""
    end = start + seconds
    # Read `stock` and `sold_count` in one statement, because sales may still be committing.
    stock, sold_count = (
        Product.objects.annotate(sold=Count("sale")).values_list("stock", "sold").get()
    )
    if sold_count < sum(responded_at < math.inf for _, responded_at in requests):
        errors.append("there are more 200 responses than Sale rows")
    metrics = {
        "rate": sum(start <= responded_at < end for _, responded_at in requests) / seconds,
        "p99": compute_percentile(compute_wait_times(start, end, requests), 99) * 1e3,
    }
    return Sample(metrics, errors, overlaps=abs(sold_count - (STOCK - stock)))


async def _generate_load(
    server: Server,
    buyer_count: int,
    seconds: float,
    invalid_ratio: float,
    requests: list[list[float]],
    errors: list[str],
) -> tuple[float, int]:
    """Return the measurement's start time, and the waiters' final database connection count."""

    get_random = random.Random(0).random

    async def buy_repeatedly() -> None:
        reader, writer = await asyncio.open_connection(HOST, server.port)
        while True:
            request, is_invalid = (
                [monotonic(), math.inf],
                invalid_ratio and get_random() < invalid_ratio,
            )
            if not is_invalid:
                requests.append(request)
            writer.write(INVALID_REQUEST if is_invalid else REQUEST)
            headers = await reader.readuntil(b"\r\n\r\n")
            (length,) = re.findall(rb"Content-Length: (\d+)", headers)
            await reader.readexactly(int(length))
            if headers.startswith(b"HTTP/1.1 422" if is_invalid else b"HTTP/1.1 200"):
                request[1] = monotonic()
            else:
                errors.append(headers.splitlines()[0].decode())

    async with asyncio.TaskGroup() as group:
        tasks = []
        for _ in range(buyer_count):
            tasks.append(group.create_task(buy_repeatedly()))
            await asyncio.sleep(ARRIVAL_INTERVAL)
        while len(requests) < buyer_count + WARM_UP_SALES:
            await asyncio.sleep(0.01)
        await asyncio.sleep(POOL_WARM_UP_SECONDS)
        start = monotonic()
        await asyncio.sleep(seconds)
        connection_count = await asyncio.to_thread(server.count_waiter_connections)
        for task in tasks:
            task.cancel()
    return start, connection_count
