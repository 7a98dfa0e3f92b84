"""Waiters return their pooled connections, so that they cannot exhaust the holder's pool."""

from collections.abc import Awaitable, Callable
from functools import partial

from django.db import connections

from distlock._async import run_in_thread
from distlock._redis.wakeups import Wakeup

from .guard import get_guard


def get_connection_releaser(wakeup_type: type[Wakeup]) -> Callable[[], Awaitable[None]]:
    return partial(_release_if_pooled, wakeup_type)


def release_connections() -> None:
    for connection in connections.all(initialized_only=True):
        if (guard := get_guard(connection)) and guard.is_replaceable():
            connection.close()


async def _release_if_pooled(wakeup_type: type[Wakeup]) -> None:
    if any(database["OPTIONS"].get("pool") for database in connections.settings.values()):
        await run_in_thread(wakeup_type, release_connections)
