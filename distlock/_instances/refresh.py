"""Updates an instance from a newer copy of its row, preserving its unsaved changes."""

import inspect
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any

from asgiref.sync import get_current_task
from django.db.models import FETCH_RAISE, Model, prefetch_related_objects

from . import annotations, plain_models
from .loaded_values import get_loaded_values, get_unsaved_values, is_tracked, record_refresh
from .values import is_modified


def refresh_instance(instance: Model, fresh: Model) -> None:
    """Make `instance` equivalent to `fresh`. `refresh_from_db()` leaves cached values stale."""
    state, values, alias = instance._state, vars(instance), fresh._state.db
    loaded, unsaved = get_loaded_values(instance), get_unsaved_values(instance)
    unsaved_relations = _get_unsaved_relations(instance, unsaved)
    # With `FETCH_RAISE` or in a task, attribute access cannot query, so reload cached relations.
    cannot_fetch = state.fetch_mode is FETCH_RAISE or get_current_task()
    relation_paths = list(_get_relation_paths(instance, set())) if cannot_fetch else []

    if type(instance).refresh_from_db is not Model.refresh_from_db:
        instance.refresh_from_db(using=alias)  # an override may clear the model's own caches
    _clear_caches(instance)
    values.pop("_prefetched_objects_cache", None)
    values.update(vars(fresh) | unsaved, _state=state)
    state.db, state.fields_cache = alias, fresh._state.fields_cache | unsaved_relations
    if is_tracked(instance):
        record_refresh(instance, fresh, loaded, unsaved)
    else:
        plain_models.record_reload(instance, values)
    fresh.__dict__ = values  # an object that `__init__` created still refers to `fresh`
    annotations.refresh_annotations(instance, alias)
    prefetch_related_objects([instance], *relation_paths)


def refresh_fields(instance: Model, fresh: Model) -> None:
    """Copy only the fields of `fresh` to `instance`. An open block keeps relations current."""
    values, unsaved = vars(instance), get_unsaved_values(instance)
    for field in instance._meta.concrete_fields:
        name, value = field.attname, vars(fresh)[field.attname]
        if name not in unsaved and (name not in values or is_modified(field, values[name], value)):
            setattr(instance, name, value)  # a foreign key's descriptor clears its related object
    _clear_caches(instance)
    record_refresh(instance, fresh, get_loaded_values(instance), unsaved)


def _get_unsaved_relations(instance: Model, unsaved: Collection[str]) -> dict[str, Any]:
    """Return the cached related objects of `instance` that are reassigned, new or modified."""
    assigned = {field.name for field in instance._meta.concrete_fields if field.attname in unsaved}
    return {
        name: related
        for name, related in instance._state.fields_cache.items()
        if name in assigned
        or (related is not None and (related._state.adding or get_unsaved_values(related)))
    }


def _get_relation_paths(instance: Model, visited: set[int]) -> Iterator[str]:
    visited.add(id(instance))
    for name, related in instance._state.fields_cache.items():
        if id(related) not in visited and hasattr(type(instance), name):
            yield name
            for path in () if related is None else _get_relation_paths(related, visited):
                yield f"{name}__{path}"


def _clear_caches(instance: Model) -> None:
    names, functions = _find_caches(type(instance))
    values = vars(instance)
    for name in names & values.keys():
        del values[name]
    for function in functions:
        function.cache_clear()


@cache
def _find_caches(model: type[Model]) -> tuple[set[str], list[Any]]:
    """Return the names of the cached properties of `model`, and its `lru_cache` functions."""
    names, functions = set(), []
    for base in set(model.__mro__) - set(Model.__mro__):
        for name, member in vars(base).items():
            getter = member.fget if isinstance(member, property) else member
            if hasattr(type(getter), "cache_clear"):
                functions.append(getter)
            elif inspect.ismethoddescriptor(member):
                names.add(name)  # any library's cached_property
    return names - {field.attname for field in model._meta.concrete_fields}, functions
