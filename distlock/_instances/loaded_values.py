"""The *loaded values* of a `LockableMixin` instance: its fields as last read or written.

`save()` writes the fields that differ from their loaded values, and a refresh preserves the
changes. A deferred or never stored field has no loaded value. The storage is on `_state`:

- `distlock_row`, `distlock_names`, `distlock_snapshot`: the arguments of `from_db()`, and a copy of
  the mutable values. Most instances are never saved, so conversion happens only on first use.
- `distlock_loaded`: the values by attname. The dict is never mutated, so copies can share it.
- `distlock_undo_log`: for each write in an open transaction, the previous loaded values.
"""

from collections.abc import Collection, Iterable
from typing import Any

from django.db.models import Model

from distlock._db.guard import get_open_transactions

from .values import ModelField, copy_value, is_expression, is_modified, restore_values

type Values = dict[str, Any]

#: The attribute that marks models with loaded values. A base class would appear in migrations.
TRACKED_ATTRIBUTE = "_distlock_is_tracked"


def is_tracked(instance: Model) -> bool:
    return hasattr(instance, TRACKED_ATTRIBUTE)


def get_loaded_values(instance: Model) -> Values:
    """Return the loaded values of `instance` by attname, reverting writes that were rolled back."""
    state = vars(instance._state)
    if row := state.pop("distlock_row", None):
        names, snapshot = state.pop("distlock_names"), state.pop("distlock_snapshot", {})
        state["distlock_loaded"] = dict(zip(names, row, strict=True)) | restore_values(snapshot)
    loaded: Values = state.get("distlock_loaded", {})
    if undo_log := state.get("distlock_undo_log"):
        # A rollback that reverts one write also reverts all later writes.
        while undo_log and undo_log[-1][0].is_rolled_back:
            _, names, previous = undo_log.pop()
            loaded = state["distlock_loaded"] = _replace_values(loaded, names, previous)
        if undo_log and undo_log[-1][0].is_committed:
            undo_log.clear()
    return loaded


def record_refresh(instance: Model, fresh: Model, loaded: Values, unsaved: Collection[str]) -> None:
    """Copy the loaded values of `fresh`. `unsaved` fields keep `loaded`, for `save()` to check."""
    merged = _replace_values(get_loaded_values(fresh), unsaved, loaded)
    vars(instance._state)["distlock_loaded"] = merged


def record_read(instance: Model, names: Collection[str]) -> Values:
    """Record that the attnames `names` of `instance` match its row. Return the previous values."""
    values, previous, state = vars(instance), get_loaded_values(instance), vars(instance._state)
    loaded = state["distlock_loaded"] = previous.copy()
    for name in names:
        if name in values and not is_expression(value := values[name]):
            loaded[name] = copy_value(value)
        else:
            loaded.pop(name, None)
    if block_values := state.get("distlock_block_values"):
        state["distlock_block_values"] = _replace_values(block_values, names, {})
    return previous


def record_write(instance: Model, names: Collection[str], alias: str) -> None:
    """Record that `instance` has written the attnames `names` to its row in database `alias`."""
    previous = record_read(instance, names)
    for transaction in get_open_transactions(alias):
        checkpoint = transaction.checkpoints.get_current()
        undo_log = vars(instance._state).setdefault("distlock_undo_log", [])
        if undo_log and undo_log[-1][0] is checkpoint:
            _, earlier_names, earlier = undo_log[-1]
            if earlier_names == names:
                return
            undo_log.pop()
            names, previous = (
                {*names, *earlier_names},
                _replace_values(previous, earlier_names, earlier),
            )
        undo_log.append((checkpoint, names, previous))


def get_unsaved_values(instance: Model, baseline: Values | None = None) -> Values:
    """Return the values of `instance` that differ from `baseline`, by default the loaded values."""
    values, loaded = vars(instance), baseline or get_loaded_values(instance)
    return {
        name: values[name]
        for field in (get_writable_fields(instance._meta.concrete_fields) if loaded else ())
        if (name := field.attname) in values
        and (name not in loaded or is_modified(field, values[name], loaded[name]))
    }


def get_writable_fields(fields: Iterable[ModelField]) -> list[ModelField]:
    return [field for field in fields if not (field.primary_key or field.generated)]


def _replace_values(values: Values, names: Collection[str], replacements: Values) -> Values:
    """Return a copy of `values` in which `names` are copied from `replacements`, or removed."""
    kept = {name: value for name, value in values.items() if name not in names}
    return kept | {name: replacements[name] for name in names if name in replacements}
