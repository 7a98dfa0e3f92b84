"""The model methods that record an instance's loaded values, which `save()` then checks."""

from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from typing import Any, ClassVar, Self

from django.db import connections, models, router, transaction

from distlock.exceptions import StaleInstanceError

from .loaded_values import get_loaded_values, record_write
from .saving import Assignment, get_expected_values, update_if_unchanged
from .values import ModelField, is_immutable, select_fields, snapshot_values

_DJANGO_FROM_DB = vars(models.Model)["from_db"].__func__


class CheckedSaveModel(models.Model):
    lock_check_stale: ClassVar[bool] = True
    _distlock_is_tracked = True

    class Meta:
        abstract = True

    def __getstate__(self) -> dict[str, Any]:
        get_loaded_values(self)  # applies any rollback, since the copy has no undo log
        attributes: dict[str, Any] = super().__getstate__()
        vars(attributes["_state"]).pop("distlock_undo_log", None)
        return attributes

    @classmethod
    def from_db(  # type: ignore[override]
        cls,
        db: str | None,
        field_names: Sequence[str],
        values: Sequence[object],
        *,
        fetch_mode: object = None,
    ) -> Self:
        full_row_length, mutable = _inspect_model(cls)
        if len(values) == full_row_length:  # Django's documented recipe; `super()` is 10% slower
            instance = cls(*values)
            instance._state.adding, instance._state.db = False, db
        else:  # without `fetch_mode`, which an older mixin's `from_db()` does not accept
            instance = super().from_db(db, field_names, values)
        state: Any = instance._state
        if fetch_mode is not None:
            state.fetch_mode = fetch_mode
        state.distlock_names, state.distlock_row = field_names, values
        if mutable:
            state.distlock_snapshot = snapshot_values(field_names, values, mutable)
        return instance

    def save_base(self, *args: Any, **kwargs: Any) -> None:
        try:
            super().save_base(*args, **kwargs)
        except StaleInstanceError as error:
            # Django marks the transaction for rollback after any error. A model with one table has
            # written nothing, so the caller may reload the instance and continue.
            alias = kwargs.get("using") or router.db_for_write(type(self), instance=self)
            is_single_table = not (self._meta.concrete_model or self)._meta.parents
            if error.instance is self and is_single_table and connections[alias].in_atomic_block:
                transaction.set_rollback(False, alias)
            raise

    save_base.alters_data = True  # type: ignore[attr-defined]

    def _save_table(
        self,
        raw: bool = False,
        cls: type[models.Model] | None = None,
        force_insert: bool = False,
        force_update: bool = False,
        using: str = "default",
        update_fields: Collection[str] | None = None,
    ) -> bool:
        if raw:  # `loaddata` overwrites the row unconditionally
            get_loaded_values(self)  # consume `distlock_row`, or it would refill `distlock_loaded`
            vars(self._state)["distlock_loaded"] = {}
        options = raw, cls, force_insert, force_update, using, update_fields
        is_update: bool = super()._save_table(*options)  # type: ignore[misc]
        record_write(self, _get_saved_attnames(cls, frozenset(update_fields or ())), using)
        return is_update

    def _do_update(
        self,
        base_qs: models.QuerySet[Any],
        using: str | None,
        pk_val: object,
        values: Any,
        update_fields: Any,
        forced_update: bool,
        returning_fields: Sequence[ModelField],
    ) -> list[Any]:
        do_update = super()._do_update
        loaded = get_expected_values(self, base_qs.model, using) if self.lock_check_stale else None
        if loaded is None or not values:
            results = do_update(
                base_qs, using, pk_val, values, update_fields, forced_update, returning_fields
            )
            if loaded is not None and not results:
                raise StaleInstanceError(self, ())
            return results

        def execute_update(rows: models.QuerySet[Any], assignments: list[Assignment]) -> list[Any]:
            # With no `update_fields` and no assignments, Django checks that the row exists.
            return do_update(rows, using, pk_val, assignments, None, True, returning_fields)

        return update_if_unchanged(self, pk_val, base_qs, values, loaded, execute_update)


@cache
def _inspect_model(model: type[CheckedSaveModel]) -> tuple[int | None, set[str]]:
    """Return `model`'s field count (`None` if a base overrides `from_db`) and mutable attnames."""
    fields, next_from_db = model._meta.concrete_fields, super(CheckedSaveModel, model).from_db
    is_overridden = getattr(next_from_db, "__func__", None) is not _DJANGO_FROM_DB
    mutable = {field.attname for field in fields if not is_immutable(field)}
    return None if is_overridden else len(fields), mutable


@lru_cache(maxsize=1024)
def _get_saved_attnames(model: type[models.Model], update_fields: frozenset[str]) -> list[str]:
    fields = model._meta.local_concrete_fields
    updated = select_fields(fields, update_fields or None)
    return [field.attname for field in fields if field.primary_key or field in updated]
