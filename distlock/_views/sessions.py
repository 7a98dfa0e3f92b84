"""Saves a session under a view's lock.

Middleware loads the session before the lock is held and saves all session data afterwards, which
would overwrite the changes of other holders. So each save merges only this request's changes into
the stored data. A change made outside the lock is rejected if another request's change conflicts.
"""

from collections.abc import Awaitable, Callable
from contextlib import nullcontext, suppress
from datetime import datetime
from time import time

from asgiref.sync import sync_to_async
from django.conf import settings
from django.contrib.sessions.backends import db
from django.contrib.sessions.backends.base import SessionBase, UpdateError
from django.contrib.sessions.exceptions import SessionInterrupted
from django.core.exceptions import BadRequest, PermissionDenied, SuspiciousOperation
from django.db import connections, router, transaction
from django.http import Http404

from distlock._async import run_in_thread
from distlock._conf.options import ALL_DATABASES
from distlock._db.guard import get_guard, get_open_transactions
from distlock._lock import Lock, copy_lock
from distlock._logging import logger
from distlock._patches.sessions import SessionData, get_baseline, get_data, set_baseline
from distlock._redis.wakeups import Wakeup
from distlock.exceptions import LockBusy, LockError

_ABSENT = object()
_SECONDS_PER_YEAR = 365 * 24 * 3600


class LockedSession:
    """Overrides `save` on one session. The middleware calls `save` before setting the cookie."""

    def __init__(self, session: SessionBase) -> None:
        self._session = session
        #: The lock for a save after the view. `None` until the view has exited or been rejected.
        self.lock: Lock | None = None
        #: The number of locked views that are running.
        self._depth = 0
        self._was_saved = self._has_run_view = False
        #: The session's data baseline from before a save whose transaction has not committed.
        self._committed_baseline: SessionData | None = None
        vars(session).update(
            _distlock_locked=self, save=self._save, asave=sync_to_async(self._save)
        )

    @classmethod
    def get_or_create(cls, session: SessionBase) -> LockedSession:
        return vars(session).get("_distlock_locked") or cls(session)

    def reload(self, lock_name: str) -> None:
        """Reload the session under the lock. Raise `LockBusy` for `lock_name` on a conflict."""
        session = self._session
        if session.session_key and (
            conflicts := self._merge_changes(session.load(), overwrite=False)
        ):
            logger.warning("A request was rejected with 409. %s", _describe_conflicts(conflicts))
            raise LockBusy(lock_name, "a request that has changed the same session key")

    async def run_view(
        self, view: Callable[[], Awaitable[object]], lock: Lock, wakeup_type: type[Wakeup]
    ) -> object:
        try:
            self._depth += 1
            self._has_run_view = True
            response = await view()
        except Exception as error:
            await run_in_thread(wakeup_type, self._save_after_error, error)
            raise
        else:
            await run_in_thread(wakeup_type, self.save_under_lock, response)
            return response
        finally:
            self._depth -= 1
            self.lock = copy_lock(lock, min_hold=0)

    def save_under_lock(self, result: object) -> None:
        """Save the session if the middleware would for `result`, a response or an exception."""
        session = self._session
        if self._was_saved and not self._has_changed():
            return
        needs_save = session.modified or settings.SESSION_SAVE_EVERY_REQUEST
        if needs_save and not session.is_empty() and _get_status(result) < 500:
            try:
                self._merge_and_save(overwrite=True)
            except UpdateError:
                raise SessionInterrupted("The session was deleted during the request.") from None

    def _save_after_error(self, error: Exception) -> None:
        """Save the session, unless the view's `error` will roll back an open transaction."""
        if not get_open_transactions(ALL_DATABASES):
            with suppress(Exception):  # `error` propagates, and the middleware saves again
                self.save_under_lock(error)

    def _save(self, must_create: bool = False) -> None:
        session = self._session
        if must_create or not session.session_key:
            self._committed_baseline = None
            type(session).save(session, must_create)
        elif self._depth or not self.lock:
            self._merge_and_save(overwrite=True)
        else:
            self._save_after_view(self.lock)

    def _save_after_view(self, lock: Lock) -> None:
        if self._committed_baseline is not None and not self._is_in_transaction():
            set_baseline(self._session, self._committed_baseline)  # the save was rolled back
            self._committed_baseline = None
        if not self._has_changed():
            return
        conflicts: list[str] = []
        try:
            with lock:
                conflicts = self._merge_and_save(overwrite=False)
        except LockError:
            if self._has_run_view and self._has_changed():  # a rejected request has no effect
                conflicts = self._merge_and_save(overwrite=False)
        if conflicts and self._has_run_view:
            error = LockError(f"The session was not saved. {_describe_conflicts(conflicts)}")
            error.after_commit = True
            raise error

    def _merge_and_save(self, overwrite: bool) -> list[str]:
        """Merge and save the session. On a conflict, save nothing and return the session keys."""
        session, alias = self._session, self._get_alias()
        # The row lock serializes this save with saves under another lock or under no lock.
        with transaction.atomic(alias, savepoint=False) if alias else nullcontext():
            stored = self._load_for_update(alias) if session.session_key else {}
            if stored is not None:
                if session.session_key and (conflicts := self._merge_changes(stored, overwrite)):
                    return conflicts
                baseline = get_baseline(session)
                type(session).save(session)
        if stored is None:  # raising inside `atomic` would break an enclosing transaction
            raise UpdateError
        self._was_saved = True
        if self._is_in_transaction():
            if self._committed_baseline is None:
                self._committed_baseline = baseline
            transaction.on_commit(self._confirm_commit, alias, robust=True)
        return []

    def _confirm_commit(self) -> None:
        self._committed_baseline = None

    def _load_for_update(self, alias: str | None) -> SessionData | None:
        """Return the session data stored in `alias`, or `None` if the session is deleted."""
        session, key = self._session, self._session.session_key
        if isinstance(session, db.SessionStore):
            row = (
                session.model.objects.using(alias)
                .select_for_update()
                .filter(session_key=key)
                .first()
            )
            return session.decode(row.session_data) if row else None
        data = dict(session.load())
        return data if session.session_key == key else None  # load() clears a missing key

    def _merge_changes(self, stored: SessionData, overwrite: bool) -> list[str]:
        """Apply this request's changes to `stored`, or else return the conflicting keys."""
        data, baseline = get_data(self._session), get_baseline(self._session)
        changes = {
            key: value
            for key in data.keys() | baseline.keys()
            if (value := data.get(key, _ABSENT)) != baseline.get(key, _ABSENT)
        }
        conflicts = [
            key
            for key, value in changes.items()
            if not overwrite
            and (stored_value := stored.get(key, _ABSENT)) != baseline.get(key, _ABSENT)
            and not _can_overwrite(key, value, stored_value)
        ]
        if not conflicts:
            set_baseline(self._session, stored)
            # An unchanged value keeps its identity, since the view may reference that object.
            unchanged = {k: v for k, v in data.items() if stored.get(k, _ABSENT) == v}
            merged = {k: v for k, v in (stored | unchanged | changes).items() if v is not _ABSENT}
            vars(self._session)["_session_cache"] = merged
        return conflicts

    def _has_changed(self) -> bool:
        return get_data(self._session) != get_baseline(self._session)

    def _get_alias(self) -> str | None:
        session = self._session
        return router.db_for_write(session.model) if isinstance(session, db.SessionStore) else None

    def _is_in_transaction(self) -> bool:
        """Return whether a save could be rolled back. The transaction of `TestCase` is ignored."""
        if not (alias := self._get_alias()):
            return False
        guard = get_guard(connections[alias])
        return connections[alias].in_atomic_block and not (guard and guard.is_in_test())


def _can_overwrite(key: object, value: object, stored_value: object) -> bool:
    """Return whether `value` can replace a concurrent `stored_value` without a lost update."""
    if str(key).startswith("_"):  # Django's internal keys, such as _messages
        return True
    # Equal numbers or containers still conflict: two requests may both increment 1 to 2.
    if value == stored_value and not (
        type(value) in (int, float) or isinstance(value, list | dict)
    ):
        return True
    return _is_timestamp(value) and _is_timestamp(stored_value)


def _is_timestamp(value: object) -> bool:
    if isinstance(value, str):
        with suppress(ValueError):
            return bool(datetime.fromisoformat(value))
    if isinstance(value, int | float):  # Unix time, in seconds or milliseconds
        earliest, latest = time() - _SECONDS_PER_YEAR, time() + _SECONDS_PER_YEAR
        return earliest < value < latest or earliest * 1000 < value < latest * 1000
    return isinstance(value, datetime)


def _describe_conflicts(keys: list[str]) -> str:
    return (
        f"The session keys {sorted(map(str, keys))} were changed outside the view's lock, and "
        "another request has changed them too. Change them inside the locked view, and with "
        "ATOMIC_REQUESTS return the error response and do not raise it. If the last writer may "
        "win, start the key with an underscore."
    )


def _get_status(result: object) -> int:
    if isinstance(result, BadRequest | Http404 | PermissionDenied | SuspiciousOperation):
        return 400
    # The exceptions of DRF and Ninja also have a `status_code`.
    return getattr(result, "status_code", 500 if isinstance(result, Exception) else 200)
