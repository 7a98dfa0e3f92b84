"""Detects stale instances of models without `LockableMixin`, which a lock cannot refresh.

If such an instance differs from its row at acquisition, `save()` raises until it is reloaded.
"""

from collections.abc import Collection

from django.db.models import Model
from django.db.models.signals import pre_save

from distlock.exceptions import StaleInstanceError

from .loaded_values import get_writable_fields
from .values import is_expression, is_stored_as, select_fields

_HINT = (
    "Call refresh_from_db() once the lock is held, or add distlock.models.LockableMixin to the "
    "model so that the lock refreshes it."
)
#: The `_state` attribute with the primary key and the stale attnames (`None` for a deleted row).
STALE_ATTRIBUTE = "distlock_stale"


def compare_with_row(instance: Model, fresh: Model | None) -> None:
    values, stale_names = vars(instance), None
    if fresh is not None:
        stale_names = [
            name
            for field in get_writable_fields(instance._meta.concrete_fields)
            if (name := field.attname) in values
            and not (is_expression(values[name]) or getattr(field, "auto_now", False))
            and not is_stored_as(field, values[name], getattr(fresh, name), fresh._state.db or "")
        ]
    _set_stale_fields(instance, stale_names)


def record_reload(instance: Model, names: Collection[str]) -> None:
    _, stale_names = getattr(instance._state, STALE_ATTRIBUTE, (None, None))
    _set_stale_fields(instance, [name for name in stale_names or () if name not in names])


def _set_stale_fields(instance: Model, stale_names: list[str] | None) -> None:
    if stale_names == []:
        vars(instance._state).pop(STALE_ATTRIBUTE, None)
    else:
        setattr(instance._state, STALE_ATTRIBUTE, (instance.pk, stale_names))
        pre_save.connect(_reject_stale_save, type(instance))  # other models skip the signal


def _reject_stale_save(
    instance: Model, raw: bool, update_fields: Collection[str] | None, **kwargs: object
) -> None:
    pk, stale_names = getattr(instance._state, STALE_ATTRIBUTE, (None, []))
    is_new_row = instance._state.adding or pk != instance.pk  # as when an instance is copied
    if raw or is_new_row or not getattr(instance, "lock_check_stale", True):
        return
    stale_fields = [
        field.name
        for field in select_fields(instance._meta.concrete_fields, update_fields or None)
        if field.attname in (stale_names or ())
        and not is_expression(vars(instance).get(field.attname))
    ]
    if stale_fields or stale_names is None:
        raise StaleInstanceError(instance, stale_fields, _HINT)
