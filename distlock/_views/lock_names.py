"""Evaluates a lock name from a request, and records which request attributes are read.

The recorded attributes are reloaded under the lock. A missing request value is a client error.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from django.contrib.auth import get_user_model
from django.core.exceptions import (
    BadRequest,
    ImproperlyConfigured,
    ObjectDoesNotExist,
    PermissionDenied,
)
from django.db import router
from django.db.models import Model, QuerySet
from django.http import HttpRequest
from django.utils.functional import LazyObject
from django.utils.translation import gettext as _

from distlock._conf.names import InvalidNameError, NameTooLargeError
from distlock._instances.refresh import refresh_instance
from distlock._patches import ninja
from distlock._requests import get_django_request, is_before_drf_dispatch
from distlock._runner import Call
from distlock._templates import BlankValueError, MissingValueError

#: The request attributes that contain client input, each with its term in error messages.
_INPUT_LABELS = {
    "headers": "header",
    "META": "header",
    "GET": "parameter",
    "query_params": "parameter",
    "POST": "field",
    "data": "field",
    "FILES": "file",
    "COOKIES": "cookie",
    "session": "session value",
}


class IncompleteRequestError(BadRequest, ValueError):
    """The request lacks a value that the lock name uses."""


class AnonymousUserError(PermissionDenied, ValueError):
    """The lock name uses `request.user`, and the request is not authenticated."""


def evaluate_name[T](
    resolve: Callable[[], T], request: HttpRequest, call: Call, is_scope: bool = False
) -> tuple[T, set[str]]:
    """Return `resolve()`, and the names of the `request` attributes that `resolve` read.

    `resolve` evaluates the lock name of `call`, or its `scope` option if `is_scope` is true.
    Raises `IncompleteRequestError` or `AnonymousUserError` if `request` lacks a value in the name.
    """
    accessed = set[str]()
    try:
        if not (is_scope or call.decorated.resolver.reads_members):
            return resolve(), accessed
        with _track_access(request, accessed):
            result = resolve()
    except (ValueError, TypeError, AttributeError, KeyError) as error:
        _check_drf_user(call, request, accessed)
        if {"user", "session"} <= accessed:
            # The lazy user reads `request.session` only once, so a second call shows whether
            # `resolve` reads the session directly.
            with suppress(Exception), _track_access(request, accessed := set()):
                resolve()
        if client_error := _convert_to_client_error(error, request, accessed):
            raise client_error from error
        raise
    _check_drf_user(call, request, accessed)
    return result, accessed


def _check_drf_user(call: Call, request: HttpRequest, accessed: set[str]) -> None:
    if "user" in accessed and is_before_drf_dispatch(call.view, request):
        raise ImproperlyConfigured(
            "The lock name uses request.user before DRF has authenticated it. Put the decorator "
            "below @api_view, or on the handler, such as post()."
        )


@contextmanager
def _track_access(request: HttpRequest, accessed: set[str]) -> Iterator[None]:
    """Add to `accessed` the name of each `request` attribute that the block reads."""
    original_class: type = request.__class__
    vars(request)["_distlock_accessed"] = accessed
    request.__class__ = _create_tracking_class(original_class)
    try:
        yield
    finally:
        request.__class__ = original_class


@cache
def _create_tracking_class(request_class: Any) -> type[HttpRequest]:
    def get_attribute(request: HttpRequest, name: str) -> object:
        object.__getattribute__(request, "_distlock_accessed").add(name)
        return request_class.__getattribute__(request, name)

    return type(request_class.__name__, (request_class,), {"__getattribute__": get_attribute})


def get_accessed_instances(request: HttpRequest, accessed: set[str]) -> list[object]:
    """Return the `accessed` attributes that are model instances or lazy objects."""
    values = [getattr(request, name, None) for name in accessed if not name.startswith("_")]
    if "user" in accessed:  # request.auser() caches a separate instance
        values.append(getattr(get_django_request(request), "_acached_user", None))
    return [value for value in values if issubclass(type(value), Model | LazyObject)]


def reload_instances(values: list[object]) -> None:
    """Refresh the saved instances in `values` in place, since the view may reference them."""
    saved = [value for value in values if isinstance(value, Model) and not value._state.adding]
    for value in {id(value._state): value for value in saved}.values():
        model, instance = value.__class__, getattr(value, "_wrapped", value)
        alias = router.db_for_write(model, instance=instance)
        if (current := QuerySet(model, using=alias).filter(pk=value.pk).first()) is None:
            raise IncompleteRequestError(_("The %s no longer exists.") % model._meta.verbose_name)
        refresh_instance(instance, current)


def _convert_to_client_error(
    error: Exception, request: HttpRequest, accessed: set[str]
) -> Exception | None:
    """Return the 4xx exception that replaces `error`, or `None` for a programming error."""
    field = error.field if isinstance(error, MissingValueError) else ""
    cause = error.__cause__ if isinstance(error, MissingValueError) else error
    if isinstance(error, NameTooLargeError):
        return None
    if field and not any(f".{name}" in field for name in accessed):
        # Every argument of a Ninja operation comes from the request.
        is_omitted = cause is None and ninja.is_in_operation(request)
        is_missing = is_omitted or isinstance(error, BlankValueError)
        return _create_missing_error(f"value {field}") if is_missing else None
    if (
        "user" in accessed
        and ".user" in (field or ".user")
        and _is_missing_user_error(cause, request)
    ):
        return AnonymousUserError(_("You must be signed in to do this."))
    if isinstance(error, InvalidNameError):
        return IncompleteRequestError(error.client_message)
    if field and _is_missing_value(cause, field):
        item = re.search(r"\.(\w+)\[(.*?)\]", field)
        if item and item[1] in _INPUT_LABELS:
            return _create_missing_error(f"{_INPUT_LABELS[item[1]]} {item[2]}")
        return _create_missing_error(field.rpartition("request.")[2])
    inputs = sorted(accessed & _INPUT_LABELS.keys())
    if isinstance(error, MissingValueError) and not field and inputs:
        return _create_missing_error(_INPUT_LABELS[inputs[0]])
    if isinstance(error, KeyError) and error.args and isinstance(key := error.args[0], str):
        for name in inputs:
            if key not in getattr(request, name):
                return _create_missing_error(f"{_INPUT_LABELS[name]} {key}")
    return None


def _create_missing_error(description: str) -> IncompleteRequestError:
    return IncompleteRequestError(_("The request lacks the %s.") % description)


def _is_missing_user_error(cause: BaseException | None, request: HttpRequest) -> bool:
    if not hasattr(request, "user") or getattr(request.user, "is_authenticated", False):
        return False
    if isinstance(cause, AttributeError):  # a misspelled attribute is a programming error
        return hasattr(get_user_model(), cause.name or "")
    return cause is None or "AnonymousUser" in str(cause) or "None is not" in str(cause)


def _is_missing_value(cause: BaseException | None, field: str) -> bool:
    if cause is None or isinstance(cause, LookupError | ObjectDoesNotExist):
        return True
    if isinstance(cause, AttributeError):
        return cause.obj is None
    return ".data[" in field  # the JSON body has an unexpected type
