"""Copies and compares the values of model fields."""

import json
import marshal
from collections.abc import Collection, Iterable, Sequence, Set
from copy import deepcopy
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_EVEN, ROUND_HALF_UP, Decimal
from typing import Any
from uuid import UUID

from django.core.exceptions import ValidationError
from django.db import connections
from django.db.models import DecimalField, Field, JSONField
from django.db.models.fields.files import FieldFile

type ModelField = Field[Any, Any]
type Snapshot = bytes | dict[str, Any]

_SCALAR_FIELD_MODULES = {f"django.db.models.fields{end}" for end in ("", ".files", ".related")}
_IMMUTABLE_TYPES = frozenset(
    {type(None), bool, int, float, str, bytes, Decimal, UUID, date, datetime, time, timedelta}
)


def select_fields(fields: Iterable[ModelField], names: Collection[str] | None) -> list[ModelField]:
    """Return the `fields` whose name or attname is in `names`, or all if `names` is `None`."""
    return [f for f in fields if names is None or f.name in names or f.attname in names]


def is_expression(value: object) -> bool:
    return hasattr(value, "resolve_expression")


def is_immutable(field: ModelField) -> bool:
    """Return whether every value that `field` loads is of an immutable type."""
    return type(field).__module__ in _SCALAR_FIELD_MODULES


def snapshot_values(names: Sequence[str], values: Sequence[Any], mutable: Set[str]) -> Snapshot:
    """Serialize or copy the `values` whose names are in `mutable`, for `restore_values()`."""
    selected = {name: values[names.index(name)] for name in mutable if name in names}
    try:
        return marshal.dumps(selected)
    except ValueError:
        return {name: copy_value(value) for name, value in selected.items()}


def restore_values(snapshot: Snapshot) -> dict[str, Any]:
    return marshal.loads(snapshot) if isinstance(snapshot, bytes) else snapshot


def copy_value(value: Any) -> object:
    """Return a copy that a later mutation of `value` does not affect."""
    if type(value) in _IMMUTABLE_TYPES:
        return value
    if isinstance(value, FieldFile):
        return str(value)
    try:
        return marshal.loads(marshal.dumps(value))  # for JSON, several times faster than deepcopy
    except ValueError:
        return deepcopy(value)


def is_modified(field: ModelField, value: object, loaded: object) -> bool:
    """Return whether saving `value` would store something other than `loaded`."""
    if value is loaded:
        return False
    if type(value) is type(loaded) and type(value) in (int, str):  # fast path
        return value != loaded
    if is_expression(value) or (isinstance(value, FieldFile) and value and not value._committed):  # type: ignore[attr-defined]
        return True
    if _are_equal(value, loaded):
        return False
    if type(value) is type(loaded) and type(value) in _IMMUTABLE_TYPES:
        return True
    try:  # prepared values match for "7" and 7, or for a class without `__eq__`
        return not _are_equal(field.get_prep_value(value), field.get_prep_value(loaded))
    except TypeError, ValueError, ValidationError:  # `save()` will raise the same error
        return True


def is_stored_as(field: ModelField, value: object, stored: object, alias: str) -> bool:
    """Return whether a column that was saved with `value` reads back as `stored`."""
    if not is_modified(field, value, stored):
        return True
    try:
        if isinstance(field, DecimalField) and (number := field.to_python(value)) is not None:
            # SQLite stores every digit, and Django rounds the value on reading.
            mode = ROUND_HALF_EVEN if connections[alias].vendor == "sqlite" else ROUND_HALF_UP
            unit = Decimal(1).scaleb(-field.decimal_places)
            return bool(number.quantize(unit, mode, field.context) == stored)
        if isinstance(field, JSONField):  # tuples become lists, keys become strings, and so on
            encoded = json.dumps(value, cls=field.encoder)
            return _are_equal(json.loads(encoded, cls=field.decoder), stored)
        return _are_equal(field.to_python(value), stored)
    except TypeError, ValueError, ArithmeticError, ValidationError:
        return False


def _are_equal(left: object, right: object) -> bool:
    """Return `left == right`, except that `True` differs from 1, as in JSON, and NaN equals NaN."""
    if isinstance(left, dict) and isinstance(right, dict):
        return left.keys() == right.keys() and all(_are_equal(left[k], right[k]) for k in left)
    if isinstance(left, list | tuple) and isinstance(right, list | tuple):
        return len(left) == len(right) and all(map(_are_equal, left, right, strict=True))
    if isinstance(left, bool) != isinstance(right, bool):
        return False
    # Comparing arrays returns an array, which is treated as unequal.
    return (left == right) is True or (left != left) is (right != right) is True
