"""Places orders over HTTP under faults, and counts each order's charges and fulfilments."""

import argparse
import itertools
import random
import shutil
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from http.client import HTTPConnection, HTTPException

import psycopg

from scripts.faults.checkout_processes import Deployment
from scripts.faults.experiments import print_table
from scripts.faults.launch import create_database
from scripts.lib.ports import HOST
from scripts.lib.programs import MissingProgramError
from scripts.lib.servers import PostgresServer
from scripts.lib.waiting import wait_until

CLIENT_COUNT = 8
#: Seconds to wait for the responses to the orders submitted with one fault.
ORDER_TIMEOUT = 120
#: Seconds to wait for the last fulfilments, before and after each restart of the worker.
DRAIN_TIMEOUT = 12
OUTCOMES = ("never", "once", "more than once")


def run_checkout(arguments: argparse.Namespace) -> bool:
    if arguments.broker == "rabbitmq" and not shutil.which("rabbitmq-server"):
        raise MissingProgramError(
            "rabbitmq-server is not on PATH. scripts/matrix rabbitmq4 installs it."
        )
    with PostgresServer() as postgres:
        counts = place_orders(
            postgres, arguments.orders, arguments.faults, arguments.broker, arguments.sender
        )
    print_table({"Orders over HTTP": counts})
    is_exactly_once = counts["Charged once"] == counts["Fulfilled once"] == arguments.orders
    return is_exactly_once and not counts["Replays that differ"]


def place_orders(
    postgres: PostgresServer, order_count: int, fault_count: int, broker: str, sender: str
) -> Counter[str]:
    url, counts, rng = create_database(postgres), Counter[str](), random.Random(0)
    with ExitStack() as stack:
        database = stack.enter_context(psycopg.connect(url, autocommit=True))
        database.execute(
            "INSERT INTO site_counter (id, value) SELECT generate_series(0, %s::int), 0",
            [2 * order_count - 1],
        )
        deployment = Deployment(stack, url, broker, sender)
        clients, stop_event = (
            stack.enter_context(ThreadPoolExecutor(CLIENT_COUNT)),
            threading.Event(),
        )
        stack.callback(stop_event.set)
        orders: list[Future[Counter[str]]] = []
        faults = itertools.islice(itertools.cycle(deployment.faults), fault_count)
        for index, fault in enumerate(faults, 1):
            # Submit orders before each fault, so that requests are in flight at any machine speed.
            for order_id in range(len(orders), order_count * index // fault_count):
                kind = ("sync", "async")[order_id % 2]
                target = deployment.ports[kind], f"/{kind}/{order_id}"
                orders.append(clients.submit(_place_order, *target, stop_event))
            time.sleep(rng.uniform(0.02, 0.15))
            deployment.faults[fault]()
            counts[fault] += 1
            try:
                wait_until(lambda: all(order.done() for order in orders), ORDER_TIMEOUT)
            except TimeoutError:
                raise TimeoutError(
                    f"Orders timed out after {ORDER_TIMEOUT} s.\n{deployment.get_logs()}"
                ) from None
        for order in orders:
            counts.update(order.result())

        _wait_for_fulfilments(database, deployment)
        steps = "Charged", "Fulfilled"
        counts.update({f"{step} {outcome}": 0 for step in steps for outcome in OUTCOMES})
        for pk, value in database.execute("SELECT id, value FROM site_counter"):
            counts[f"{steps[pk % 2]} {OUTCOMES[min(value, 2)]}"] += 1
    return counts


def _place_order(port: int, path: str, stop_event: threading.Event) -> Counter[str]:
    """POST to `path` until two responses succeed, to simulate a retry after a lost response."""
    bodies: list[bytes] = []
    request_count = 0
    while len(bodies) < 2 and not stop_event.is_set():
        request_count += 1
        with (
            suppress(OSError, HTTPException),
            closing(HTTPConnection(HOST, port, timeout=15)) as connection,
        ):
            connection.request("POST", path, headers={"Idempotency-Key": path.replace("/", "-")})
            response = connection.getresponse()
            # Check the length: a server killed after sending its headers truncates the body.
            if response.status == 201 and len(body := response.read()) == 16:
                bodies.append(body)
                continue
        time.sleep(0.1)
    return Counter({"Requests": request_count, "Replays that differ": int(len(set(bodies)) > 1)})


def _wait_for_fulfilments(database: psycopg.Connection, deployment: Deployment) -> None:
    def is_complete() -> bool:
        pending_query = (
            "SELECT FROM site_counter WHERE value = 0 UNION SELECT FROM distlock_outboxmessage"
        )
        return not database.execute(pending_query).rowcount

    for _ in range(2):
        with suppress(TimeoutError):
            wait_until(is_complete, DRAIN_TIMEOUT)
        # With a Redis broker, a new worker restores the killed workers' unacknowledged messages.
        deployment.restart_worker()
    with suppress(TimeoutError):
        wait_until(is_complete, DRAIN_TIMEOUT)
