"""Shows the headers and statuses of the mixins and decorators in drf-spectacular's schema."""

import inspect
import sys
from typing import Any

from rest_framework.permissions import SAFE_METHODS

from distlock._patches import spectacular
from distlock._views.detection import iterate_reachable
from distlock._views.openapi import LOCK_STATUSES, OperationSchema, get_schemas

from ._mixins import IdempotentCreateMixin, LockedObjectMixin

_IF_MATCH = {
    "name": "If-Match",
    "description": "An earlier response's ETag. The request fails if the object has changed since.",
    "required": False,
    "schema": {"type": "string"},
}
_PRECONDITION_STATUSES = {
    400: "The request is invalid. For a malformed If-Match: `if_match_invalid`.",
    412: "The object has changed since the ETag in If-Match: `precondition_failed`.",
}
_ETAG = {"ETag": "The object's version, for If-Match."}


def install() -> None:
    if "drf_spectacular" in sys.modules:  # INSTALLED_APPS has already imported the package
        spectacular.install(_extend_operation)


def _extend_operation(operation: dict[str, Any], view: Any, method: str) -> None:
    handler = getattr(view, getattr(view, "action", None) or method.lower(), None)
    if isinstance(view, IdempotentCreateMixin):
        handler = view._get_idempotent_handler(method) or handler
        _remove_docstring(operation, IdempotentCreateMixin)
    for entry_point in handler, view.dispatch:
        for function in iterate_reachable(entry_point, method):
            for schema in get_schemas(function):
                schema.apply(operation, method)
    if not isinstance(view, LockedObjectMixin):
        return
    _remove_docstring(operation, LockedObjectMixin)
    has_lookup = any(item["in"] == "path" for item in operation.get("parameters", ()))
    if view._is_detail_request(method, has_lookup):
        statuses = _PRECONDITION_STATUSES | ({} if method in SAFE_METHODS else LOCK_STATUSES)
        headers = {} if method == "DELETE" else _ETAG
        OperationSchema(statuses, [_IF_MATCH], headers).apply(operation, method)


def _remove_docstring(operation: dict[str, Any], mixin: type) -> None:
    """Remove the docstring of `mixin`, which drf-spectacular inherits, from `operation`."""
    if operation.get("description") == inspect.getdoc(mixin):
        del operation["description"]
