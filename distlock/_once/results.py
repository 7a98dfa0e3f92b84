"""Serializes a function's result as JSON, never pickle, and restores an equal value.

A result that survives a JSON round trip is stored as "=" and its JSON. Otherwise, each dict and
each value that JSON lacks, such as a tuple or a decimal, is tagged as `{"<type>": ...}`. Later
releases must be able to read this format.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from typing import Any
from uuid import UUID

from django.db.models import Model

MAX_SIZE = 1024 * 1024


class SerializationError(TypeError, ValueError):
    pass


class _UnsupportedValueError(Exception):
    """Raised for a value, `args[0]`, whose type has no encoding."""


def dumps(result: object, subject: str = "result") -> bytes:
    """Serialize `result`. `subject` is the term for `result` in error messages."""
    with suppress(TypeError, ValueError, RecursionError):  # the tagged encoding reports the cause
        check_size(data := b"=" + _encode_json(result))
        if loads(data) == result:
            return data
    try:
        data = _encode_json(_tag_value(result))
        check_size(data, subject)
        # A datetime in the repeated DST hour never equals a datetime in another zone (PEP 495).
        is_equal = loads(data) == result or loads(data) == _freeze_offsets(result)
    except RecursionError:
        message = f"The {subject} contains itself, or is nested too deeply."
        raise SerializationError(message) from None
    except _UnsupportedValueError as error:
        [value] = error.args
        hint = "its primary key" if isinstance(value, Model) else "plain data, such as a dict"
        verb = "Return" if subject == "result" else "Pass"
        message = f"A {type(value).__name__} in the {subject} cannot be stored. {verb} {hint}."
        raise SerializationError(message) from None
    if not is_equal:
        raise SerializationError(f"A stored copy of the {subject} would not be equal to it.")
    return data


def loads(data: bytes) -> Any:
    return json.loads(data[1:]) if data[:1] == b"=" else json.loads(data, object_hook=_untag_value)


def check_size(data: bytes, subject: str = "result") -> None:
    if len(data) > MAX_SIZE:
        raise SerializationError(
            f"The {subject} takes {len(data):,} bytes, and at most 1 MB can be stored."
        )


def _encode_json(value: object) -> bytes:
    return json.dumps(value, separators=(",", ":")).encode()


def _tag_items(values: Iterable[object]) -> list[object]:
    return [_tag_value(value) for value in values]


#: Each type with its encoder and decoder. `datetime` precedes its base class, `date`.
_TYPES: list[tuple[type, Callable[[Any], Any], Callable[[Any], Any]]] = [
    (dict, lambda value: [_tag_items(pair) for pair in value.items()], dict),
    (tuple, _tag_items, tuple),
    (set, _tag_items, set),
    (frozenset, _tag_items, frozenset),
    (bytes, lambda value: b64encode(value).decode(), b64decode),
    (Decimal, str, Decimal),
    (UUID, str, UUID),
    (datetime, datetime.isoformat, datetime.fromisoformat),
    (date, date.isoformat, date.fromisoformat),
    (time, time.isoformat, time.fromisoformat),
    (
        timedelta,
        lambda delta: [delta.days, delta.seconds, delta.microseconds],
        lambda parts: timedelta(*parts),
    ),
]
_DECODERS = {value_type.__name__: decode for value_type, _, decode in _TYPES}


def _tag_value(value: object) -> object:
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return _tag_items(value)
    for value_type, encode, _ in _TYPES:
        # A named tuple would be restored as an equal tuple without its attributes.
        if isinstance(value, value_type) and not hasattr(value, "_fields"):
            return {value_type.__name__: encode(value)}
    raise _UnsupportedValueError(value)


def _freeze_offsets(value: object) -> object:
    """Return `value` with each aware datetime at a fixed UTC offset, as after `loads`."""
    if isinstance(value, datetime) and (offset := value.utcoffset()) is not None:
        return value.replace(tzinfo=timezone(offset))
    if isinstance(value, dict):
        return {_freeze_offsets(key): _freeze_offsets(item) for key, item in value.items()}
    for value_type in (list, tuple, set, frozenset):
        if isinstance(value, value_type):
            return value_type(map(_freeze_offsets, value))
    return value


def _untag_value(tagged: dict[str, Any]) -> Any:
    [(tag, value)] = tagged.items()
    return _DECODERS[tag](value)
