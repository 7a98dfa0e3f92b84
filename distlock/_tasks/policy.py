"""Validates a task's `lock*` options, and creates the lock of each run."""

import difflib
import inspect
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from inspect import Parameter
from typing import Any, Literal

from distlock._conf.options import Duration, LockOptions, clean_seconds, parse_options
from distlock._conf.text import suggest_name
from distlock._inspection.locks import get_full_name
from distlock._lock import Lock, create_lock_for
from distlock._once.runs import SingleRun, clean_keep, validate_once_options
from distlock._templates import NameResolver, NameSource, get_signature

from .fingerprints import Fingerprint


class TaskOptions:
    """The task options other than `lock`, with their defaults. See `LockedTask` for details."""

    lock_options: LockOptions = {}
    lock_on_busy: Literal["defer", "skip", "raise"] | None = None
    lock_max_defer: Duration | None = None
    lock_once: bool = False
    lock_once_keep: Duration | None = None
    lock_unique: Literal["until_started", "until_finished"] | None = None
    lock_unique_on: str | Sequence[str] | None = None
    lock_unique_ttl: Duration = 3600


ATTRIBUTES = tuple(TaskOptions.__annotations__)


class Policy:
    def __init__(
        self,
        task: TaskOptions,
        name: str,
        body: Callable[..., object],
        name_source: NameSource | None,
        convert_unknown: Callable[[object], object],
        convert_arguments: Callable[..., Any] | None = None,
    ) -> None:
        """`convert_arguments` maps a message's arguments to the `(args, kwargs)` of `body`."""
        self._task, self.name, self.body = task, name, body
        self._convert_arguments = convert_arguments
        signature = get_signature(body)
        unique_on = _clean_unique_on(task, name, signature)
        self._fingerprints = [
            Fingerprint(name, signature, convert_unknown, unique_on, normalize)
            for normalize in (False, True)
        ]
        self._resolver = None if name_source is None else NameResolver(name_source, signature, name)

        options = task.lock_options
        if not isinstance(options, Mapping):
            raise TypeError(
                f'lock_options must be a dict, such as {{"lease": 10}}, not {options!r}.'
            )
        self.once, self._keep = task.lock_once, clean_keep("lock_once_keep", task.lock_once_keep)
        if not isinstance(self.once, bool):
            raise TypeError(f"lock_once must be True or False, not {self.once!r}.")
        if self.once:
            validate_once_options(options)
            options = {**options, "atomic": True}
        elif self._keep:
            raise TypeError("lock_once_keep needs lock_once=True.")
        self.options = parse_options({"wait": 0, **options})
        self.on_busy = _clean_choice(task, "lock_on_busy", "defer", "skip", "raise") or (
            "skip" if self.options.min_hold else "defer"
        )
        # An inline call cannot be requeued, so "defer" uses the default `wait` of a lock.
        self._inline_options = parse_options(options) if self.on_busy == "defer" else self.options
        self.max_defer = math.inf
        if task.lock_max_defer is not None:
            self.max_defer = clean_seconds("lock_max_defer", task.lock_max_defer, allow_zero=True)
        self.unique = _clean_choice(task, "lock_unique", "until_started", "until_finished")
        self.unique_ttl = clean_seconds("lock_unique_ttl", task.lock_unique_ttl)

    def get_claim_name(
        self, args: Sequence[object] | None, kwargs: Mapping[str, object] | None
    ) -> str:
        return get_full_name(self._fingerprints[0](args or (), kwargs or {}))

    def create_lock(
        self, args: Sequence[object], kwargs: Mapping[str, object], label: str, is_inline: bool
    ) -> tuple[Lock, list[SingleRun]]:
        """Return the lock for `args` and `kwargs` and, with `lock_once`, their run records."""
        options = self._inline_options if is_inline else self.options
        if resolver := self._resolver:
            if self._convert_arguments and resolver.reads_attributes:
                args, kwargs = self._convert_arguments(*args, **kwargs)
            name = resolver.resolve_name(args, kwargs, self._task)
            lock = create_lock_for(
                name.names, options, resolver.template, label, instances=name.instances
            )
            return lock, [SingleRun(lock, self._keep, name)] if self.once else []
        # An argument such as "7" yields two names. Version 0.2.0 uses only the first name.
        names = [*dict.fromkeys(get_name(args, kwargs) for get_name in self._fingerprints)]
        records = (SingleRun(create_lock_for([name], options, None), self._keep) for name in names)
        return create_lock_for(names, options, self.name, label), [*records] if self.once else []


def validate_option_names(names: Iterable[str]) -> None:
    """Raise `TypeError` for a misspelled `lock_*` option in `names`, which Celery would ignore."""
    for name in names:
        if not name.startswith("lock_") or name in ATTRIBUTES:
            continue
        if (option := name.removeprefix("lock_")) in LockOptions.__optional_keys__:
            raise TypeError(f'A task has no option {name!r}. Use lock_options={{"{option}": ...}}.')
        if matches := difflib.get_close_matches(name, ATTRIBUTES, n=1, cutoff=0.8):
            raise TypeError(f"A task has no option {name!r}. Did you mean {matches[0]!r}?")


def _clean_unique_on(
    task: TaskOptions, task_name: str, signature: inspect.Signature
) -> frozenset[str] | None:
    if (value := task.lock_unique_on) is None:
        return None
    if not task.lock_unique:
        raise TypeError('lock_unique_on needs lock_unique="until_started" or "until_finished".')
    names = [value] if isinstance(value, str) else value
    if not (isinstance(names, Collection) and all(isinstance(name, str) for name in names)):
        raise TypeError(f'lock_unique_on must list arguments, such as ["account"], not {value!r}.')
    kinds = {name: parameter.kind for name, parameter in signature.parameters.items()}
    valid_names = [name for name, kind in kinds.items() if not kind.name.startswith("VAR_")]
    has_var_keyword = Parameter.VAR_KEYWORD in kinds.values()
    for name in names:
        if name not in valid_names and (name in kinds or not has_var_keyword):
            raise ValueError(
                f"lock_unique_on names {name!r}, which is not an argument of {task_name}. "
                f"{suggest_name(name, valid_names)}"
            )
    return frozenset(names)


def _clean_choice(task: TaskOptions, attribute: str, *choices: str) -> str | None:
    value: str | None = getattr(task, attribute)
    if value is not None and value not in choices:
        raise ValueError(f"{attribute} must be {' or '.join(map(repr, choices))}, not {value!r}.")
    return value
