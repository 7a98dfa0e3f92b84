"""The servers, processes and faults of `scripts/chaos checkout`."""

import os
import random
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from scripts.faults.launch import ROOT
from scripts.lib.child import Child
from scripts.lib.ports import HOST, find_free_port
from scripts.lib.rabbitmq import RabbitMQServer
from scripts.lib.servers import RedisServer
from scripts.lib.waiting import wait_until

#: The duration of a broker outage, in seconds.
OUTAGE_DURATION = 1


class Deployment:
    """Gunicorn for the sync view, Uvicorn for the async view, and a prefork Celery worker."""

    def __init__(self, stack: ExitStack, database_url: str, broker: str, sender: str) -> None:
        self._random = random.Random(0)
        self._lock_redis = stack.enter_context(RedisServer())
        self._broker = _create_broker(broker)
        stack.enter_context(self._broker)
        environment = {
            "DJANGO_SETTINGS_MODULE": "scripts.faults.site.checkout_settings",
            "CHAOS_DATABASE_URL": database_url,
            "CHAOS_REDIS_URL": self._lock_redis.get_url(),
            "CHAOS_BROKER_URL": self._broker.get_url(),
            "CHAOS_SENDER": sender,
            "CELERY_SKIP_CHECKS": "1",
        }

        def start_process(arguments: str, ready: str) -> Child:
            command = [sys.executable, "-m", *arguments.split()]
            return stack.enter_context(
                Child(command, ready=ready, env=environment, cwd=ROOT, stop_signal=signal.SIGKILL)
            )

        self.ports = {"sync": find_free_port(), "async": find_free_port()}
        self._gunicorn = start_process(
            f"gunicorn --bind={HOST}:{self.ports['sync']} --workers=3 --preload "
            "--no-control-socket django.core.wsgi:get_wsgi_application()",
            "Booting worker",
        )
        self._uvicorn = start_process(
            f"uvicorn --host={HOST} --port={self.ports['async']} --lifespan=off --no-access-log "
            "--factory django.core.asgi:get_asgi_application",
            "Uvicorn running",
        )
        self._worker = start_process(
            "celery -A scripts.faults.site.checkout worker -c 2 -l INFO "
            "--without-mingle --without-gossip --without-heartbeat",
            r" ready\.",
        )
        self.faults = {
            "Gunicorn processes killed": lambda: self._kill_child(self._gunicorn),
            "Broker stops": self._restart_broker,
            "Pool processes killed": lambda: self._kill_child(self._worker),
            "Lock flushes": self._flush_locks,
            "Uvicorn processes killed": lambda: _restart_process(self._uvicorn),
            "Workers killed": self.restart_worker,
        }

    def get_logs(self) -> str:
        children = self._gunicorn, self._uvicorn, self._worker
        return "\n".join(child.read_output()[-3000:] for child in children)

    def restart_worker(self) -> None:
        with self._stop_deliveries():
            self._worker.kill()
        self._worker.start()

    def _restart_broker(self) -> None:
        with self._stop_deliveries():
            self._broker.kill()
            time.sleep(OUTAGE_DURATION)
            Child.start(self._broker)  # RabbitMQ's own start() would start a second epmd

    def _flush_locks(self) -> None:
        with self._lock_redis.create_client() as client:
            client.flushall()

    def _kill_child(self, parent: Child) -> None:
        if pids := Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split():
            with suppress(ProcessLookupError):
                os.kill(int(self._random.choice(pids)), signal.SIGKILL)

    @contextmanager
    def _stop_deliveries(self) -> Iterator[None]:
        """Reject new messages and drain the queue, if the broker is Redis.

        Celery's Redis transport loses an in-flight message if the broker or the worker is killed,
        with or without an outbox.
        """
        if not isinstance(self._broker, RedisServer):
            yield
            return
        with self._broker.create_client() as client:
            client.execute_command("ACL SETUSER default -lpush")
            wait_until(lambda: not client.llen("celery"), 120, "the worker to drain the queue")
            time.sleep(0.2)
        yield
        with self._broker.create_client() as client:
            client.execute_command("ACL SETUSER default +lpush")


def _create_broker(kind: str) -> RedisServer | RabbitMQServer:
    return RabbitMQServer() if kind == "rabbitmq" else RedisServer("--appendonly", "yes")


def _restart_process(child: Child) -> None:
    child.kill()
    child.start()
