"""Resolves a lock name template or callable against a call's arguments."""

import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from hashlib import blake2b
from itertools import islice, product
from string import Formatter
from typing import Any
from uuid import UUID

from django.core.exceptions import BadRequest
from django.db.models import Model

from ._conf.names import MAX_NAMES, Name, clean_names, get_instance_lock_name

NameSource = str | Callable[..., Name | Iterable[Name]]

_formatter = Formatter()
_Parameter = inspect.Parameter
VARIADIC_KINDS = frozenset({_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD})


def get_signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Return the signature of `function`, allowing annotations imported under `TYPE_CHECKING`."""
    return inspect.signature(
        function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
    )


class MissingValueError(ValueError, TypeError):
    """The template `field` has no value. `field` is empty if a callable returned no value."""

    def __init__(self, message: str, field: str = "") -> None:
        super().__init__(message)
        self.field = field


class BlankValueError(BadRequest, MissingValueError):
    """A lock name value is blank. Usually client input, so `BadRequest` makes Django return 400."""


@dataclass(slots=True)
class ResolvedName:
    """The lock names of one call, and the template field values in those names."""

    _resolver: NameResolver
    names: Sequence[Name]
    instances: list[Model]
    _values: Sequence[object] = ()
    #: Each field's value as it appears in the name.
    texts: Sequence[str] = ()

    def get_equivalent_names(self) -> Sequence[Name]:
        """Return `names`, and the name with each integer or UUID text in its canonical form.

        All representations of one primary key share the canonical name. `names` is included because
        the value may be a text id, and because 0.2.0 locks only `names`.
        """
        canonical_keys = [
            _get_canonical_keys(v) if isinstance(v, str) else () for v in self._values
        ]
        if not any(canonical_keys):
            return self.names
        fields = zip(canonical_keys, self.texts, self._resolver.fields, strict=True)
        choices = [
            [_format_value(key, spec, conversion) for key in keys] or [text]
            for keys, text, (_, spec, conversion) in fields
        ]
        return [*self.names, *map(self._resolver.join_texts, product(*choices))]

    def get_fingerprint(self) -> str:
        """Return a hash that distinguishes different values that produce the same name.

        The hash covers the offsets of separators inside values, not the template, so `"order:{pk}"`
        and `"{kind}:{pk}"` match. The result is "" for a callable, a constant or a lone field.
        """
        literals = self._resolver.literals
        if len(literals) < 2 or literals == ["", ""]:
            return ""
        separators = {text[-1:] for text in literals[:-1]} | {text[:1] for text in literals[1:]}
        offsets, end = [], 0
        for literal, value, text in zip(literals, self._values, self.texts, strict=False):
            if end and not literal:  # two adjacent fields have no separator
                offsets.append(-end)
            start, end = end + len(literal), end + len(literal) + len(text)
            # The model's label in an instance's name is not part of the value.
            first_index = text.find(":") + 1 if isinstance(value, Model) else 0
            offsets += [start + i for i in range(first_index, len(text)) if text[i] in separators]
        return blake2b(str(offsets).encode(), digest_size=16).hexdigest()


class NameResolver:
    """A name template or callable, checked against the `signature` of the locked function."""

    def __init__(self, source: NameSource, signature: inspect.Signature, label: str) -> None:
        if not (isinstance(source, str) or callable(source)):
            raise TypeError(f"A lock's name must be a template or a callable, not {source!r}.")
        self._source, self._label = source, label
        #: The lock's name in metrics.
        self.template = source if isinstance(source, str) else label
        #: The template's literal text and its fields. Both lists are empty for a callable.
        self.literals, self.fields = (
            _parse_template(source) if isinstance(source, str) else ([], [])
        )
        self._pattern = "%s".join(literal.replace("%", "%%") for literal in self.literals)

        fields = [field for field, *_ in self.fields]
        #: Whether the name may depend on the attributes of an argument.
        self.reads_attributes = callable(source) or any("." in field for field in fields)
        #: Whether the name may depend on the attributes or items of an argument.
        self.reads_members = self.reads_attributes or any("[" in field for field in fields)

        parameters = signature.parameters.values()
        self._positional = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._variadic = {p.kind: p.name for p in parameters if p.kind in VARIADIC_KINDS}
        if _Parameter.VAR_KEYWORD not in self._variadic:
            for field in fields:
                if _get_argument_name(field) not in {*signature.parameters, "self"}:
                    raise self._create_unknown_field_error(field, signature.parameters)

    def resolve_name(
        self, args: Sequence[object], kwargs: Mapping[str, object], bound_instance: object = None
    ) -> ResolvedName:
        if not isinstance(self._source, str):
            names: Any = self._source(*args, **kwargs)
            if isinstance(names, str | bytes | Model) or not isinstance(names, Iterable):
                names = [names]
            names = list(islice(names, MAX_NAMES + 1))
            if any(name is None for name in names):
                raise MissingValueError(
                    "A lock's name must be text or a saved model instance, not NoneType."
                )
            if any(isinstance(name, str) and name.isspace() for name in names):
                raise BlankValueError("A lock's name cannot be blank.")
            return ResolvedName(self, names, [])

        values = self._defaults.copy()
        if bound_instance is not None:
            values["self"] = bound_instance
        values.update(zip(self._positional, args, strict=False))
        for kind, name in self._variadic.items():
            values[name] = (
                kwargs if kind is _Parameter.VAR_KEYWORD else args[len(self._positional) :]
            )
        values.update(kwargs)
        field_values, texts, instances = [], [], []
        for field, spec, conversion in self.fields:
            field_values.append(value := self._get_value(field, values))
            if type(value) not in (int, str) and isinstance(value, Model):
                instances.append(value)
                value = get_instance_lock_name(value)  # str(instance) is not stable or unique
            texts.append(_format_value(value, spec, conversion))
        return ResolvedName(self, [self.join_texts(texts)], instances, field_values, texts)

    def join_texts(self, texts: Sequence[str]) -> str:
        """Return the template with `texts` in place of its fields."""
        return self._pattern % tuple(texts)

    def _get_value(self, field: str, values: Mapping[str, object]) -> object:
        if field in values:
            value = values[field]
        elif _get_argument_name(field) not in values:
            raise self._create_unknown_field_error(field, values)
        else:
            try:
                value, _ = _formatter.get_field(field, (), values)
            except (AttributeError, LookupError, TypeError) as error:
                message = f"{self._describe_field(field)} cannot be read: {error!r}"
                raise MissingValueError(message, field) from error
        if type(value) is int or (type(value) is not str and isinstance(value, Model)):
            return value
        if value is None:
            message = f"{self._describe_field(field)} is None, so unrelated calls would share it."
            raise MissingValueError(message, field)
        if not (value if isinstance(value, bytes) else str(value)).strip():
            message = f"{self._describe_field(field)} is blank, so unrelated calls would share it."
            raise BlankValueError(message, field)
        if type(value) is not str and " at 0x" in str(value):
            raise ValueError(
                f"{self._describe_field(field)} is a {type(value).__name__}, whose text differs in "
                "every process. Name one of its attributes."
            )
        return value

    def _describe_field(self, field: str) -> str:
        return f"{{{field}}} in the lock name {self.template!r}"

    def _create_unknown_field_error(self, field: str, argument_names: Iterable[str]) -> ValueError:
        return ValueError(
            f"{self._describe_field(field)} is not an argument of {self._label}, "
            f"which has: {', '.join(argument_names) or 'none'}."
        )


def _parse_template(template: str) -> tuple[list[str], list[tuple[str, str, str | None]]]:
    """Return the literals of `template`, and each field with its format spec and conversion."""
    clean_names([template])
    try:
        parts = list(_formatter.parse(template))
    except ValueError as error:
        raise ValueError(f"The lock name {template!r} is not a valid template: {error}.") from None
    literals, fields = [""], []
    for literal, field, spec, conversion in parts:
        literals[-1] += literal
        if field is not None:
            if not _get_argument_name(field).isidentifier():
                raise ValueError(f"Each field in the lock name {template!r} must name an argument.")
            literals.append("")
            fields.append((field, spec or "", conversion))
    return literals, fields


def _format_value(value: object, spec: str, conversion: str | None) -> str:
    return format(_formatter.convert_field(value, conversion) if conversion else value, spec)


def _get_canonical_keys(value: str) -> list[str]:
    """Return the canonical integer and UUID forms of `value`, or [] if no other form exists."""
    keys = []
    try:  # noqa: SIM105 - suppress() would double the cost of the common case
        keys.append(str(int(value)))
    except ValueError:
        pass
    if len(value) >= 32:
        with suppress(ValueError):
            keys.append(str(UUID(value)))
    return [] if keys == [value] else keys


def _get_argument_name(field: str) -> str:
    return re.split(r"[.\[]", field, maxsplit=1)[0]
