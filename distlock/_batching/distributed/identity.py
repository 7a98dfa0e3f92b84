"""Identifies a function and a context in a form that is equal in every process."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from datetime import timedelta, timezone
from decimal import Decimal
from enum import Enum
from pathlib import PurePath
from types import NoneType
from uuid import UUID
from zoneinfo import ZoneInfo

from django.db.models import Model

_PLAIN_TYPES = frozenset({NoneType, str, bytes, int, float, bool})


class UnknownValueError(Exception):
    """A value cannot be compared with a value in another process."""


def identify_function(function: Callable[..., object], label: str) -> str:
    """Return `label` and the source of `function`, so that code versions share no batch."""
    original = inspect.unwrap(function)
    if not inspect.isfunction(original) or "<" in original.__qualname__:
        raise TypeError(
            f"{label} must be a function at the top level of a module or class to have "
            "distributed=True, because other processes identify it by its dotted path."
        )
    with suppress(OSError):
        return f"{label} {inspect.getsource(original)}"
    return f"{label} {original.__code__.co_code.hex()}"


def describe_value(value: object) -> object:
    """Return plain data whose `repr()` identifies `value`, a part of a sharing key."""
    if type(value) in _PLAIN_TYPES:
        return value
    match value:
        case list() | tuple():
            return [describe_value(item) for item in value]
        case Mapping():
            return [describe_value(pair) for pair in value.items()]
        case Model() if value.pk is not None:
            return value._meta.label, value._state.db, describe_value(value.pk)
        case ContextVar():
            return value.name
        case ZoneInfo() if value.key:
            return value.key
        case str() | Decimal() | UUID() | Enum() | PurePath() | timedelta() | timezone():
            return repr(value)
    # A database's OPTIONS may contain a class or function, such as `cursor_factory`.
    if (inspect.isclass(value) or inspect.isfunction(value)) and "<" not in value.__qualname__:
        return value.__module__, value.__qualname__
    raise UnknownValueError(type(value).__name__)
