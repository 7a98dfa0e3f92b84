"""Records the annotations and prefetches of an instance's queryset, for a lock to recompute."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

from django.db.models import Model, QuerySet, prefetch_related_objects
from django.db.models.expressions import Col
from django.db.models.sql import Query


@dataclass(eq=False)
class _Annotations:
    """The annotations shared by a queryset's instances. Pickling keeps only the list `names`."""

    names: list[str]
    query: Query
    prefetches: Sequence[str]

    def __reduce__(self) -> tuple[object, ...]:
        return list, (self.names,)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def record_annotations(instances: Iterator[Model], queryset: Any) -> Iterator[Model]:
    query, lookups = queryset.query, queryset._prefetch_related_lookups
    targets = [lookup.prefetch_to for lookup in lookups if getattr(lookup, "to_attr", None)]
    annotations = _Annotations([*_get_selected_names(query), *targets], query, lookups)
    for instance in instances:
        instance._state.distlock_additions = annotations  # type: ignore[attr-defined]
        yield instance


def refresh_annotations(instance: Model, alias: str | None) -> None:
    """Recompute the annotations of `instance`. Delete any annotation that cannot be recomputed."""
    annotations = getattr(instance._state, "distlock_additions", ())
    for name in getattr(annotations, "names", annotations):
        vars(instance).pop(name, None)
    if not isinstance(annotations, _Annotations):  # absent, or unpickled
        return
    query, names = annotations.query, _get_selected_names(annotations.query)
    # If a join returns several rows, the row that produced `instance` is unknown.
    if names and not query.combinator and len(rows := _repeat_query(query, instance, alias)) == 1:
        for name in names:
            # A window function's value depends on the other rows of the original result.
            if not getattr(query.annotations.get(name), "contains_over_clause", False):
                setattr(instance, name, getattr(rows[0], name))
    prefetch_related_objects([instance], *annotations.prefetches)


def _get_selected_names(query: Query) -> list[str]:
    extra = [name for name in query.extra_select if not name.startswith("_prefetch_related_val")]
    return [*query.annotation_select, *extra]


def _repeat_query(original: Query, instance: Model, alias: str | None) -> list[Model]:
    query = original.chain()
    query.clear_limits()
    query.clear_ordering(force=True)
    query.select_for_update = query.select_related = False
    # Drop filters that the row may no longer match. Keep join conditions, which affect aggregates.
    if query.where.connector == "AND":
        query.where.children = [c for c in query.where.children if _is_join_condition(c, query)]
    return list(QuerySet(query.model, query, alias).filter(pk=instance.pk)[:2])


def _is_join_condition(condition: Any, query: Query) -> bool:
    if condition.contains_aggregate:
        return False
    leaves = condition.leaves() if hasattr(condition, "leaves") else [condition]
    parts = (part for leaf in leaves if hasattr(leaf, "flatten") for part in leaf.flatten())
    return any(isinstance(part, Col) and part.alias != query.base_table for part in parts)
