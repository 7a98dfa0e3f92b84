"""Serves the store with gunicorn, and counts the database connections in use."""

import socket
from contextlib import AbstractContextManager
from time import sleep
from typing import Any

from django.conf import settings
from django.core.handlers.wsgi import WSGIHandler
from django.db.backends.postgresql.base import DatabaseWrapper
from django.db.models.signals import post_save
from django.http import HttpRequest
from django.urls import path
from gunicorn.app.base import BaseApplication

from scripts.lib.ports import HOST

from ..definitions import RedisEndpoint
from ..processes import ForkedProcess, context
from .models import Product, Sale
from .views import View, ViewFactory

PROCESS_COUNT, SYNC_PROCESS_COUNT = 2, 32
#: Seconds for which a sale is stalled, so that all other buyers join the lock's queue.
STALL_SECONDS = 0.25

urlpatterns: list[Any] = []


def warm_up_view(view: View, mutex: AbstractContextManager[object]) -> None:
    """Call `view` under `mutex`: under contention, most processes would never lead a batch."""
    with mutex:
        for _ in range(3):
            view(HttpRequest(), 1)


class SyncServer(BaseApplication):  # type: ignore[misc]
    """A gunicorn server of sync workers, each with one thread and one persistent connection."""

    process_count = SYNC_PROCESS_COUNT

    def __init__(
        self, view_factory: ViewFactory, endpoint: RedisEndpoint, buyer_count: int
    ) -> None:
        self._view_factory, self._endpoint, self._buyer_count = view_factory, endpoint, buyer_count
        self._listener = socket.create_server((HOST, 0), backlog=buyer_count)
        self.port: int = self._listener.getsockname()[1]
        self._booted, self._warm_up_mutex = context.Semaphore(0), context.Lock()
        super().__init__()

    def start(self) -> None:
        ForkedProcess(self.run)
        for _ in range(self.process_count):
            self._booted.acquire()

    def load_config(self) -> None:
        for name, value in {
            "bind": f"fd://{self._listener.fileno()}",
            "workers": self.process_count,
            "loglevel": "warning",
            "control_socket_disable": True,
        }.items():
            self.cfg.set(name, value)

    def load(self) -> WSGIHandler:
        view = self._view_factory(self._endpoint)
        urlpatterns.append(path("<int:pk>/buy/", view))
        settings.ROOT_URLCONF = __name__
        self._prepare_worker(view)
        self._booted.release()
        return WSGIHandler()

    def _prepare_worker(self, view: View) -> None:
        settings.DATABASES["default"]["CONN_MAX_AGE"] = None
        warm_up_view(view, self._warm_up_mutex)


class Server(SyncServer):
    """A server with a thread and a pooled connection per buyer, so only locks block requests."""

    process_count = PROCESS_COUNT

    def __init__(
        self, view_factory: ViewFactory, endpoint: RedisEndpoint, buyer_count: int
    ) -> None:
        self._connections_in_use = context.Value("q")
        self._is_stall_requested = context.RawValue("b")
        self._connection_counts = context.SimpleQueue()
        super().__init__(view_factory, endpoint, buyer_count)

    def count_waiter_connections(self) -> int:
        """Stall the next sale in the lock, and return the waiters' database connection count."""
        self._is_stall_requested.value = True
        return int(self._connection_counts.get()) - 1

    def load_config(self) -> None:
        super().load_config()
        self.cfg.set("threads", self._buyer_count)

    def _prepare_worker(self, view: View) -> None:
        settings.DATABASES["default"]["OPTIONS"] = {"pool": {"max_size": self._buyer_count}}
        # A `connection_created` receiver would make every batched caller open a connection.
        self._count_calls("get_new_connection", +1)
        self._count_calls("_close", -1)
        post_save.connect(self._stall_if_requested, Product)
        post_save.connect(self._stall_if_requested, Sale)

    def _count_calls(self, method_name: str, delta: int) -> None:
        method = getattr(DatabaseWrapper, method_name)

        def call_and_count(*args: Any) -> Any:
            result = method(*args)
            with self._connections_in_use.get_lock():
                self._connections_in_use.value += delta
            return result

        setattr(DatabaseWrapper, method_name, call_and_count)

    def _stall_if_requested(self, **_: object) -> None:
        if self._is_stall_requested.value:
            self._is_stall_requested.value = False
            sleep(STALL_SECONDS)
            self._connection_counts.put(self._connections_in_use.value)
