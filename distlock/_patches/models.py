"""Tracks the reads and writes of model instances that `from_db()` and `save()` do not expose.

A mixin cannot override these methods: they belong to a queryset, a manager or a plain model. Each
wrapper adds one call for a plain model. tests/instances/test_patches.py checks cost and targets.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any

from django.apps import apps
from django.db import router
from django.db.models import Model, QuerySet
from django.db.models.fields import related_descriptors
from django.db.models.query import ModelIterable
from django.db.models.query_utils import DeferredAttribute

from distlock._instances import annotations, plain_models
from distlock._instances.loaded_values import TRACKED_ATTRIBUTE, record_read, record_write
from distlock._instances.values import select_fields

_originals: dict[str, Callable[..., Any]] = {}


@cache
def install() -> None:
    _patch_method(ModelIterable, "__iter__", _iterate_instances)
    _patch_method(Model, "refresh_from_db", _refresh_from_db)
    _patch_method(DeferredAttribute, "fetch_many", _fetch_many)
    _patch_method(QuerySet, "bulk_create", _bulk_create)
    _patch_method(QuerySet, "bulk_update", _bulk_update)
    _patch_manager_factory(related_descriptors, "create_reverse_many_to_one_manager")
    if apps.is_installed("django.contrib.contenttypes"):
        module = import_module("django.contrib.contenttypes.fields")
        _patch_manager_factory(module, "create_generic_related_manager")


def _patch_method(owner: type, name: str, wrapper: Callable[..., object]) -> None:
    original = _originals[name] = getattr(owner, name)
    setattr(owner, name, wraps(original)(wrapper))


def _patch_manager_factory(module: object, name: str) -> None:
    setattr(module, name, partial(_create_related_manager, getattr(module, name)))


def _iterate_instances(iterable: Any) -> Iterator[Model]:
    """Record the annotations and prefetches of `iterable.queryset` on each tracked instance."""
    instances: Iterator[Model] = _originals["__iter__"](iterable)
    queryset, query = iterable.queryset, iterable.queryset.query
    has_annotations = query.annotations or query.extra or queryset._prefetch_related_lookups
    if has_annotations and hasattr(queryset.model, TRACKED_ATTRIBUTE):
        return annotations.record_annotations(instances, queryset)
    return instances


def _refresh_from_db(
    instance: Model,
    using: str | None = None,
    fields: Iterable[str] | None = None,
    from_queryset: QuerySet[Any] | None = None,
) -> None:
    fields = None if fields is None else list(fields)
    _originals["refresh_from_db"](instance, using, fields, from_queryset)
    is_tracked, meta = hasattr(instance, TRACKED_ATTRIBUTE), instance._meta
    if not (is_tracked or hasattr(instance._state, plain_models.STALE_ATTRIBUTE)):
        return
    reloaded = select_fields(meta.concrete_fields, fields)
    if from_queryset is not None:  # `from_queryset` may defer fields, which keep their values
        if fields is not None or instance.get_deferred_fields():
            from_queryset = from_queryset.only(*(field.name for field in meta.concrete_fields))
        if select_mask := from_queryset.query.get_select_mask():
            reloaded = [field for field in reloaded if field in select_mask]  # type: ignore[comparison-overlap]
    if is_tracked:
        record_read(instance, [field.attname for field in (*reloaded, *meta.pk_fields)])
    else:
        plain_models.record_reload(instance, [field.attname for field in reloaded])


def _fetch_many(attribute: DeferredAttribute, instances: list[Model]) -> None:
    name = attribute.field.attname
    deferred = [instance for instance in instances if name not in vars(instance)]
    _originals["fetch_many"](attribute, instances)
    for instance in deferred:
        if hasattr(instance, TRACKED_ATTRIBUTE):
            record_read(instance, [name])


def _bulk_create(
    queryset: QuerySet[Any],
    objs: Iterable[Model],
    batch_size: int | None = None,
    ignore_conflicts: bool = False,
    update_conflicts: bool = False,
    update_fields: Iterable[str] | None = None,
    unique_fields: Iterable[str] | None = None,
) -> list[Model]:
    field_names = list(update_fields) if update_fields else None
    options = batch_size, ignore_conflicts, update_conflicts, field_names, unique_fields
    instances: list[Model] = _originals["bulk_create"](queryset, objs, *options)
    # After a conflict, the columns outside `update_fields` may differ from the instance's values.
    if hasattr(queryset.model, TRACKED_ATTRIBUTE) and not ignore_conflicts:
        _record_writes(queryset.model, instances, field_names or None, queryset.db)
    return instances


def _bulk_update(
    queryset: QuerySet[Any],
    objs: Iterable[Model],
    fields: Iterable[str],
    batch_size: int | None = None,
) -> int:
    instances, fields = list(objs), list(fields or ())
    row_count: int = _originals["bulk_update"](queryset, instances, fields, batch_size)
    if hasattr(queryset.model, TRACKED_ATTRIBUTE):
        _record_writes(queryset.model, instances, fields, queryset.db)
    return row_count


def _create_related_manager(factory: Callable[..., Any], superclass: type, rel: Any) -> object:
    """Wrap `add()`, which sets each instance's foreign key and saves with `QuerySet.update()`."""
    manager_class, field = factory(superclass, rel), rel.field
    model, names, original_add = rel.related_model, [field.name], manager_class.add
    if hasattr(field, "object_id_field_name"):  # a `GenericRelation`
        model, names = rel.model, [field.content_type_field_name, field.object_id_field_name]

    @wraps(original_add)
    def add_instances(manager: Any, *objs: Model, bulk: bool = True) -> None:
        original_add(manager, *objs, bulk=bulk)
        _record_writes(model, objs, names, router.db_for_write(model, instance=manager.instance))

    if hasattr(model, TRACKED_ATTRIBUTE):
        manager_class.add = add_instances
    return manager_class


def _record_writes(
    model: type[Model], instances: Iterable[Model], names: Collection[str] | None, alias: str
) -> None:
    attnames = [field.attname for field in select_fields(model._meta.concrete_fields, names)]
    for instance in instances:
        record_write(instance, attnames, alias)
