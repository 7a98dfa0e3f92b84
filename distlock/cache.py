"""A version of Django's `get_or_set` that computes a missing value once across all processes."""

from collections.abc import Awaitable, Callable
from inspect import isawaitable, iscoroutinefunction
from typing import Any, overload

from asgiref.sync import sync_to_async
from django.core.cache import DEFAULT_CACHE_ALIAS, caches
from django.core.cache.backends.base import DEFAULT_TIMEOUT

from ._conf.options import Duration, parse_options
from ._lock import Lock, create_lock_for
from .exceptions import LockLost

__all__ = ["aget_or_set", "get_or_set"]


_MISSING = object()
#: Longer lock names are truncated. A collision only makes two cache keys share one lock.
_MAX_NAME_LENGTH = 1000


@overload
def get_or_set[T](
    key: str,
    default: Callable[[], T],
    timeout: float | None = ...,
    version: int | None = ...,
    *,
    alias: str = ...,
    wait: Duration | None = ...,
) -> T: ...
@overload
def get_or_set[T](
    key: str,
    default: T,
    timeout: float | None = ...,
    version: int | None = ...,
    *,
    alias: str = ...,
    wait: Duration | None = ...,
) -> T: ...
def get_or_set(
    key: str,
    default: object,
    timeout: float | None = DEFAULT_TIMEOUT,
    version: int | None = None,
    *,
    alias: str = DEFAULT_CACHE_ALIAS,
    wait: Duration | None = 30,
) -> Any:
    """Call `cache.get_or_set()`. On a miss, one caller computes `default` while the others wait.

    Args:
        key, default, timeout, version: Passed to Django's `cache.get_or_set()`.
        alias: The cache's key in `CACHES`.
        wait: The timeout for another caller's result. `None` waits indefinitely.

    Raises:
        LockBusy: `wait` has elapsed.
        LockUnavailable: On a miss, Redis was unreachable for all of `wait`.
    """
    cache = caches[alias]
    value = cache.get(key, _MISSING, version)
    if value is _MISSING:
        try:
            with _create_lock(alias, key, version, wait):
                if (value := cache.get(key, _MISSING, version)) is _MISSING:
                    value = default() if callable(default) else default
                    if not cache.add(key, value, timeout, version):  # an unlocked writer set `key`
                        value = cache.get(key, value, version)
        except LockLost:
            if value is _MISSING:  # otherwise the loss can only have caused a second computation
                raise
    return value


@overload
async def aget_or_set[T](
    key: str,
    default: Callable[[], Awaitable[T]],
    timeout: float | None = ...,
    version: int | None = ...,
    *,
    alias: str = ...,
    wait: Duration | None = ...,
) -> T: ...
@overload
async def aget_or_set[T](
    key: str,
    default: Callable[[], T],
    timeout: float | None = ...,
    version: int | None = ...,
    *,
    alias: str = ...,
    wait: Duration | None = ...,
) -> T: ...
@overload
async def aget_or_set[T](
    key: str,
    default: T,
    timeout: float | None = ...,
    version: int | None = ...,
    *,
    alias: str = ...,
    wait: Duration | None = ...,
) -> T: ...
async def aget_or_set(
    key: str,
    default: object,
    timeout: float | None = DEFAULT_TIMEOUT,
    version: int | None = None,
    *,
    alias: str = DEFAULT_CACHE_ALIAS,
    wait: Duration | None = 30,
) -> Any:
    """As `get_or_set`. `default` may be async. A sync `default` runs in `sync_to_async`."""
    cache = caches[alias]
    value = await cache.aget(key, _MISSING, version)
    if value is _MISSING:
        try:
            async with _create_lock(alias, key, version, wait):
                value = await cache.aget(key, _MISSING, version)
                if value is _MISSING:
                    value = await _compute_default(default)
                    if not await cache.aadd(key, value, timeout, version):
                        value = await cache.aget(key, value, version)
        except LockLost:
            if value is _MISSING:
                raise
    return value


async def _compute_default(default: object) -> object:
    if callable(default):
        default = default() if iscoroutinefunction(default) else await sync_to_async(default)()
    return await default if isawaitable(default) else default


def _create_lock(alias: str, key: str, version: int | None, wait: Duration | None) -> Lock:
    name = f"cache:{alias}:{caches[alias].make_key(key, version)}"[:_MAX_NAME_LENGTH]
    options = parse_options({"wait": wait, "using": None})
    return create_lock_for([name], options, "cache:{alias}:{key}")
