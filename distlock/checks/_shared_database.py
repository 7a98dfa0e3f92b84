"""Finds the caches that use the same Redis database as the locks, without connecting."""

import re
from collections.abc import Iterator
from contextlib import suppress
from ipaddress import ip_address
from os.path import realpath
from typing import Any

from django.conf import settings
from django.core.cache import DEFAULT_CACHE_ALIAS
from django.core.cache.backends.redis import RedisCache as DjangoCache
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string
from django_redis.cache import RedisCache
from redis import ConnectionPool, RedisCluster
from redis.sentinel import SentinelConnectionPool

from distlock._conf.clients import create_cache_client
from distlock._redis.router import Client

#: The server address, the Sentinel service name or "", and the database number.
Database = tuple[str, str, int]


def find_sharing_caches(client: Client, lock_alias: str | None) -> list[str]:
    """Return the cache aliases in the Redis database of `client`.

    `lock_alias` is included only if Django also uses that cache.
    """
    if isinstance(client, RedisCluster):
        lock_databases = {
            (_normalize_address(vars(node)), "", 0)
            for node in client.nodes_manager.nodes_cache.values()
        }
    else:
        lock_databases = _get_databases(client.connection_pool)
    active_aliases = {DEFAULT_CACHE_ALIAS, settings.CACHE_MIDDLEWARE_ALIAS, "template_fragments"}
    if "cache" in settings.SESSION_ENGINE:
        active_aliases.add(settings.SESSION_CACHE_ALIAS)
    return [
        alias
        for alias in settings.CACHES
        if (alias != lock_alias or alias in active_aliases)
        and any(lock_databases & _get_databases(pool) for pool in _iter_pools(alias))
    ]


def _iter_pools(alias: str) -> Iterator[ConnectionPool]:
    entry: Any = settings.CACHES[alias]
    options, location = entry.get("OPTIONS", {}), entry.get("LOCATION", "")
    # Skip a misconfigured cache, which stores no keys and raises an error on first use.
    with suppress(ImportError, ImproperlyConfigured, LookupError, ValueError):
        backend = import_string(entry["BACKEND"])
        urls = re.split("[;,]", location) if isinstance(location, str) else location
        if issubclass(backend, DjangoCache):
            yield ConnectionPool.from_url(urls[0].strip(), db=options.get("db", 0))
        elif issubclass(backend, RedisCache):
            yield create_cache_client(alias).connection_pool
            yield from (ConnectionPool.from_url(shard.strip()) for shard in urls[1:])


def _get_databases(pool: ConnectionPool) -> set[Database]:
    db = int(pool.connection_kwargs.get("db") or 0)
    if isinstance(pool, SentinelConnectionPool):
        return {
            (_normalize_address(sentinel.get_connection_kwargs()), pool.service_name, db)
            for sentinel in pool.sentinel_manager.sentinels
        }
    return {(_normalize_address(pool.connection_kwargs), "", db)}


def _normalize_address(address: dict[str, Any]) -> str:
    if path := address.get("path"):
        return str(realpath(path))
    host = (address.get("host") or "localhost").lower().rstrip(".")
    with suppress(ValueError):
        ip = ip_address(host)
        host = "localhost" if ip.is_loopback or ip.is_unspecified else str(ip)
    return f"{host}:{address.get('port') or 6379}"
