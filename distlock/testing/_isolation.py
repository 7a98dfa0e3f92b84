"""Releases the locks that a test leaks. Locks acquired before the test started are exempt."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import Any

from distlock._conf.clients import get_memory_client
from distlock._conf.process import get_process, get_running_runtime
from distlock._core.runtime import Runtime
from distlock._core.scripts import FORCE_RELEASE
from distlock._events import Event, add_subscriber
from distlock._holds import scope
from distlock._holds.grant import Grant, owned_grants
from distlock._patches import test_cases
from distlock._redis.clock import monotonic
from distlock._tasks.claims import Claim
from distlock.exceptions import LockUnavailable

#: The creation time and cleanup callback of each `min_hold` or claim, which outlive their holders.
_cleanups: list[tuple[float, Callable[[], None]]] = []


def watch_test_cases() -> None:
    track_records()
    test_cases.install(release_leaked_locks)


@cache
def track_records() -> None:
    acquire_claim = Claim.acquire

    def track_claim(claim: Claim, *args: Any, **kwargs: Any) -> object:
        _cleanups.append((monotonic(), partial(_clear_claim, claim, get_process().runtime)))
        return acquire_claim(claim, *args, **kwargs)

    Claim.acquire = track_claim  # type: ignore[assignment,method-assign]
    add_subscriber(_track_min_hold, "acquired")


def release_leaked_holds(since: float) -> None:
    """Release this thread's holds granted after `since`, so that test teardown is not fenced."""
    leaked = [hold for hold in scope.get_holds() if hold.grants[0].granted_at >= since]
    for hold in reversed(leaked):
        if hold.is_open:
            hold.release_in_background()
        scope.remove_hold(hold)
    _wait_for_releases([grant for hold in leaked for grant in hold.grants])


def release_leaked_locks(since: float) -> None:
    """Release the locks and claims that this process acquired after the monotonic time `since`."""
    release_leaked_holds(since)
    leaked = [grant for grant in list(owned_grants.values()) if grant.granted_at >= since]
    for grant in leaked:
        grant.remove_from_owner()
        grant.is_loss_reported = True
        grant.mark_lost("the test that acquired it has ended")
        grant.runtime.renewer.release_in_background(grant)
    _wait_for_releases(leaked)

    with suppress(LockUnavailable):  # stop at the first failure, to avoid repeated timeouts
        while _cleanups and _cleanups[-1][0] >= since:
            _cleanups.pop()[1]()
    _cleanups[:] = [entry for entry in _cleanups if entry[0] < since]

    if get_memory_client.cache_info().currsize:
        client = get_memory_client()
        for key in set(client.keys()) - {grant.key for grant in list(owned_grants.values())}:
            client.delete(key)


def _track_min_hold(event: Event) -> None:
    if isinstance(grant := event.source, Grant) and grant.options.min_hold:
        _cleanups.append((monotonic(), partial(_force_release, grant)))


def _force_release(grant: Grant) -> None:
    grant.runtime.call(FORCE_RELEASE(grant.key, b"test:%d" % grant.fence, grant.fence))


def _clear_claim(claim: Claim, runtime: Runtime) -> None:
    # After `override_settings` ends, the current runtime may use a different Redis server.
    if get_running_runtime() is runtime and get_process().runtime is runtime:
        claim.clear()


def _wait_for_releases(grants: list[Grant]) -> None:
    for runtime in {grant.runtime for grant in grants}:
        runtime.wait_for_releases()
