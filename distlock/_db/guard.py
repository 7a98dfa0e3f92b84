"""Routes each statement of a connection through the checks and fences of the holds in scope."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import ref

from django.db import DatabaseError, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from distlock._conf.options import ALL_DATABASES
from distlock._holds import scope

from . import autocommit, boundaries, commits, fence
from .backends import get_backend
from .origins import Origin, find_origin
from .statements import (
    CONTROL,
    Kind,
    Run,
    Statement,
    classify_sql,
    render_query,
    split_script,
)
from .transaction import Transaction
from .typed import Connection, Cursor

_CACHE_SIZE, _MAX_CACHED_LENGTH = 1024, 10_000

#: Caches each recent statement's classification by SQL text, which determines its effects.
known_statements: dict[str, tuple[Kind, Origin]] = {}
#: The guards, of any thread, whose connection may have a transaction.
transactional_guards: set[ref[Guard]] = set()


def get_guard(connection: BaseDatabaseWrapper) -> Guard | None:
    """Return the `Guard` of `connection`, or `None` before the first connect."""
    return getattr(connection, "_distlock", None)


def get_open_transactions(using: str | None) -> list[Transaction]:
    """Return this thread's transactions on the databases that the option `using` selects."""
    if not (using and transactional_guards):  # the lookup adds 10% to an uncontended lock
        return []
    is_all = using == ALL_DATABASES
    selected = connections.all(initialized_only=True) if is_all else [connections[using]]
    return [
        guard.get_transaction() for guard in map(get_guard, selected) if guard and guard.is_open()
    ]


def is_in_transaction() -> bool:
    """Return whether this thread is in a transaction, a `TestCase` or an `on_commit` callback."""
    return any(
        guard and (guard.is_open() or guard.is_in_test() or guard.callback_transactions)
        for guard in map(get_guard, connections.all(initialized_only=True))
    )


class Guard:
    """The state of one connection. The functions in `boundaries` begin and end `current`."""

    def __init__(
        self, connection: Connection, watch_test_blocks: Callable[[Guard], object]
    ) -> None:
        self.connection, self.backend = connection, get_backend(connection)
        self._watch_test_blocks = watch_test_blocks
        self.reference = ref(self, transactional_guards.discard)
        #: The open transaction, created lazily by `get_transaction`.
        self.current: Transaction | None = None
        #: The numbers of statements and of writes that ran before `current` was created.
        self.idle_query_count = self.idle_write_count = 0
        #: Whether atomic() disabled autocommit, and so will re-enable it and run the callbacks.
        self.is_begun_by_atomic = False
        #: The transaction that has ended, kept until atomic() re-enables autocommit.
        self.ended: Transaction | None = None
        #: The transactions whose `on_commit` callbacks are running, innermost first.
        self.callback_transactions: tuple[Transaction, ...] = ()
        self.reset_session()

    def reset_session(self) -> None:
        #: False while Django sets up a new session.
        self.is_connected = self.connection.connection is not None
        self.is_pooled = bool(self.connection.settings_dict["OPTIONS"].get("pool"))
        self._has_session_state = False
        # A WeakSet's removal callback is Python code, which could swallow an interrupt.
        self._cursors: set[ref[object]] = set()
        self.update_transactional_guards()

    def update_transactional_guards(self) -> None:
        connection = self.connection
        if connection.connection is not None and (self.current or not connection.autocommit):
            transactional_guards.add(self.reference)
        else:
            transactional_guards.discard(self.reference)

    def is_open(self) -> bool:
        """Return whether `connection` has an open transaction, ignoring those of `TestCase`."""
        connection = self.connection
        if blocks := connection.atomic_blocks:
            return not (vars(blocks[-1])["_from_testcase"] or connection.closed_in_transaction)
        if not connection.autocommit:
            return connection.connection is not None
        if not (self.current and self.current.is_begun_by_sql):
            return False
        if self.has_driver_transaction() is False:
            boundaries.end_transaction(self, is_committed=False)  # the driver ended the transaction
        return self.current is not None

    def is_in_test(self) -> bool:
        blocks = self.connection.atomic_blocks
        return bool(blocks) and vars(blocks[0])["_from_testcase"]

    def has_driver_transaction(self) -> bool | None:
        """Return whether the driver has an open transaction, or `None` if it cannot tell."""
        return self.connection.connection and self.backend.is_in_transaction(self.connection)

    def has_failed(self) -> bool:
        return bool(self.connection.connection) and self.backend.has_failed(self.connection)

    def get_transaction(self) -> Transaction:
        """Return `current`, and create it if necessary."""
        if self.current is None:
            self.current = Transaction(self)
            if self.is_in_test() and type(self.connection.atomic_blocks) is list:
                self._watch_test_blocks(self)
        return self.current

    @property
    def has_session_state(self) -> bool:
        """Whether the session may differ from a new session, as after `SET` or an advisory lock.

        False only if the session has run nothing but Django's set-up, transaction control, and
        statements of a known `Origin`, with no execute wrapper that could have altered them.
        """
        has_state = self._has_session_state and self.is_connected
        return has_state or bool(self.connection.execute_wrappers)

    def record_session_state(self) -> None:
        self._has_session_state = True

    def track_cursor[T](self, driver_cursor: T) -> T:
        self._cursors.add(ref(driver_cursor, self._cursors.discard))
        return driver_cursor

    def is_replaceable(self) -> bool:
        """Return whether the connection is equivalent to any other connection of its pool."""
        return (
            self.is_pooled
            and self.connection.autocommit
            and not (self.has_session_state or self.has_driver_transaction())
            and all(getattr(cursor(), "closed", True) for cursor in list(self._cursors))
        )

    def execute(
        self, cursor: Cursor, run: Run, sql: object, params: Any, many: bool, *unused: object
    ) -> object:
        """Check and fence the holds in scope, and send `sql` through Django's method `run`."""
        text = sql if type(sql) is str else render_query(sql, cursor.cursor)
        kind, origin = self._classify_statement(cursor, text)
        if kind in CONTROL:
            return boundaries.execute_control_statement(self, kind, text, partial(run, sql, params))
        if not origin or self.connection.execute_wrappers:
            self._has_session_state = True
        if kind is Kind.SETTING:
            return run(sql, params)
        if kind is Kind.SCRIPT:
            return self._execute_script(cursor, run, sql, text, params, many)

        # In a transaction, `may_write` affects only write tracking. Every statement is fenced.
        innermost = scope.get_innermost()
        may_write = kind is not Kind.READ or (
            origin is not Origin.MANAGED if innermost else not origin
        )
        if innermost and fence.rolled_back_holds:
            fence.reject_rolled_back_holds(self.connection)
        if self.is_open():
            statement = Statement(cursor, kind, may_write, run, sql, params, many, origin)
            transaction = self.get_transaction()
            try:
                if not transaction.prepare_statement(statement):
                    statement.send()
            except DatabaseError as error:
                transaction.handle_error(error)
                raise
            transaction.record_statement(statement)
            return statement.result
        if innermost:
            # The statement may be sent twice, so `params` must not be an iterator.
            params = list(params) if many else params
            return autocommit.execute(
                self, Statement(cursor, kind, may_write, run, sql, params, many, origin)
            )
        result = run(sql, params)
        if may_write:
            commits.record_write(under_lock=False)
        return result

    @contextmanager
    def fence_call(self, cursor: Cursor, kind: Kind) -> Iterator[None]:
        """Fence a `cursor` method other than `execute`, such as `copy`, as a write."""
        self._has_session_state = True
        statement = Statement(cursor, kind, may_write=True)
        fence.reject_rolled_back_holds(self.connection)
        if kind is Kind.SCRIPT:
            fence.reject_under_fence(
                self.connection,
                "executescript() commits first, so its statements would not be fenced. Send each "
                "with execute().",
            )
        if not self.is_open():
            with autocommit.fence_write(self, statement):
                yield
            return
        transaction = self.get_transaction()
        try:
            transaction.prepare_statement(statement)
            yield
        except DatabaseError as error:
            transaction.handle_error(error)
            raise
        transaction.record_statement(statement)

    def _classify_statement(self, cursor: Cursor, text: str) -> tuple[Kind, Origin]:
        if not (known := known_statements.get(text)):
            kind = classify_sql(text)
            known = kind, find_origin(cursor, text, kind is Kind.READ)
            if len(known_statements) >= _CACHE_SIZE:
                known_statements.clear()
            if len(text) <= _MAX_CACHED_LENGTH:
                known_statements[text] = known
        # django-tenants sets its search_path again for each cursor, from `schema_name`.
        if not self.is_connected or (
            known[0] is Kind.SETTING and getattr(self.connection, "_setting_search_path", False)
        ):
            return known[0], Origin.MANAGED
        return known

    def _execute_script(
        self, cursor: Cursor, run: Run, sql: object, text: str, params: object, many: bool
    ) -> object:
        """Send the control statements of `text` separately, so that its body can be fenced."""
        if not (
            scope.has_open_hold(self.connection.alias) or (self.current and self.current.holds)
        ):
            result = run(sql, params)
            if self.has_driver_transaction():
                boundaries.record_begin(self)
            return result
        was_open = self.is_open() or self.is_in_test()
        opening, body, closing = split_script(text, was_open)
        other: Any  # the caller's cursor keeps the results of `body`
        with self.connection.cursor() as other:
            send = partial(self.execute, other, other._execute, params=None, many=False)
            try:
                for statement in opening:
                    send(statement)
                result = self.execute(cursor, run, body, params, many) if body else None
                for statement in closing:
                    send(statement)
            except BaseException:
                if self.is_open() and not was_open:
                    send("ROLLBACK")
                raise
        return result
