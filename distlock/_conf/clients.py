"""Builds the redis-py client whose connection settings the runtime copies."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import copy
from functools import cache, partial
from importlib import import_module
from typing import Any
from urllib.parse import urlsplit

from django.conf import settings
from django.core.cache.backends.redis import RedisCache as DjangoCache
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string
from django.views.decorators.debug import sensitive_variables
from django_redis.cache import RedisCache
from django_redis.pool import get_connection_factory
from redis import ConnectionPool, Redis, RedisCluster, SentinelConnectionPool
from redis.backoff import NoBackoff
from redis.retry import Retry

from distlock._redis.router import Client

from .settings import Settings

#: The socket timeout in seconds, short enough to try another Sentinel within one request's timeout.
SENTINEL_TIMEOUT = 0.4


@sensitive_variables()
def create_client_factory(config: Settings) -> Callable[[], Client]:
    """Return a client factory for `config` without connecting, or raise `ImproperlyConfigured`."""
    if config.source == "CLIENT":
        return partial(_call_client_factory, config.target)
    if config.source == "CACHE_ALIAS":
        client = create_cache_client(config.target)
    elif config.target.strip() == "memory://":
        client = get_memory_client()
    else:
        client = _create_validated_client('DISTLOCK["URL"]', config.target, ConnectionPool.from_url)
    return lambda: client


@sensitive_variables()
def create_cache_client(alias: str) -> Redis:
    entry: Any = settings.CACHES.get(alias)
    if entry is None:
        raise ImproperlyConfigured(f'DISTLOCK["CACHE_ALIAS"] is {alias!r}, which is not in CACHES.')
    backend, setting = import_string(entry["BACKEND"]), f'CACHES[{alias!r}]["LOCATION"]'
    if not issubclass(backend, RedisCache | DjangoCache):
        raise ImproperlyConfigured(
            f'DISTLOCK["CACHE_ALIAS"] needs CACHES[{alias!r}] to have the BACKEND '
            '"django.core.cache.backends.redis.RedisCache" or "django_redis.cache.RedisCache". '
            'With another backend, use DISTLOCK["URL"].'
        )
    is_builtin, urls = issubclass(backend, DjangoCache), entry.get("LOCATION") or ""
    if isinstance(urls, str):
        urls = re.split("[;,]" if is_builtin else ",", urls)
    create_pool = _create_django_pool if is_builtin else _create_django_redis_pool
    return _create_validated_client(
        setting, urls[0], partial(create_pool, entry.get("OPTIONS", {}))
    )


@sensitive_variables()
def _create_django_pool(cache_options: Mapping[str, Any], url: str) -> ConnectionPool:
    """Return the pool that Django's `RedisCache` would build from `cache_options` and `url`."""
    options = {k: v for k, v in cache_options.items() if k not in {"serializer", "parser_class"}}
    pool_class = options.pop("pool_class", None) or ConnectionPool
    pool_class = import_string(pool_class) if isinstance(pool_class, str) else pool_class
    return pool_class.from_url(url, **options)


@sensitive_variables()
def _create_django_redis_pool(cache_options: Mapping[str, Any], url: str) -> Any:
    # `factory.connect()` shares pools by URL, and would ignore a second alias's options.
    factory = get_connection_factory(options=dict(cache_options))
    return factory.get_connection_pool(factory.make_connection_params(url))


@sensitive_variables()
def _create_validated_client(
    setting: str, url: str, create_pool: Callable[[str], ConnectionPool]
) -> Redis:
    # Raise outside this block, since the parser's message may quote part of the password.
    with suppress(ValueError, TypeError):
        parts = urlsplit(url := url.strip())
        # Validate `parts`: redis-py parses a non-numeric path as database 0, and the start of a
        # password with an unescaped "/" or "#" as the address.
        if not parts.fragment and (parts.scheme == "unix" or re.fullmatch(r"/?\d*/?", parts.path)):
            pool = create_pool(url)
            pool.connection_class(**pool.connection_kwargs)  # raises for an unknown option
            return _set_sentinel_timeouts(Redis(connection_pool=pool))
    raise ImproperlyConfigured(
        f"{setting} must look like redis://host:6379/2, rediss://host:6379/2 or "
        "unix:///path?db=2, with only options that redis-py knows, and with special characters "
        "in a password percent-encoded."
    )


def _call_client_factory(factory: Callable[[], object]) -> Client:
    client = factory()
    if not isinstance(client, Redis | RedisCluster):
        raise ImproperlyConfigured(
            'DISTLOCK["CLIENT"] must return a redis.Redis or a redis.RedisCluster (async code '
            f"uses these too), not a {type(client).__module__}.{type(client).__name__}."
        )
    return _set_sentinel_timeouts(client) if isinstance(client, Redis) else client


def _set_sentinel_timeouts(client: Redis) -> Redis:
    """Return `client`, copied with `SENTINEL_TIMEOUT` if an unresponsive Sentinel could block."""
    if not isinstance(pool := client.connection_pool, SentinelConnectionPool):
        return client
    manager = copy(pool.sentinel_manager)
    options = {
        **manager.sentinel_kwargs,
        "socket_timeout": SENTINEL_TIMEOUT,
        "socket_connect_timeout": SENTINEL_TIMEOUT,
        "retry": Retry(NoBackoff(), 0),
    }
    addresses = (sentinel.connection_pool.connection_kwargs for sentinel in manager.sentinels)
    manager.sentinels = [Redis(item["host"], item["port"], **options) for item in addresses]
    new_pool = SentinelConnectionPool(  # type: ignore[no-untyped-call]
        pool.service_name,
        manager,
        connection_class=pool.connection_class,
        **{key: value for key, value in pool.connection_kwargs.items() if key != "connection_pool"},
    )
    return Redis(connection_pool=new_pool)


@cache
def get_memory_client() -> Redis:
    try:
        import_module("lupa")
        from .memory import create_memory_client
    except ImportError:
        raise ImproperlyConfigured(
            "memory:// needs fakeredis and its Lua runtime: pip install 'fakeredis[lua]'"
        ) from None
    return create_memory_client()
