"""Parses and validates the options of a lock."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import timedelta
from decimal import Decimal
from functools import lru_cache
from typing import Any, TypedDict

from distlock._core.attempts import SHARED, GrantOptions

from .text import suggest_name

Duration = float | timedelta

#: The maximum duration in seconds, so that every expiry in microseconds is exact as a Lua float.
MAX_DURATION = timedelta(days=3650).total_seconds()
MIN_DURATION = 0.01
#: The default for `using`, which fences every database.
ALL_DATABASES = "__all__"


class CommonOptions(TypedDict, total=False):
    wait: Duration | None
    lease: Duration
    max_waiters: int | None
    max_hold: Duration | None
    min_hold: Duration | None
    shared: bool
    atomic: bool
    using: str | None


class LockOptions(CommonOptions, total=False):
    limit: int | None


@dataclass(frozen=True, eq=False, slots=True)
class Options(GrantOptions):
    """`GrantOptions`, which are sent to Redis, plus the options that only this process uses.

    `apply_defaults()` replaces a `lease` of 0 and a negative `wait` with the settings' values.
    """

    #: The acquisition timeout in seconds, or `math.inf` for no timeout.
    wait: float = -1
    atomic: bool = False
    using: str | None = ALL_DATABASES


DEFAULT_OPTIONS = Options()


@lru_cache(maxsize=512)
def replace_options(options: Options, **changes: Any) -> Options:
    return replace(options, **changes)


def parse_options(raw_options: Mapping[str, object]) -> Options:
    try:
        return _parse_cached(**raw_options)
    except TypeError:  # bypass the cache, so that the error names the unhashable option
        return _parse_cached.__wrapped__(**raw_options)


@lru_cache(maxsize=512, typed=True)
def _parse_cached(**raw_options: object) -> Options:
    for option in raw_options.keys() - LockOptions.__optional_keys__:
        hint = suggest_name(option, sorted(LockOptions.__optional_keys__))
        raise TypeError(f"A lock has no option {option!r}. {hint}")

    values: dict[str, Any] = {}
    if "wait" in raw_options:
        wait = raw_options["wait"]
        values["wait"] = math.inf if wait is None else clean_seconds("wait", wait, allow_zero=True)
    if "lease" in raw_options:
        values["lease"] = clean_seconds("lease", raw_options["lease"])
    for option in ("max_hold", "min_hold"):
        if raw_options.get(option) is not None:
            values[option] = clean_seconds(
                option, raw_options[option], allow_zero=option == "min_hold"
            )
    if raw_options.get("max_waiters") is not None:
        values["max_waiters"] = clean_count("max_waiters", raw_options["max_waiters"], minimum=0)
    if raw_options.get("limit") is not None:
        values.update(limit=clean_count("limit", raw_options["limit"], minimum=1), using=None)
    if _get_flag(raw_options, "shared"):
        if "limit" in values:
            raise ValueError("shared=True allows any number of holders, so it cannot have a limit.")
        values["limit"] = SHARED
    if "using" in raw_options:
        using = values["using"] = raw_options["using"]
        if not isinstance(using, str | None):
            raise TypeError(f"using must be a database alias or None, not {using!r}.")

    options = Options(atomic=_get_flag(raw_options, "atomic"), **values)
    if options.atomic and options.using is None:
        raise ValueError(
            'atomic=True needs a database, such as using="default". With a limit, or with '
            "using=None, a lock does not use any database."
        )
    if options.min_hold > options.max_hold:
        raise ValueError(f"min_hold cannot be longer than max_hold ({options.max_hold} seconds).")
    return options


def clean_seconds(option: str, value: object, *, allow_zero: bool = False) -> float:
    if isinstance(value, timedelta):
        value = value.total_seconds()
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        raise TypeError(f"{option} must be a number of seconds or a timedelta, not {value!r}.")
    minimum = 0 if allow_zero else MIN_DURATION
    if not minimum <= float(value) <= MAX_DURATION:
        raise ValueError(f"{option} must be from {minimum} seconds to 10 years, not {value!r}.")
    return float(value)


def clean_count(option: str, value: object, *, minimum: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(f"{option} must be an integer, not {value!r}.")
    if value < minimum:
        raise ValueError(f"{option} must be at least {minimum}, not {value!r}.")
    return value


def _get_flag(raw_options: Mapping[str, object], option: str) -> bool:
    value = raw_options.get(option, False)
    if not isinstance(value, bool):
        raise TypeError(f"{option} must be True or False, not {value!r}.")
    return value
