"""Loads and validates the `DISTLOCK` setting."""

import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.utils.module_loading import import_string

from .options import ALL_DATABASES, Options, clean_count, clean_seconds
from .text import suggest_name

SOURCES = ("CACHE_ALIAS", "URL", "CLIENT")
DEFAULTS = {
    "PREFIX": "distlock",
    "LEASE": 30,
    "WAIT": 5,
    "REPLICAS": 0,
    "KEY_FUNCTION": None,
    "ACTIVITY": True,
}
EXAMPLE = 'DISTLOCK = {"URL": "redis://localhost:6379/2"}'


@dataclass(frozen=True, eq=False)
class Settings:
    #: The key from `SOURCES` that is configured. `target` is its value, and may contain a password.
    source: str
    target: Any = field(repr=False)
    prefix: str
    lease: float
    wait: float | None
    replicas: int
    key_function: Callable[[str], str] | None
    activity: bool


class _MaskedString(str):
    def __repr__(self) -> str:
        return "'********************'"


@lru_cache(maxsize=512)
def apply_defaults(options: Options, defaults: Settings) -> Options:
    if options.using not in {*settings.DATABASES, "default", ALL_DATABASES, None}:
        raise ValueError(f"using={options.using!r} is not an alias in DATABASES.")
    wait = defaults.wait if options.wait < 0 else options.wait
    return replace(
        options,
        wait=math.inf if wait is None else wait,
        lease=options.lease or defaults.lease,
        confirm=defaults.replicas > 0,
    )


def hide_url() -> None:
    """Mask `DISTLOCK["URL"]`, so that debug pages and error emails do not show the password."""
    raw_settings = getattr(settings, "DISTLOCK", None)
    if isinstance(raw_settings, dict) and isinstance(raw_settings.get("URL"), str):
        raw_settings["URL"] = _MaskedString(raw_settings["URL"])


def load_settings() -> Settings:
    raw_settings = getattr(settings, "DISTLOCK", {})
    if not isinstance(raw_settings, Mapping):
        raise ImproperlyConfigured(f"DISTLOCK must be a dict, such as {EXAMPLE}")
    known_keys = [*SOURCES, *DEFAULTS]
    for key in raw_settings:
        if key not in known_keys:
            hint = suggest_name(str(key).upper(), known_keys)
            raise ImproperlyConfigured(f"DISTLOCK has an unknown setting, {key!r}. {hint}")
    try:
        return _parse_settings({**DEFAULTS, **raw_settings})
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(str(error)) from None


def _parse_settings(values: dict[str, Any]) -> Settings:
    sources = [source for source in SOURCES if values.get(source)]
    if not sources:
        raise ValueError(f"distlock needs a Redis. Add to your settings: {EXAMPLE}")
    if len(sources) > 1:
        raise ValueError(f"DISTLOCK has {' and '.join(sources)}. Specify its Redis only once.")
    source = sources[0]
    target = _resolve_callable(values, source) if source == "CLIENT" else values[source]
    if source != "CLIENT" and not isinstance(target, str):
        raise TypeError(f'DISTLOCK["{source}"] must be a string, not {type(target).__name__}.')

    prefix, wait = values["PREFIX"], values["WAIT"]
    # The Lua scripts find the prefix of a key by searching for the first ":lock:".
    is_valid = isinstance(prefix, str) and re.fullmatch(r"[\w.:/-]+", prefix)
    if not is_valid or ":lock:" in f"{prefix}:":
        raise ValueError(
            'DISTLOCK["PREFIX"] must be letters, digits and _ . : / -, with no ":lock" part, '
            f"not {prefix!r}."
        )
    if not isinstance(activity := values["ACTIVITY"], bool):
        raise TypeError(
            f'DISTLOCK["ACTIVITY"] must be True or False, not {type(activity).__name__}.'
        )
    return Settings(
        source=source,
        target=target,
        prefix=prefix,
        lease=clean_seconds('DISTLOCK["LEASE"]', values["LEASE"]),
        wait=None if wait is None else clean_seconds('DISTLOCK["WAIT"]', wait, allow_zero=True),
        replicas=clean_count('DISTLOCK["REPLICAS"]', values["REPLICAS"], minimum=0),
        key_function=_resolve_callable(values, "KEY_FUNCTION") if values["KEY_FUNCTION"] else None,
        activity=activity,
    )


def _resolve_callable(values: dict[str, Any], key: str) -> Any:
    value = values[key]
    if isinstance(value, str):
        # `value` may be a URL with a password, so omit `value` from the error message.
        if not re.fullmatch(r"[\w.]+", value):
            raise ValueError(f'DISTLOCK["{key}"] must be a dotted path, such as "myapp.function".')
        try:
            value = import_string(value)
        except ImportError as error:
            raise ValueError(f'DISTLOCK["{key}"] cannot be imported: {error}') from None
    if not callable(value):
        raise TypeError(
            f'DISTLOCK["{key}"] must be a callable or its dotted path, not {type(value).__name__}.'
        )
    return value
