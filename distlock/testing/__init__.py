"""Helpers for a project's tests, on `memory://` or on a real Redis."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch
from weakref import ref

from django.test.utils import TestContextDecorator
from redis.exceptions import ConnectionError as RedisConnectionError

from distlock._conf.names import Name, clean_names
from distlock._conf.process import get_process
from distlock._core.attempts import EXCLUSIVE, RELEASING_IN_BACKGROUND, GrantOptions
from distlock._core.runtime import Runtime
from distlock._events import Event, add_subscriber, remove_subscriber
from distlock._holds import scope
from distlock._holds.grant import Grant, Owner, owned_grants
from distlock._holds.scope import get_current_owner
from distlock._inspection.locks import describe_lock, force_release, get_full_name
from distlock._redis.router import Router
from distlock._redis.server import Request, Server
from distlock._redis.wakeups import ThreadWakeup, Wakeup, run_blocking

__all__ = ["capture_locks", "held_elsewhere", "lose", "unavailable"]

_LEASE = 60


class _FakeGrant(Grant):
    def is_referenced(self) -> bool:
        return True


class _ContextDecorator(TestContextDecorator):
    def __init__(self, create_context: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._create_context = create_context
        self._stack = ExitStack()

    def enable(self) -> None:
        self._stack.enter_context(self._create_context())

    def disable(self) -> None:
        self._stack.close()


def held_elsewhere(*names: Name) -> TestContextDecorator:
    """Hold `names` as another owner, so that the test's acquisitions raise `LockBusy` at once.

    Use the result as a context manager, or to decorate a test or a `TestCase`.

    Args:
        *names: Strings or saved model instances, as for `Lock`.

    Raises:
        LockBusy: On entry, if one of `names` is already held.
    """
    clean_names(names)
    return _ContextDecorator(lambda: _hold_as_other_owner(names))


def unavailable() -> TestContextDecorator:
    """Simulate a Redis outage. The test's locks raise `LockUnavailable` without waiting.

    Use the result as a context manager, or to decorate a test or a `TestCase`.
    """
    return _ContextDecorator(_simulate_outage)


def lose(name: Name) -> None:
    """Revoke the lock `name`. Holders in this process are notified before the call returns.

    Args:
        name: A string or a saved model instance, as for `Lock`.

    Raises:
        LookupError: `name` is not held.
    """
    [full_name] = _get_full_names([name])
    holders = describe_lock(full_name).holders
    if not holders:
        raise LookupError(
            f"Nobody holds the lock {full_name!r}. Call lose() while the code under test holds it, "
            "for example as the side_effect of a mock."
        )
    grants = [g for g in list(owned_grants.values()) if g.name == full_name and not g.is_lost()]
    for grant in grants:
        grant.is_loss_reported = True  # prevent an asynchronous report by the renewer
        grant.mark_lost("distlock.testing.lose() revoked it")
    for holder in holders:
        force_release(full_name, holder.fence)
    with scope.suspend_guard(grants):
        for grant in grants:
            grant.emit_loss()


@contextmanager
def capture_locks() -> Iterator[list[str]]:
    """Yield a list of the lock names that this process acquires in the block, in order."""
    names: list[str] = []

    def record_name(event: Event) -> None:
        names.append(event.source.name)

    add_subscriber(record_name, "acquired")
    try:
        yield names
    finally:
        remove_subscriber(record_name)


def _get_full_names(names: Sequence[Name]) -> tuple[str, ...]:
    return clean_names([get_full_name(name) for name in clean_names(names)])


@contextmanager
def _hold_as_other_owner(names: tuple[Name, ...]) -> Iterator[None]:
    runtime, full_names = get_process().runtime, _get_full_names(names)
    with ExitStack() as stack:
        owner: Owner = ref(stack)
        options = GrantOptions(EXCLUSIVE, _LEASE)
        for name in full_names:
            grant = _FakeGrant((runtime, owner, name), options, None, b"held_elsewhere")
            grant.is_loss_reported = grant.overdue = (
                True  # suppresses the loss and long-hold events
            )
            run_blocking(runtime.acquire(grant, ThreadWakeup, 0))
            owned_grants[grant.identity] = grant
            stack.callback(_release_grant, grant)
        with _disable_waiting(lambda name: name in full_names):
            yield


def _release_grant(grant: Grant) -> None:
    if owned_grants.pop(grant.identity, None):
        run_blocking(grant.runtime.release(grant, ThreadWakeup))


@contextmanager
def _simulate_outage() -> Iterator[None]:
    def reject_request(router: Router, request: Request, server: Server | None = None) -> None:
        request.done(RedisConnectionError("distlock.testing.unavailable() is in effect."))

    try:
        with (
            patch.object(Server, "call_directly", return_value=None),
            patch.object(Server, "get_pipeline", return_value=None),
            patch.object(Router, "submit", reject_request),
            _disable_waiting(lambda name: True),
        ):
            yield
    finally:
        # Retry the failed releases now, without waiting for the renewer's next interval.
        runtime = get_process().runtime
        for attempt in list(runtime.renewer.attempts.values()):
            if attempt.phase is RELEASING_IN_BACKGROUND:
                runtime.renewer.release_in_background(attempt)
        runtime.wait_for_releases()


def _disable_waiting(applies_to: Callable[[str], bool]) -> AbstractContextManager[object]:
    """Disable the current owner's waits for names matching `applies_to`, which cannot succeed."""
    acquire, test_owner = Runtime.acquire, get_current_owner()

    async def acquire_without_wait(
        runtime: Runtime, grant: Grant, wakeup_type: type[Wakeup], deadline: float, *args: Any
    ) -> None:
        skips_wait = grant.owner == test_owner and applies_to(grant.name)
        await acquire(runtime, grant, wakeup_type, 0 if skips_wait else deadline, *args)

    return patch.object(Runtime, "acquire", acquire_without_wait)
