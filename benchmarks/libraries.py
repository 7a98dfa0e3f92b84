"""Lock factories, configured as each library documents, with distlock's default `LEASE`."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import pglock
import pottery
import redis
import redis.asyncio
import redis_lock
from django.db import transaction

from distlock import Lock

from .definitions import AsyncLockFactory, LockFactory, RedisEndpoint
from .store.models import Product

LEASE = 30

# With redis-py's default pool size and socket timeout, waiters would fail instead of waiting.
_CLIENT_OPTIONS: dict[str, Any] = {"max_connections": 100_000, "socket_timeout": None}


def configure_distlock(endpoint: RedisEndpoint) -> type[Lock]:
    return Lock


def configure_redis_py(endpoint: RedisEndpoint) -> LockFactory:
    return partial(redis.Redis.from_url(endpoint.redis_url, **_CLIENT_OPTIONS).lock, timeout=LEASE)


def configure_python_redis_lock(endpoint: RedisEndpoint, auto_renewal: bool = False) -> LockFactory:
    client = redis.Redis.from_url(endpoint.redis_url, **_CLIENT_OPTIONS)
    return partial(redis_lock.Lock, client, expire=LEASE, auto_renewal=auto_renewal)


def configure_redlock(endpoint: RedisEndpoint) -> LockFactory:
    masters = {redis.Redis.from_url(endpoint.redis_url, **_CLIENT_OPTIONS)}
    return lambda name: pottery.Redlock(key=name, masters=masters, auto_release_time=LEASE)


def configure_pglock(endpoint: RedisEndpoint) -> LockFactory:
    return partial(pglock.advisory)


def configure_select_for_update(endpoint: RedisEndpoint) -> LockFactory:
    @contextmanager
    def lock_row(name: str) -> Iterator[None]:
        with transaction.atomic():
            Product.objects.select_for_update().get(pk=1)
            yield

    return lock_row


def configure_no_lock(endpoint: RedisEndpoint) -> LockFactory:
    return nullcontext


def configure_redis_asyncio(endpoint: RedisEndpoint) -> AsyncLockFactory:
    return partial(
        redis.asyncio.Redis.from_url(endpoint.redis_url, **_CLIENT_OPTIONS).lock, timeout=LEASE
    )


def configure_aioredlock(endpoint: RedisEndpoint) -> AsyncLockFactory:
    masters = {redis.asyncio.Redis.from_url(endpoint.redis_url, **_CLIENT_OPTIONS)}
    return lambda name: pottery.AIORedlock(key=name, masters=masters, auto_release_time=LEASE)
