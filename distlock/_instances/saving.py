"""An `UPDATE` of the modified fields, on condition that they still have their loaded values."""

from collections.abc import Callable, Sequence
from typing import Any

from django.core.exceptions import FullResultSet
from django.db import connections, router, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model, QuerySet
from django.db.models.sql.compiler import SQLCompiler

from distlock.exceptions import StaleInstanceError

from .loaded_values import Values, get_loaded_values
from .values import ModelField, is_expression, is_modified, is_stored_as

#: A field, an unused model, and the value to write, as Django passes them to `_do_update()`.
type Assignment = tuple[ModelField, None, object]
#: Executes the `UPDATE`, and returns a result row if the condition matched.
type Update = Callable[[QuerySet[Any], list[Assignment]], list[Any]]

#: SQL comparisons by vendor and column category, where `=` would ignore case or mishandle JSON.
_COMPARISONS = {
    ("postgresql", "text"): '{}::text COLLATE "C" = {}',
    ("sqlite", "text"): "{} COLLATE BINARY = {}",
    ("mysql", "text"): "CAST({} AS BINARY) = CAST({} AS BINARY)",
    ("mysql", "json"): "{} = JSON_EXTRACT({}, '$')",
}
_TEXT_FIELDS = "CharField", "TextField", "SlugField", "FileField", "FilePathField"
_COLUMN_CATEGORIES = dict.fromkeys(_TEXT_FIELDS, "text") | {"JSONField": "json"}


def get_expected_values(instance: Model, model: type[Model], alias: str | None) -> Values | None:
    """Return the loaded values of `instance`, or `None` if the save targets another row."""
    loaded, state = get_loaded_values(instance), instance._state
    if state.adding:
        return None
    if alias != state.db and alias != router.db_for_write(type(instance), instance=instance):
        return None
    for field in model._meta.pk_fields:
        name = field.attname
        if name not in loaded or is_modified(field, getattr(instance, name), loaded[name]):
            return None
    return loaded


def update_if_unchanged(
    instance: Model,
    pk: object,
    rows: QuerySet[Any],
    values: list[Assignment],
    loaded: Values,
    update: Update,
) -> list[Any]:
    """Write the modified `values` to one table, or raise `StaleInstanceError`."""
    assignments, expected = [], {}
    for assignment in values:
        field, _, value = assignment
        if field.attname not in loaded or is_expression(value) or getattr(field, "auto_now", False):
            assignments.append(assignment)
        elif is_modified(field, value, loaded[field.attname]):
            assignments.append(assignment)
            expected[field] = loaded[field.attname]

    # `rows` is private to this save, so mutate its query. A copy would add 5% to the save's time.
    conditions: list[Any] = rows.query.where.children
    # With a base manager's joins, Django would move the condition to a subquery, which is not
    # evaluated again after a wait for the row.
    is_comparable = len(rows.query.alias_map) < 2 and all(map(_is_comparable, expected))
    conditions.append(condition := _UnchangedCondition(expected))
    if is_comparable and (results := update(rows, assignments)):
        return results
    # The database may have normalized a stored value, so lock the row and compare in Python.
    connection = connections[rows.db]
    with transaction.atomic(rows.db, savepoint=False):
        # SQLite has no row locks, and rejects a write after a read if another writer intervened.
        needs_write_lock = is_comparable and not connection.features.has_select_for_update
        if needs_write_lock and (results := update(rows, assignments)):
            return results
        conditions.remove(condition)
        stale_fields = _find_stale_fields(pk, rows, expected) if expected else None
        if stale_fields == [] and (results := update(rows, assignments)):
            return results
    raise StaleInstanceError(instance, stale_fields or ())


def _find_stale_fields(
    pk: object, rows: QuerySet[Any], expected: dict[ModelField, object]
) -> list[str] | None:
    """Lock row `pk`. Return the fields that differ from `expected`, or `None` for a deleted row."""
    no_key = connections[rows.db].features.has_select_for_no_key_update
    row: QuerySet[Any] = QuerySet(rows.model, using=rows.db).filter(pk=pk)
    names = [field.attname for field in expected]
    for stored in row.order_by().select_for_update(no_key=no_key).values(*names):
        return [
            field.name
            for field, value in expected.items()
            if not is_stored_as(field, value, stored[field.attname], rows.db)
        ]
    return None


def _is_comparable(field: ModelField) -> bool:
    """Return whether `field` has a built-in column type. A custom type may have no `=` operator."""
    return field.db_type.__module__.startswith(("django.db.", "django.contrib.postgres."))


class _UnchangedCondition:
    """A `WHERE` condition for `expected`. Bypasses slow `filter()` and custom `exact` lookups."""

    contains_aggregate = contains_over_clause = False

    def __init__(self, expected: dict[ModelField, object]) -> None:
        self._expected = expected

    def as_sql(
        self, compiler: SQLCompiler, connection: BaseDatabaseWrapper
    ) -> tuple[str, Sequence[Any]]:
        if not self._expected:
            raise FullResultSet
        conditions: list[str] = []
        params: list[Any] = []
        for field, value in self._expected.items():
            column = connection.ops.quote_name(field.column or "")
            value = field.get_db_prep_save(value, connection)
            if value is None:
                conditions.append(f"{column} IS NULL")
                continue
            placeholder, values = "%s", [value]
            if get_placeholder_sql := getattr(field, "get_placeholder_sql", None):
                placeholder, values = get_placeholder_sql(value, compiler, connection)
            category = _COLUMN_CATEGORIES.get(field.get_internal_type(), "")
            template = _COMPARISONS.get((connection.vendor, category), "{} = {}")
            conditions.append(template.format(column, placeholder))
            params += values
        return " AND ".join(conditions), params
