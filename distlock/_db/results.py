"""Buffers a statement's results, because the statement may run until they have been fetched."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from .typed import Cursor


class _ResultSet(NamedTuple):
    description: object
    rowcount: int
    lastrowid: int | None
    rows: Iterator[Any]


def buffer_results(wrapper: Cursor) -> None:
    """Fetch all result sets of Django's cursor `wrapper`, and keep them readable through it."""
    cursor, result_sets = wrapper.cursor, list[_ResultSet]()
    with wrapper.db.wrap_database_errors:
        while not result_sets or (hasattr(cursor, "nextset") and cursor.nextset()):
            description = cursor.description
            rows = iter(cursor.fetchall() if description else ())
            result_sets.append(_ResultSet(description, cursor.rowcount, cursor.lastrowid, rows))
    if len(result_sets) > 1 or result_sets[0].description:
        wrapper.cursor = _BufferedCursor(wrapper, result_sets)


class _BufferedCursor:
    """Serves buffered results in place of the driver's cursor, until the next statement."""

    def __init__(self, wrapper: Cursor, result_sets: list[_ResultSet]) -> None:
        self._wrapper, self._cursor, self._result_sets = wrapper, wrapper.cursor, result_sets
        # mysqlclient returns rows as a tuple, and the ORM compares the result with `()`.
        self._sequence_type: type = type(wrapper.db.features.empty_fetchmany_value)

    def __getattr__(self, name: str) -> Any:
        if name in _ResultSet._fields:
            return getattr(self._result_sets[0], name)
        if name.startswith(("execute", "callproc")):
            self._wrapper.cursor = self._cursor
        return getattr(self._cursor, name)

    def __iter__(self) -> Iterator[Any]:
        return self._result_sets[0].rows

    def fetchone(self) -> Any:
        return next(iter(self), None)

    def fetchmany(self, size: int | None = None) -> Any:
        return self._sequence_type(islice(self, self._cursor.arraysize if size is None else size))

    def fetchall(self) -> Any:
        return self._sequence_type(self)

    def nextset(self) -> bool | None:
        if len(self._result_sets) == 1:
            return None
        del self._result_sets[0]
        return True
