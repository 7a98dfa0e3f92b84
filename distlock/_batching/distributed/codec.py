"""Serializes items, results and exceptions for other processes. Nothing is pickled or imported."""

import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from typing import Any

from django.utils.functional import Promise

_EXCEPTION_PREFIX = b"!"
MAX_TRACEBACK_LENGTH = 8000


class RemoteTraceback(Exception):
    """The leader's traceback, attached as the `__cause__` of a deserialized exception."""


@dataclass(frozen=True)
class Codec:
    """Wraps the serializer of `run_once`. `dumps` raises `ValueError` for unsupported values."""

    dumps: Callable[[object, str], bytes]
    loads: Callable[[bytes], Any]

    def encode_result(self, result: object) -> bytes:
        if not isinstance(result, BaseException):
            return self.dumps(result, "result")
        attributes = {}
        for name, value in vars(result).items():
            with suppress(ValueError):  # the constructor may restore a skipped attribute
                self.dumps(value, "attribute")
                attributes[name] = value
        classes = [[cls.__module__, cls.__qualname__] for cls in type(result).__mro__]
        args = [str(arg) if isinstance(arg, Promise) else arg for arg in result.args]
        text = "".join(traceback.format_exception(result)) if result.__traceback__ else ""
        fields = [classes, args, attributes, text[-MAX_TRACEBACK_LENGTH:]]
        return _EXCEPTION_PREFIX + self.dumps(fields, f"{type(result).__name__}'s arguments")

    def encode_failure(self, error: BaseException) -> bytes:
        """Serialize `error`, or the serialization failure if `error` cannot be stored."""
        try:
            return self.encode_result(error)
        except ValueError as failure:
            failure.__cause__, failure.__suppress_context__ = error, True
            return self.encode_result(failure)

    def decode_result(self, data: bytes) -> object:
        if not data.startswith(_EXCEPTION_PREFIX):
            return self.loads(data)
        classes, args, attributes, text = self.loads(data[1:])
        cls = next(filter(None, (_find_exception_class(*path) for path in classes)), Exception)
        error = _create_exception(cls, tuple(args))
        for name, value in attributes.items():
            # An equal value from the constructor may have a richer type, as DRF's ErrorDetail has.
            if name not in vars(error) or vars(error)[name] != value:
                vars(error)[name] = value
        if text:
            error.__cause__ = RemoteTraceback(f"\n{text}")
        return error


def _find_exception_class(module: str, qualname: str) -> type[BaseException] | None:
    with suppress(KeyError, AttributeError):
        cls: object = reduce(getattr, qualname.split("."), sys.modules[module])
        if isinstance(cls, type) and issubclass(cls, BaseException):
            return cls
    return None


def _create_exception(cls: type[BaseException], args: tuple[object, ...]) -> BaseException:
    with suppress(Exception):  # the constructor's parameters may differ from `args`
        if (error := cls(*args)).args == args:
            return error
    error = cls.__new__(cls, *args)
    error.args = args
    return error
