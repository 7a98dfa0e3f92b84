"""Delivers each order several times to Celery workers, while killing and freezing the workers."""

import itertools
import os
import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psycopg

from scripts.faults.launch import ROOT, SETTINGS, create_database, create_site_process
from scripts.lib.child import Child
from scripts.lib.servers import PostgresServer, RedisServer
from scripts.lib.waiting import wait_until

DELIVERIES_PER_ORDER = 5
PROCESS_COUNT = 4
#: Seconds for which a process is suspended. The duration exceeds the task's lease.
FREEZE_DURATION = 1.6


def deliver_orders(
    variant: str, order_count: int, postgres: PostgresServer, fault_interval: float = 0.4
) -> Counter[str]:
    """Return the fault counts, and the counts of orders applied never, once and more than once."""
    with (
        RedisServer() as lock_redis,
        RedisServer() as broker,
        broker.create_client() as broker_client,
    ):
        env = {
            "database_url": create_database(postgres),
            "redis_url": lock_redis.get_url(),
            "broker_url": broker.get_url(),
            "variant": variant,
        }
        with create_site_process(
            "orders", order_count, DELIVERIES_PER_ORDER, ready=None, **env
        ) as sender:
            if sender.process.wait():
                raise RuntimeError(sender.read_output())

        def has_pending_messages() -> bool:
            # Check twice: a message that a worker is fetching is in neither `celery` nor `unacked`.
            for _ in range(2):
                if any(broker_client.pipeline().llen("celery").hlen("unacked").execute()):
                    return True
                time.sleep(0.5)
            return False

        counts, rng = Counter[str](), random.Random(0)
        with _create_worker(env) as worker:
            # Wait for the first task: Celery exits if a pool process is killed during startup.
            wait_until(
                lambda: broker_client.llen("celery") != order_count * DELIVERIES_PER_ORDER,
                timeout=60,
            )
            deadline = time.monotonic() + 60 + order_count / 2
            for fault in itertools.cycle(["Kills", "Flushes", "Freezes", "Restarts"]):
                time.sleep(fault_interval)
                if time.monotonic() > deadline:
                    raise TimeoutError(
                        f"Timed out draining the queue.\n{worker.read_output()[-5000:]}"
                    )
                if not has_pending_messages():
                    break
                _inject_fault(fault, worker, lock_redis, rng)
                counts[fault] += 1

        with psycopg.connect(env["database_url"]) as database:
            for (value,) in database.execute("SELECT value FROM site_counter"):
                counts[["Never", "Once", "More than once"][min(value, 2)]] += 1
        return counts


def _create_worker(env: dict[str, str]) -> Child:
    command = [sys.executable, "-m", "celery", "-A", "scripts.faults.site.orders", "worker"]
    command += ["-c", str(PROCESS_COUNT), "--without-mingle", "--without-gossip", "-l", "WARNING"]
    variables = {f"CHAOS_{name.upper()}": value for name, value in env.items()}
    return Child(
        command, env=SETTINGS | variables, ready=r"\[queues\]", cwd=ROOT, stop_signal=signal.SIGKILL
    )


def _inject_fault(fault: str, worker: Child, lock_redis: RedisServer, rng: random.Random) -> None:
    if fault == "Flushes":
        with lock_redis.create_client() as client:
            client.flushall()
    elif fault == "Restarts":
        lock_redis.kill()
        lock_redis.start()
    elif children := Path(f"/proc/{worker.pid}/task/{worker.pid}/children").read_text().split():
        pid = int(rng.choice(children))
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL if fault == "Kills" else signal.SIGSTOP)
            if fault == "Freezes":
                time.sleep(FREEZE_DURATION)
                os.kill(pid, signal.SIGCONT)
