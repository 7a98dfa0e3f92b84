"""Updates the model instances that name a lock, when its block is entered and exited."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from django.db import connections, router
from django.db.models import Model, QuerySet
from django.utils.functional import LazyObject

from distlock._conf.names import clean_pk, get_instance_lock_name
from distlock._holds.state import NO_INSTANCES, BlockEntry, HoldState

from . import plain_models
from .loaded_values import Values, get_loaded_values, get_unsaved_values, is_tracked
from .refresh import refresh_fields, refresh_instance
from .values import copy_value, is_modified

#: The `_state` attribute that maps each attname that the last block saved or abandoned to a
#: pair: the value at exit, and a list that contains the unsaved value at entry, if any.
_BLOCK_VALUES_ATTRIBUTE = "distlock_block_values"


def enter_instances(hold: HoldState, instances: Iterable[Model]) -> None:
    """Refresh the `instances` that name the lock. Without the mixin, only compare with the row."""
    enclosing = _get_enclosing_holds(hold)
    # A plain instance is compared once, by the outermost block. Later changes are the holder's own.
    by_id = {
        id(instance): instance
        for instance in map(_unwrap_lazy_object, instances)
        if is_tracked(instance)
        or not _is_in_block(instance, get_instance_lock_name(instance), enclosing)
    }
    for instance, fresh in _read_rows(by_id.values()):
        if not is_tracked(instance):
            plain_models.compare_with_row(instance, fresh)
            hold.add_instance(get_instance_lock_name(instance), BlockEntry(instance, {}, {}))
        elif fresh is not None:  # for a deleted row, `save()` raises
            _enter_instance(hold, get_instance_lock_name(instance), instance, fresh, enclosing)


def enter_row(hold: HoldState, name: str, fresh: Model, instance: Model | None) -> None:
    """Add the row `fresh` to `hold`, or refresh `instance` from `fresh` and add `instance`."""
    if instance is None:
        hold.add_instance(name, BlockEntry(fresh, get_loaded_values(fresh), {}))
    else:
        _enter_instance(hold, name, instance, fresh, _get_enclosing_holds(hold))


def _enter_instance(
    hold: HoldState, name: str, instance: Model, fresh: Model, enclosing: set[HoldState]
) -> None:
    _discard_failed_changes(instance)
    (refresh_fields if _is_in_block(instance, name, enclosing) else refresh_instance)(
        instance, fresh
    )
    unsaved = {key: copy_value(value) for key, value in get_unsaved_values(instance).items()}
    hold.add_instance(name, BlockEntry(instance, get_loaded_values(instance), unsaved))


def find_enclosing_copies(hold: HoldState) -> list[Model]:
    """Return the other instances of the rows of `hold` that enclosing blocks use."""
    copies = {
        id(instance): instance
        for other in _get_enclosing_holds(hold)
        for name in hold.instances
        for instance, *_ in other.instances.get(name, ())
        if is_tracked(instance)
        and instance._is_pk_set()
        and not _is_in_block(instance, name, {hold})
    }
    return list(copies.values())


def refresh_copies(instances: list[Model]) -> None:
    """Refresh the enclosing blocks' `instances` with the values that a nested block has saved."""
    usable = [row for row in instances if not connections[_get_alias(row)].needs_rollback]
    for instance, fresh in _read_rows(usable):
        if fresh is not None:
            refresh_fields(instance, fresh)


def record_exit(hold: HoldState, has_failed: bool) -> None:
    """Record the field changes under `hold`, so that a retry does not apply `stock -= 1` twice.

    An instance keeps its values, as after any rollback. Its next lock discards the unsaved values.
    """
    entries, hold.instances = hold.instances, NO_INSTANCES
    for instance, loaded_at_entry, unsaved_at_entry in chain(*entries.values()):
        if not loaded_at_entry:
            continue
        changed = get_unsaved_values(instance, loaded_at_entry | unsaved_at_entry)
        pending = {} if has_failed or not changed else get_unsaved_values(instance)
        state = vars(instance._state)
        state[_BLOCK_VALUES_ATTRIBUTE] = state.get(_BLOCK_VALUES_ATTRIBUTE, {}) | {
            name: (copy_value(value), [unsaved_at_entry[name]] if name in unsaved_at_entry else [])
            for name, value in changed.items()
            if name not in pending
        }


def _discard_failed_changes(instance: Model) -> None:
    block_values: Values = vars(instance._state).pop(_BLOCK_VALUES_ATTRIBUTE, {})
    unsaved = get_unsaved_values(instance) if block_values else {}
    for field in instance._meta.concrete_fields if unsaved else ():
        if (name := field.attname) in block_values and name in unsaved:
            exit_value, entry_values = block_values[name]
            if unsaved[name] == exit_value or not is_modified(field, unsaved[name], exit_value):
                if entry_values:
                    setattr(instance, name, entry_values[0])
                else:
                    delattr(instance, name)  # defers the field, so the refresh loads it


def _get_enclosing_holds(hold: HoldState) -> set[HoldState]:
    """Return the open holds that share a name with `hold`, and have instances."""
    others: set[Any] = {reference() for grant in hold.grants for reference in grant.holds}
    return {other for other in others - {hold, None} if other.instances and other.is_open}


def _is_in_block(instance: Model, name: str, holds: set[HoldState]) -> bool:
    return any(
        entry.instance is instance for hold in holds for entry in hold.instances.get(name, ())
    )


def _unwrap_lazy_object(instance: Any) -> Any:
    """Return the instance inside a lazy object, such as `request.user`."""
    return instance._wrapped if issubclass(type(instance), LazyObject) else instance


def _get_alias(instance: Model) -> str:
    return router.db_for_write(type(instance), instance=instance)


def _read_rows(instances: Iterable[Model]) -> Iterator[tuple[Model, Model | None]]:
    """Yield each of `instances` with its current row, or `None` if deleted. One query per model."""
    groups = defaultdict(list)
    for instance in instances:
        groups[type(instance), _get_alias(instance)].append(instance)
    for (model, alias), group in groups.items():
        # Two instances of one row must not share mutable values, so each needs a separate query.
        while group:
            by_key = {clean_pk(model, instance.pk): instance for instance in group}
            rows: QuerySet[Any] = QuerySet(model, using=alias)
            current = {row.pk: row for row in rows.filter(pk__in=list(by_key)).order_by()}
            yield from ((instance, current.get(key)) for key, instance in by_key.items())
            yielded_ids = set(map(id, by_key.values()))
            group = [instance for instance in group if id(instance) not in yielded_ids]
