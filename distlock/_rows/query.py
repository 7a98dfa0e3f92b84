"""Reads the mixin's rows with `FOR UPDATE`, which also excludes writers that hold no `Lock`."""

import math
from contextlib import nullcontext
from typing import Any

from django.db import connections
from django.db.models import Model, QuerySet
from django.db.models.sql import Query

from distlock._db.fence import MIN_WAIT, DatabaseWait
from distlock._db.guard import get_guard
from distlock._db.typed import get_connection
from distlock._holds.grant import Grant
from distlock._redis.clock import monotonic


class RowQuery:
    """The queries for the rows with `keys`, built before acquisition to shorten the hold."""

    def __init__(self, rows: QuerySet[Any], keys: list[Any], alias: str, for_update: bool) -> None:
        self._alias, self._keys = alias, keys
        self._rows = self._filter_by_keys(rows)
        #: The rows to lock, and their `SKIP LOCKED` query if the database supports it.
        self._rows_to_lock: QuerySet[Any] | None = None
        self._skip_locked_rows: QuerySet[Any] | None = None
        if not (for_update and (features := connections[alias].features).has_select_for_update):
            return
        self._no_key = features.has_select_for_no_key_update
        # With joins, FOR UPDATE also locks the joined rows or is rejected, and after a wait it
        # returns stale joined values. So a queryset with joins is locked by a separate query.
        has_for_update, self._rows_to_lock = rows.query.select_for_update, self._rows
        if not (has_for_update or _is_single_table(rows.query)):
            self._rows_to_lock = self._filter_by_keys(QuerySet(rows.model))
        # Setting a lock timeout costs two round trips, so try SKIP LOCKED first.
        if len(keys) == 1 and features.has_select_for_update_skip_locked and not has_for_update:
            self._skip_locked_rows = self._select_for_update(self._rows_to_lock, skip_locked=True)

    def fetch_rows(self, grant: Grant, deadline: float) -> dict[object, Model]:
        """Return the rows by key. Raise `DoesNotExist`, or `LockBusy` after `deadline`."""
        rows = [] if self._skip_locked_rows is None else list(self._skip_locked_rows)
        if not rows and self._rows_to_lock is not None:
            rows = self._wait_for_rows(self._select_for_update(self._rows_to_lock), grant, deadline)
        if self._rows_to_lock is not self._rows:
            rows = list(self._rows)
        rows_by_key = {row.pk: row for row in rows}
        for key in self._keys:
            if key not in rows_by_key:
                model = self._rows.model
                raise model.DoesNotExist(f"No {model.__name__} has the key {key!r}.")
        return {key: rows_by_key[key] for key in self._keys}

    def _filter_by_keys(self, rows: QuerySet[Any]) -> QuerySet[Any]:
        keys, rows = self._keys, rows.using(self._alias)
        rows = rows.filter(pk=keys[0]) if len(keys) == 1 else rows.filter(pk__in=keys)
        # Lock in primary key order, as other code does, to prevent a deadlock. `Meta.ordering` may
        # join other tables, so replace the ordering unless DISTINCT ON requires it.
        needs_order = (len(keys) > 1 or rows.ordered) and not rows.query.distinct_fields
        return rows.order_by("pk") if needs_order else rows

    def _select_for_update(self, rows: QuerySet[Any], skip_locked: bool = False) -> QuerySet[Any]:
        if rows.query.select_for_update:
            return rows
        # `no_key` still allows inserts of rows with a foreign key to the locked row.
        return rows.select_for_update(no_key=self._no_key, skip_locked=skip_locked)

    def _wait_for_rows(self, rows: QuerySet[Any], grant: Grant, deadline: float) -> list[Any]:
        connection = get_connection(self._alias)
        if not (guard := get_guard(connection)):
            return list(rows)
        guard.get_transaction().prepare_query()  # the fence write has its own timeout
        timeout = max(MIN_WAIT, deadline - monotonic())
        limit = (
            nullcontext()
            if timeout == math.inf
            else guard.backend.limit_lock_wait(connection, timeout)
        )
        with DatabaseWait(connection, grant, "row"), limit:
            return list(rows)


def _is_single_table(query: Query) -> bool:
    return not (
        len(query.alias_map) > 1
        or query.select_related
        or query.annotations
        or query.extra
        or query.extra_tables
        or query.distinct
    )
