"""Single-fault scenarios that use distlock's default settings."""

import random
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial

from scripts.faults.launch import create_database, create_site_process
from scripts.lib.child import Child
from scripts.lib.proxy import FaultProxy
from scripts.lib.servers import PostgresServer, RedisServer
from scripts.lib.waiting import wait_until

WAITER_COUNT = 100
OUTAGE_DURATION = 15
LEASE = 30
#: A process that enqueued or released within this many seconds is granted a full lease.
RECENT_ACTIVITY_WINDOW = 0.25


def measure_queue_delay(stop_process: Callable[[Child], None]) -> float:
    """Return the seconds from a release to the next grant, after `stop_process` stops waiters."""
    with RedisServer() as redis, ExitStack() as stack:

        def start_client(*arguments: object, ready: str) -> Child:
            process = create_site_process(
                "lock_client", *arguments, ready=ready, redis_url=redis.get_url()
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        holder = start_client("hold", ready="holding")
        stopped_waiters = start_client("wait", WAITER_COUNT, 0, ready="queued")
        live_waiter = start_client("wait", 1, WAITER_COUNT, ready="queued")
        time.sleep(RECENT_ACTIVITY_WINDOW)
        stop_process(stopped_waiters)
        holder.process.send_signal(signal.SIGUSR1)
        released_at = holder.wait_for_output(r"releasing at (\S+)\n")[1]
        return float(live_waiter.wait_for_output(r"granted at (\S+)\n")[1]) - float(released_at)


def measure_takeover(seed: int) -> float:
    """Return the seconds from a holder's kill to the next grant. `seed` sets the kill's timing."""
    rng = random.Random(seed)
    signal_number = rng.choice([signal.SIGKILL, signal.SIGTERM])
    with RedisServer() as redis, redis.create_client() as client:
        create_client = partial(create_site_process, "lock_client", redis_url=redis.get_url())
        with create_client("hold", ready="holding") as holder, create_client("acquire") as caller:
            if rng.random() < 0.8:
                wait_until(lambda: client.hexists("distlock:lock:scenario", "q0"))
                time.sleep(rng.random())
            start_time = time.monotonic()
            holder.process.send_signal(signal_number)
            # If `caller` is not queued yet, restart the measurement when `caller` enqueues.
            if not client.hexists("distlock:lock:scenario", "q0"):
                wait_until(lambda: client.hexists("distlock:lock:scenario", "q0"))
                start_time = time.monotonic()
            return float(caller.wait_for_output(r"granted at (\S+)\n")[1]) - start_time


def measure_frozen_takeover() -> float:
    """Return the seconds from a holder's suspension until the next holder writes the same row."""
    with PostgresServer() as postgres, RedisServer() as redis:
        urls = {"redis_url": redis.get_url(), "database_url": create_database(postgres)}
        with create_site_process(
            "lock_client", "write", "block", ready="written", **urls
        ) as holder:
            holder.pause()
            frozen_at = time.monotonic()
            with create_site_process("lock_client", "write", ready=None, **urls) as successor:
                return float(successor.wait_for_output(r"written at (\S+)\n")[1]) - frozen_at


@contextmanager
def disconnect_repeatedly(proxy: FaultProxy) -> Iterator[None]:
    stop_event = threading.Event()

    def close_connections() -> None:
        while not stop_event.wait(0.1):
            proxy.close_connections()

    (thread := threading.Thread(target=close_connections)).start()
    yield
    stop_event.set()
    thread.join()


@contextmanager
def pause_process(process: Child) -> Iterator[None]:
    process.pause()
    yield
    process.resume()


@contextmanager
def restart_with_data(redis: RedisServer) -> Iterator[None]:
    with redis.create_client() as client:
        client.save()
    redis.kill()
    yield
    redis.start()


Outage = Callable[[RedisServer, FaultProxy, Child], AbstractContextManager[None]]

OUTAGES: dict[str, Outage] = {
    "Redis paused": lambda redis, proxy, holder: pause_process(redis),
    "Redis down, and back with its data": lambda redis, proxy, holder: restart_with_data(redis),
    "network black hole": lambda redis, proxy, holder: proxy.drop_traffic(),
    "connections cut every 0.1 s": lambda redis, proxy, holder: disconnect_repeatedly(proxy),
    "holder frozen": lambda redis, proxy, holder: pause_process(holder),
}


def is_lock_retained(outage: Outage) -> bool:
    with (
        RedisServer() as redis,
        FaultProxy(redis.port) as proxy,
        create_site_process(
            "lock_client", "hold", ready="holding", redis_url=proxy.get_url()
        ) as holder,
        # `waiter` bypasses the proxy, and acquires the lock as soon as the lease expires.
        create_site_process(
            "lock_client", "wait", 1, 0, ready="queued", redis_url=redis.get_url()
        ) as waiter,
    ):
        # The worst case is an outage that starts just before the first renewal.
        outage_start = LEASE / 3 - 0.5
        time.sleep(outage_start)
        with outage(redis, proxy, holder):
            time.sleep(OUTAGE_DURATION)
        # Sleep until the initial lease has expired.
        time.sleep(LEASE - outage_start - OUTAGE_DURATION + 2)
        is_replaced = "granted" in waiter.read_output()
        holder.process.send_signal(signal.SIGUSR1)
        holder.process.wait(10)
        return "released without error" in holder.read_output() and not is_replaced
