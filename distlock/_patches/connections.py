"""Passes each database connection's statements and transaction boundaries to its `Guard`.

Django has no hook for a rollback. Execute wrappers never receive COMMIT or COPY, and would expose
the fence SQL that is sent with a statement to the project's own wrappers.

These patches run for every query, so each has a fast path for a connection that is *idle*: no hold
is in scope, and its guard has no `Transaction`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial, wraps
from typing import Any, SupportsIndex

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created
from django.db.backends.utils import CursorWrapper
from django.db.transaction import Atomic

from distlock._db import boundaries, callbacks, commits
from distlock._db.guard import Guard, get_guard, known_statements, transactional_guards
from distlock._db.statements import Kind, Run
from distlock._db.typed import Connection, Cursor
from distlock._holds.scope import get_innermost

_READ, _WRITE = Kind.READ, Kind.WRITE
_UNKNOWN, _get_commits = (None, None), commits.current.get


@cache
def install() -> None:
    Connection._distlock, Connection._distlock_pin_count = None, 0  # type: ignore[assignment]
    _patch_execute()
    _patch_transactions()
    attach_guards()


def attach_guards() -> None:
    connection_created.connect(_attach_guard, dispatch_uid=__name__)
    # Run `_attach_guard` first, so that the guard receives the SQL of all other receivers.
    connection_created.receivers.sort(key=lambda entry: entry[0][0] != __name__)
    connection_created.sender_receivers_cache.clear()
    for connection in connections.all(initialized_only=True):
        if connection.connection is not None:
            _attach_guard(connection).record_session_state()  # earlier SQL was not tracked


def _attach_guard(connection: Any, **kwargs: object) -> Guard:
    if guard := get_guard(connection):
        guard.reset_session()
        return guard
    guard = connection._distlock = Guard(connection, _TestBlocks)
    _patch_other_methods(CursorWrapper)
    if guard.is_pooled:
        create_cursor = connection.create_cursor
        connection.create_cursor = lambda *args, **kw: guard.track_cursor(
            create_cursor(*args, **kw)
        )
    return guard


def _replace_method[F: Callable[..., object]](owner: type, method: F) -> None:
    setattr(owner, method.__name__, wraps(getattr(owner, method.__name__))(method))


def _patch_execute() -> None:
    original = vars(CursorWrapper)["_execute_with_wrappers"]

    def _execute_with_wrappers(
        cursor: Cursor, sql: object, params: object, many: bool, executor: Run
    ) -> object:
        connection = cursor.db
        if (guard := connection._distlock) is None:
            return original(cursor, sql, params, many, executor)
        if connection.execute_wrappers:
            return original(cursor, sql, params, many, partial(guard.execute, cursor, executor))
        if guard.current is None and get_innermost() is None and type(sql) is str:
            if sql == "BEGIN" and guard.is_begun_by_atomic:  # Django's own BEGIN on SQLite
                return executor(sql, params)
            kind, origin = known_statements.get(sql) or _UNKNOWN
            if origin and (kind is _READ or (kind is _WRITE and not _get_commits())):
                guard.idle_query_count += 1
                guard.idle_write_count += kind is _WRITE
                return executor(sql, params)
        return guard.execute(cursor, executor, sql, params, many)

    _replace_method(CursorWrapper, _execute_with_wrappers)


def _patch_transactions() -> None:
    originals = dict(vars(BaseDatabaseWrapper))
    django_commit, django_set_autocommit = Connection.commit, Connection.set_autocommit

    def set_autocommit(
        connection: Connection,
        autocommit: bool,
        force_begin_transaction_with_broken_autocommit: bool = False,
    ) -> None:
        is_atomic = force_begin_transaction_with_broken_autocommit  # set only by atomic()
        guard = connection._distlock
        if guard is None:
            if connection.connection is None and not autocommit:
                connection.ensure_connection()  # attaches the guard
                return set_autocommit(connection, autocommit, is_atomic)
            return django_set_autocommit(connection, autocommit, is_atomic)
        if guard.current or guard.ended or get_innermost() or not guard.is_connected:
            send = partial(django_set_autocommit, connection, autocommit, is_atomic)
            return boundaries.set_autocommit(guard, send, autocommit, is_atomic)
        if connection.autocommit:
            guard.idle_query_count = guard.idle_write_count = 0
        try:
            guard.is_begun_by_atomic = is_atomic
            return django_set_autocommit(connection, autocommit, is_atomic)
        finally:  # a health check or an on_commit callback may have changed the autocommit state
            if connection.autocommit:
                guard.is_begun_by_atomic = False
                transactional_guards.discard(guard.reference)
            else:
                guard.is_begun_by_atomic = is_atomic
                transactional_guards.add(guard.reference)

    def commit(connection: Connection) -> None:
        if (guard := connection._distlock) is None:
            django_commit(connection)
        elif guard.current or connection.run_on_commit or get_innermost():
            connection.validate_no_atomic_block()
            boundaries.commit(guard, partial(django_commit, connection), connection.rollback)
        else:
            django_commit(connection)
            guard.idle_query_count = guard.idle_write_count = 0

    def rollback(connection: Connection) -> None:
        connection.validate_no_atomic_block()
        send = partial(originals["rollback"], connection)
        boundaries.roll_back(guard, send) if (guard := connection._distlock) else send()

    def close(connection: Connection) -> None:
        send = partial(originals["close"], connection)
        boundaries.close(guard, send) if (guard := connection._distlock) else send()

    def set_rollback(connection: Connection, rollback: bool) -> None:
        originals["set_rollback"](connection, rollback)
        if (guard := connection._distlock) and guard.is_open():
            guard.get_transaction().is_rollback_requested = rollback

    def on_commit(connection: Connection, func: Callable[[], object], robust: bool = False) -> None:
        index = len(connection.run_on_commit)
        originals["on_commit"](connection, func, robust)
        if get_innermost() and len(connection.run_on_commit) > index:
            callbacks.record_scope(connection)

    def close_if_unusable_or_obsolete(connection: Connection) -> None:
        # Channels calls this method around each sync call, which would end an async transaction.
        if not connection._distlock_pin_count:
            originals["close_if_unusable_or_obsolete"](connection)

    for method in (
        set_autocommit,
        commit,
        rollback,
        close,
        set_rollback,
        on_commit,
        close_if_unusable_or_obsolete,
    ):
        _replace_method(BaseDatabaseWrapper, method)


class _TestBlocks(list[Atomic]):
    """Detects the end of an `atomic(savepoint=False)` block under TestCase, which sends no SQL."""

    def __init__(self, guard: Guard) -> None:
        super().__init__(guard.connection.atomic_blocks)
        self._guard, guard.connection.atomic_blocks = guard, self

    def pop(self, index: SupportsIndex = -1) -> Atomic:
        block, connection = super().pop(index), self._guard.connection
        if not self:  # the test has ended, and the next test may not be a TestCase
            connection.atomic_blocks = []
        elif not self._guard.is_open() and connection.savepoint_ids[-1] is None:
            boundaries.end_transaction(self._guard, is_committed=not connection.needs_rollback)
        return block


def _fence_call(kind: Kind, cursor: Cursor, method: Callable[[], object]) -> object:
    with cursor.db._distlock.fence_call(cursor, kind):
        return method()


@contextmanager
def _fence_copy(cursor: Cursor, method: Callable[[], Any]) -> Iterator[object]:
    with cursor.db._distlock.fence_call(cursor, Kind.OTHER), method() as copy:
        yield copy


def _fence_stream(cursor: Cursor, method: Callable[[], Iterator[object]]) -> Iterator[object]:
    with cursor.db._distlock.fence_call(cursor, Kind.OTHER):
        yield from method()


#: The cursor methods, other than `execute`, that send a statement.
_OTHER_METHODS: dict[str, Callable[..., object]] = {
    "callproc": partial(_fence_call, Kind.MAY_COMMIT),
    "executescript": partial(_fence_call, Kind.SCRIPT),
    **dict.fromkeys(["copy_expert", "copy_from", "copy_to"], partial(_fence_call, Kind.OTHER)),
    "copy": _fence_copy,
    "stream": _fence_stream,
}


class _FencedMethod:
    """Fences the cursor method `name`: Django's `original`, or else the driver's method."""

    def __init__(self, name: str, original: Callable[..., object] | None) -> None:
        self._name, self._original = name, original

    def __get__(self, cursor: Cursor | None, owner: object = None) -> object:
        if cursor is None:
            return self
        original, fence = self._original, _OTHER_METHODS[self._name]
        method = partial(original, cursor) if original else getattr(cursor.cursor, self._name)
        if cursor.db._distlock is None:
            return method
        return lambda *args, **kwargs: fence(cursor, partial(method, *args, **kwargs))

    def __call__(self, cursor: Cursor, /, *args: object, **kwargs: object) -> object:
        return self.__get__(cursor)(*args, **kwargs)  # type: ignore[operator]


def _patch_other_methods(cursor_class: type[CursorWrapper]) -> None:
    """Patch `_OTHER_METHODS` on `cursor_class` and its subclasses, which may override them."""
    for name in _OTHER_METHODS:
        original = vars(cursor_class).get(name)
        if not isinstance(original, _FencedMethod) and (original or cursor_class is CursorWrapper):
            setattr(cursor_class, name, _FencedMethod(name, original))
    for subclass in cursor_class.__subclasses__():
        _patch_other_methods(subclass)
