"""Reads `maxmemory-policy`. Every policy but "noeviction" can evict lock keys, which have a TTL."""

import re

from redis import ResponseError

from distlock._conf.process import get_process
from distlock._core.runtime import Runtime
from distlock._redis.commands import create_command
from distlock._redis.server import Server
from distlock.exceptions import LockUnavailable

#: The commands that report the policy. Managed services disable CONFIG, and some disable INFO.
_COMMANDS = (create_command("INFO", "memory"), create_command("CONFIG", "GET", "maxmemory-policy"))
_POLICY = re.compile(rb"maxmemory[_-]policy:([\w-]+)")


def get_eviction_policy() -> str | None:
    """Return the first primary's policy that can evict keys, or `None`; raise `LockUnavailable`."""
    return find_evicting_policy(get_eviction_policies())


def find_evicting_policy(policies: list[str | None]) -> str | None:
    return next((policy for policy in policies if policy not in (None, "noeviction")), None)


def get_eviction_policies() -> list[str | None]:
    """Return each primary's policy (`None` if unreadable), or raise `LockUnavailable`."""
    runtime = get_process().runtime
    return [_read_policy(runtime, server) for server in runtime.get_primaries()]


def _read_policy(runtime: Runtime, server: Server) -> str | None:
    for command in _COMMANDS:
        try:
            reply = runtime.call(command, server=server)
        except LockUnavailable as error:
            if isinstance(error.__cause__, ResponseError):
                continue
            raise
        if match := _POLICY.search(b":".join(reply) if isinstance(reply, list) else reply):
            return match[1].decode()
    return None
