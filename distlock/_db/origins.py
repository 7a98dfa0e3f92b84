"""Classifies a statement by the ORM query that generated it, to infer its possible effects."""

import enum
import re
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any

from django.db.models import Aggregate, Func
from django.db.models.expressions import RawSQL
from django.db.models.sql import Query
from django.db.models.sql.compiler import SQLCompiler
from django.db.models.sql.where import ExtraWhere

from .typed import Cursor

_OWN_TABLE = re.compile(r"(?:FROM|INTO|UPDATE) distlock_")
_CUSTOM_SQL = (Func, Aggregate, RawSQL, ExtraWhere)


class Origin(enum.IntEnum):
    #: Raw SQL or a query with custom expressions, which may call any database function.
    UNKNOWN = 0
    #: Only Django's own expressions, but an unmanaged model, which may be a view.
    UNMANAGED = 1
    #: Only Django's own expressions, on the tables of managed models.
    MANAGED = 2


def find_origin(cursor: Cursor, sql: str, is_read: bool) -> Origin:
    """Return the origin of the statement that `cursor` is sending.

    Django does not pass the query to the cursor, so this finds the compiler on the call stack.
    Wrapping `execute_sql()` would slow every query, whereas this result is cached by SQL text.
    """
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code.co_name == "execute_sql":
            compiler = frame.f_locals.get("self")
            if isinstance(compiler, SQLCompiler) and frame.f_locals.get("cursor") is cursor:
                return get_origin(compiler.query) if is_read else Origin.MANAGED
        frame = frame.f_back
    return Origin.MANAGED if _OWN_TABLE.search(sql) else Origin.UNKNOWN


def get_origin(query: Query) -> Origin:
    try:
        return _inspect_node(query)
    except AttributeError, TypeError, RecursionError:  # a third party's node, or a deep tree
        return Origin.UNKNOWN


def _inspect_node(node: object) -> Origin:
    if isinstance(node, Query):
        return _inspect_query(node)
    if node is None or isinstance(node, str):  # an absent part, or a field name
        return Origin.MANAGED
    is_built_in = type(node).__module__.startswith("django.") and type(node) not in _CUSTOM_SQL
    if not is_built_in or getattr(node, "extra", {}).keys() & {"function", "template"}:
        return Origin.UNKNOWN
    children: Iterable[object] = getattr(node, "get_source_expressions", tuple)()
    return min(map(_inspect_node, children), default=Origin.MANAGED)


def _inspect_query(query: Any) -> Origin:
    if query.extra or query.extra_tables or query.extra_order_by or not query.model:
        return Origin.UNKNOWN
    joins = [table for table in query.alias_map.values() if table.join_type]
    models = [query.model, *(join.join_field.related_model for join in joins)]
    children = [
        query.where,
        getattr(query, "inner_query", None),
        *query.annotations.values(),
        *query.combined_queries,
        *(query.order_by or query.model._meta.ordering or ()),
        *(join.filtered_relation.resolved_condition for join in joins if join.filtered_relation),
    ]
    is_managed = all(model._meta.concrete_model._meta.managed for model in models)
    return min(Origin.MANAGED if is_managed else Origin.UNMANAGED, *map(_inspect_node, children))
