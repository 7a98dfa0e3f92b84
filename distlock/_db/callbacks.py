"""An `on_commit` callback runs under the holds that were in scope at its registration.

A hold whose block ended before the commit, as with `ATOMIC_REQUESTS`, is retained and reopened.
"""

from collections.abc import Callable
from functools import partial

from distlock._holds import scope
from distlock._holds.state import RETAINED

from .transaction import Transaction
from .typed import Connection


class _Savepoints(set[str]):
    """The savepoint ids of a `run_on_commit` entry, extended with the callback's scope.

    The callback is not wrapped until the commit, since other code searches `run_on_commit` for it.
    """

    registration_scope: scope.Scope


def record_scope(connection: Connection) -> None:
    """Attach the current scope to the callback that was registered last."""
    savepoint_ids, callback, robust = connection.run_on_commit[-1]
    savepoints = _Savepoints(savepoint_ids)
    savepoints.registration_scope = scope.get_innermost()
    connection.run_on_commit[-1] = savepoints, callback, robust


def wrap_callbacks(transaction: Transaction) -> None:
    """Wrap the `on_commit` callbacks of `transaction`, after its commit and before they run."""
    entries = transaction.connection.run_on_commit
    for index, (savepoints, callback, robust) in enumerate(entries):
        if isinstance(savepoints, _Savepoints):
            wrapper = partial(_run_callback, callback, savepoints.registration_scope, transaction)
            # Django logs `__qualname__` if a robust callback fails.
            vars(wrapper)["__qualname__"] = getattr(callback, "__qualname__", callback)
            entries[index] = savepoints, wrapper, robust


def _run_callback(
    callback: Callable[[], object], registration_scope: scope.Scope, transaction: Transaction
) -> None:
    holds, current = scope.list_holds(registration_scope), set(scope.get_holds())
    retained = [hold for hold in holds if hold.status is RETAINED and transaction in hold.retainers]
    try:
        for hold in retained:
            hold.reopen()
        with scope.activate_holds(
            *[hold for hold in holds if hold.is_open and hold not in current]
        ):
            callback()
    finally:
        for hold in retained:
            hold.close()
