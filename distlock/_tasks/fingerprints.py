"""A canonical name for a task's arguments, independent of the call syntax and the serializer.

The names are stored in Redis, so every release must compute the same values.
"""

import dataclasses
import decimal
import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from enum import Enum
from hashlib import blake2b
from types import TracebackType
from uuid import UUID

from django.db.models import Model

from distlock._conf.names import get_instance_lock_name

_EXACT_CONTEXT = decimal.Context(prec=decimal.MAX_PREC)
_encode_json = json.JSONEncoder().encode
#: Matches the `str()` of an integer. "07" is excluded, since the text ids "07" and "7" differ.
_INTEGER_PATTERN = re.compile(r"0|-?[1-9][0-9]*")


@dataclasses.dataclass
class Fingerprint:
    """Names a call `<task_name>:<digest>`, because arguments may be large or secret."""

    task_name: str
    signature: inspect.Signature
    #: Converts the task system's own types, like the `default` argument of `json.dumps`.
    convert_unknown: Callable[[object], object]
    #: The arguments to include, or `None` for all.
    argument_names: Set[str] | None = None
    #: Whether a string such as "7" has the same fingerprint as the integer 7.
    normalize: bool = False

    def __post_init__(self) -> None:
        parameters = self.signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        # Defaults are omitted, so a new optional parameter does not rename the calls in flight.
        self._defaults: dict[str, str] = {}
        for parameter in parameters:
            with suppress(TypeError, ValueError):
                self._defaults[parameter.name] = self._encode_value(
                    parameter.default, self.normalize
                )

    def __call__(self, args: Sequence[object], kwargs: Mapping[str, object]) -> str:
        arguments = [*zip(self._positional, args, strict=False), *kwargs.items()]
        if extra_args := args[len(self._positional) :]:
            arguments.append(("*", extra_args))
        parts = []
        for name, value in arguments:
            if self.argument_names is not None and name not in self.argument_names:
                continue
            try:
                text = self._encode_value(value, self.normalize)
            except TypeError as error:
                raise TypeError(
                    f"The argument {name!r} of {self.task_name} cannot be compared between "
                    f"processes: {error}. Pass plain data, such as an id."
                ) from None
            if text != self._defaults.get(name):
                parts.append(f"{_encode_json(name)}:{text}")
        if not parts:
            return self.task_name
        digest = blake2b(",".join(sorted(parts)).encode(), digest_size=16)
        return f"{self.task_name}:{digest.hexdigest()}"

    def _encode_value(self, value: object, normalize: bool) -> str:
        """Return canonical JSON for `value`, identical before and after message serialization."""
        if type(value) is int or (isinstance(value, float) and value.is_integer()):
            return str(int(value))
        if normalize and isinstance(value, str) and (match := _INTEGER_PATTERN.fullmatch(value)):
            return match[0]
        if value is None or isinstance(value, str | int | float):
            return _encode_json(value)
        if isinstance(value, list | tuple):
            return f"[{','.join(self._encode_value(item, normalize) for item in value)}]"
        if isinstance(value, Mapping):
            items = (
                f"{self._encode_key(key)}:{self._encode_value(value[key], normalize)}"
                for key in value
            )
            return f"{{{','.join(sorted(items))}}}"
        if isinstance(value, Set):
            return f"[{','.join(sorted(self._encode_value(item, normalize) for item in value))}]"
        return self._encode_value(self._convert_value(value), normalize)

    def _encode_key(self, key: object) -> str:
        text = self._encode_value(key, normalize=False)
        return text if text.startswith('"') else _encode_json(text)  # JSON turns the key 1 into "1"

    def _convert_value(self, value: object) -> object:
        if isinstance(value, decimal.Decimal):
            return str(value.normalize(_EXACT_CONTEXT))
        if isinstance(value, datetime) and value.tzinfo:
            return str(value.astimezone(UTC))
        if isinstance(value, UUID | date | time | timedelta | bytes):
            return str(value)
        if isinstance(value, Enum):
            return value.value
        if isinstance(value, BaseException | TracebackType):  # the arguments of an error callback
            return type(value).__name__
        if isinstance(value, Model):
            return get_instance_lock_name(value)
        if dump_model := getattr(type(value), "model_dump", None):  # pydantic
            return dump_model(value, mode="json")
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return self.convert_unknown(value)
