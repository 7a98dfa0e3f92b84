"""Checks the DISTLOCK setting, and that Redis will not flush or evict lock keys."""

from django.core.checks import CheckMessage, Error, Warning, register
from django.core.exceptions import ImproperlyConfigured

from distlock._conf.clients import create_client_factory
from distlock._conf.settings import DEFAULTS, EXAMPLE, SOURCES, Settings, load_settings
from distlock._inspection.eviction import find_evicting_policy, get_eviction_policies
from distlock._redis.router import Client
from distlock.exceptions import LockUnavailable

from ._shared_database import find_sharing_caches


@register("distlock")
def check_settings(**kwargs: object) -> list[CheckMessage]:
    try:
        config = load_settings()
        create_client = create_client_factory(config)
    except (ImproperlyConfigured, ImportError) as error:
        return [_create_settings_error(error)]
    # Only `--deploy` calls a CLIENT factory, which may connect, as `RedisCluster()` does.
    return [] if config.source == "CLIENT" else _check_shared_database(config, create_client())


@register("distlock", deploy=True)
def check_server(**kwargs: object) -> list[CheckMessage]:
    try:
        config = load_settings()
        create_client = create_client_factory(config)
    except ImproperlyConfigured, ImportError:
        return []  # reported by check_settings()
    if config.source == "URL" and config.target.strip() == "memory://":
        return [
            Error(
                "memory:// keeps locks inside one process, so other processes are not kept out.",
                hint=f"Use it only in tests. In production, name a Redis: {EXAMPLE}",
                id="distlock.E004",
            )
        ]
    try:
        policies = get_eviction_policies()
    except ImproperlyConfigured as error:
        return [_create_settings_error(error)]
    except LockUnavailable as error:
        return [
            Warning(
                f"The eviction policy could not be checked. {error}",
                hint="Check the address and credentials in DISTLOCK, and run this check from a "
                "host that can reach Redis.",
                id="distlock.W003",
            )
        ]
    errors = _check_shared_database(config, create_client()) if config.source == "CLIENT" else []
    return [*errors, *_check_eviction(policies)]


def _create_settings_error(error: Exception) -> CheckMessage:
    return Error(
        str(error),
        hint=f"DISTLOCK takes one of {', '.join(SOURCES)}, and optionally "
        f"{', '.join(DEFAULTS)}. For example: {EXAMPLE}",
        id="distlock.E001",
    )


def _check_shared_database(config: Settings, client: Client) -> list[CheckMessage]:
    lock_alias = config.target if config.source == "CACHE_ALIAS" else None
    return [
        Error(
            f"Locks share a Redis database with the cache {alias!r}. Clearing that cache flushes "
            "the database, and would free every lock.",
            hint="Give locks a database number that no cache uses, through DISTLOCK's URL or a "
            "CACHES alias of their own. If your Redis has only one database, never clear the "
            'cache, and add "distlock.E002" to SILENCED_SYSTEM_CHECKS.',
            id="distlock.E002",
        )
        for alias in find_sharing_caches(client, lock_alias)
    ]


def _check_eviction(policies: list[str | None]) -> list[CheckMessage]:
    if policy := find_evicting_policy(policies):
        return [
            Warning(
                f"Redis's maxmemory-policy is {policy}, so it may evict locks when it is full.",
                hint="Set maxmemory-policy to noeviction. The policy covers a whole server, so "
                "if a cache needs eviction, give locks a server of their own.",
                id="distlock.W001",
            )
        ]
    if None in policies:
        return [
            Warning(
                "Redis hides its maxmemory-policy, and managed services evict by default.",
                hint="Set the policy to noeviction in your provider's console, then add "
                '"distlock.W002" to SILENCED_SYSTEM_CHECKS.',
                id="distlock.W002",
            )
        ]
    return []
