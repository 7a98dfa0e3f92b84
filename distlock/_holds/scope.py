"""The context of the running code: the owner of its locks, and the holds that guard it.

The holds are a linked list in a context variable. The list keeps an otherwise unreferenced hold
alive, so a hold ends with its thread or task. A spawned task inherits the list and is guarded by
its holds, but does not own them. The owner is therefore not a context variable.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar, Token
from typing import TYPE_CHECKING
from weakref import ref

from asgiref.sync import AsyncToSync, SyncToAsync, get_current_task

from distlock._async import find_running_loop
from distlock.exceptions import LockLost

from .grant import Grant, Owner, owned_grants

if TYPE_CHECKING:
    from .state import HoldState

#: The innermost hold, the enclosing scope, and the number of holds.
type Scope = tuple[HoldState, Scope, int] | None

_scope: ContextVar[Scope] = ContextVar("distlock_scope", default=None)
get_innermost = _scope.get
_unguarded: ContextVar[frozenset[Grant]] = ContextVar("distlock_unguarded", default=frozenset())

#: Maps each task that `async_to_sync` has started to the owner that waits for the task.
delegated_owners: dict[Owner, Owner] = {}
#: Empty unless this thread runs a `sync_to_async` call. Used only to skip a slow task lookup.
_asgiref_local = getattr(SyncToAsync, "threadlocal", AsyncToSync)


def get_current_owner() -> Owner:
    """Return this thread or task, or its caller across `sync_to_async` and `async_to_sync`."""
    # On a plain thread, get_current_task() raises and catches an exception, which is slow.
    if (find_running_loop() or _asgiref_local.__dict__) and (task := get_current_task()):
        owner: Owner = ref(task)
        return delegated_owners.get(owner, owner)
    return ref(threading.current_thread())


def get_holds() -> list[HoldState]:
    """Return the holds in scope, outermost first, including closed holds."""
    return list_holds(get_innermost())


def list_holds(scope: Scope) -> list[HoldState]:
    holds = []
    while scope:
        holds.append(scope[0])
        scope = scope[1]
    return holds[::-1]


def has_open_hold(alias: str | None = None) -> bool:
    """Return whether an open hold in scope guards `alias`, or by default any database."""
    scope = get_innermost()
    while scope:
        hold = scope[0]
        if hold.is_open and (hold.guards_database(alias) if alias else hold.options.using):
            return True
        scope = scope[1]
    return False


def is_guarding(hold: HoldState, alias: str) -> bool:
    """Return whether `hold`, which is in scope, guards this thread's queries on `alias`.

    Raises `LockLost` in a `sync_to_async` thread that has continued after its task's cancellation.
    """
    if not hold.guards_database(alias):
        return False
    if hold.is_open:
        return not is_unguarded(hold)
    task = hold.exited_by and get_current_task()
    if task and hold.exited_by and (hold.exited_by() is task or task.cancelled()):
        raise LockLost(hold.name, "the task that held it has moved on")
    return False


def is_unguarded(hold: HoldState) -> bool:
    grants = _unguarded.get()
    return bool(grants) and grants.issuperset(hold.grants)


def has_unguarded_grants() -> bool:
    return bool(_unguarded.get())


@contextmanager
def suspend_guard(grants: list[Grant]) -> Iterator[None]:
    with _unguarded.set(_unguarded.get().union(grants)):
        yield


def suspend_holds() -> Token[Scope]:
    """Return a context manager in which no hold is in scope."""
    return _scope.set(None)


def add_hold(hold: HoldState) -> None:
    scope = get_innermost()
    _scope.set((hold, scope, scope[2] + 1 if scope else 1))


def remove_hold(hold: HoldState) -> bool:
    """Remove `hold`, which is closed. Return `False` unless it was the innermost hold.

    Holds closed out of order are purged once they outnumber the grants, for amortized O(1) time.
    """
    scope = get_innermost()
    if not scope:
        return False
    if scope[0] is hold:
        scope = scope[1]
        while scope and not scope[0].is_open:
            scope = scope[1]
        _scope.set(scope)
        return True
    if scope[2] > 2 * len(owned_grants) + 8:
        detach_holds(*[other for other in get_holds() if not other.is_open])
    return False


def detach_holds(*holds: HoldState) -> None:
    """Remove `holds` from this context's scope, even if they stay open in another context."""
    if detached := set(holds):
        remaining = [hold for hold in get_holds() if hold not in detached]
        _scope.set(None)
        for hold in remaining:
            add_hold(hold)


@contextmanager
def activate_holds(*holds: HoldState) -> Iterator[None]:
    try:
        for hold in holds:
            add_hold(hold)
        yield
    finally:
        detach_holds(*holds)
