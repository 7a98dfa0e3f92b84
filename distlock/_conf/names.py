"""Validates lock names, and derives lock names from model instances and primary keys."""

from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from functools import cache
from typing import Any

from django.conf import settings
from django.core.exceptions import BadRequest, ValidationError
from django.db.models import CompositePrimaryKey, Model
from django.utils.timezone import make_aware

MAX_LENGTH = 4096
MAX_NAMES = 1000
_NO_NAME_CAUSE = "The request names nothing to lock."

Name = str | Model


class InvalidNameError(ValueError):
    """A lock name is invalid. `client_message` is safe to send to an HTTP client."""

    def __init__(self, message: str, client_message: str | None = None) -> None:
        super().__init__(message)
        self.client_message = client_message or message


class NameTooLargeError(BadRequest, InvalidNameError):
    """Lock names are too long or too many. A `BadRequest`, as names often come from requests."""


def clean_names(names: Sequence[object]) -> tuple[str, ...]:
    if not names:
        raise InvalidNameError("A lock needs at least one name.", _NO_NAME_CAUSE)
    if len(names) > MAX_NAMES:
        raise NameTooLargeError(f"A lock can have {MAX_NAMES:,} names at most, not {len(names):,}.")
    return tuple(sorted({_clean_name(name) for name in names}))


def _clean_name(name: object) -> str:
    if isinstance(name, Model):
        name = get_instance_lock_name(name)
    if not isinstance(name, str):
        raise TypeError(
            f"A lock's name must be text or a saved model instance, not {type(name).__name__}."
        )
    if not name:
        raise InvalidNameError("A lock's name cannot be empty.", _NO_NAME_CAUSE)
    if len(name) > MAX_LENGTH:
        raise NameTooLargeError(
            f"A lock's name can have {MAX_LENGTH:,} characters at most, not {len(name):,}."
        )
    return name


def get_template(names: Sequence[object]) -> str | None:
    """Return the model's name template if `names` are all instances of one model."""
    classes = {name.__class__ for name in names}
    if len(classes) == 1 and issubclass(model := classes.pop(), Model):
        return get_model_template(model)
    return None


def get_model_template(model: type[Model]) -> str:
    return f"{_get_root_label(model)}:{{pk}}"


def get_instance_lock_name(instance: Model) -> str:
    # `type()` would return the class of a lazy object, such as `request.user`.
    model = instance.__class__
    # A UUID `pk` is set before the first save, so also check `_state.adding`.
    if instance.pk is None or instance._state.adding:
        raise ValueError(f"This {model.__name__} must be saved before it can be locked.")
    return get_row_lock_name(model, instance.pk)


def get_row_lock_name(model: type[Model], pk: object) -> str:
    key = clean_pk(model, pk)
    parts = key if isinstance(key, tuple) else (key,)
    return f"{_get_root_label(model)}:{','.join(map(_format_key_part, parts))}"


def clean_pk(model: type[Model], pk: object) -> Any:
    """Return `pk` in the database's form, so that 7, "7" and " 007" identify one row.

    Raises `model.DoesNotExist` for a `pk` that `get(pk=...)` would reject.
    """
    field = model._meta.pk
    try:
        if isinstance(field, CompositePrimaryKey):
            if not isinstance(pk, tuple | list):
                raise TypeError
            return tuple(map(_clean_key_part, field.fields, pk, strict=True))
        return _clean_key_part(field, pk)
    except TypeError, ValueError, OverflowError, ValidationError:
        message = f"{pk!r:.80} is not a primary key of {model.__name__}."
        raise _get_invalid_key_error(model)(message) from None


@cache
def _get_invalid_key_error(model: type[Model]) -> type[InvalidNameError]:
    return type("InvalidKey", (InvalidNameError, model.DoesNotExist), {})  # type: ignore[attr-defined]


def _clean_key_part(field: Any, value: object) -> Any:
    if field.is_relation and isinstance(value, field.related_model._meta.concrete_model):
        value = getattr(value, field.target_field.attname)
    if (key := field.to_python(value)) is None:
        raise TypeError
    if isinstance(key, str) and b"\0" in key.encode():  # `encode()` raises for a lone surrogate
        raise ValueError
    is_naive = isinstance(key, datetime) and not key.tzinfo
    return make_aware(key) if is_naive and settings.USE_TZ else key


def _format_key_part(part: object) -> str:
    if isinstance(part, Decimal):
        return f"{part.normalize():f}"
    if isinstance(part, datetime) and part.tzinfo:
        return str(part.astimezone(UTC))
    return str(part)


@cache
def _get_root_label(model: type[Model]) -> str:
    """Return the label of the root model of `model`. Proxies and child models share its row."""
    root = model._meta.concrete_model or model
    while (link := root._meta.pk.remote_field) and link.parent_link:
        root = link.model._meta.concrete_model or link.model
    return root._meta.label_lower
