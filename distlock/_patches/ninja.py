"""Converts a Django Ninja operation's result to a response inside the lock's transaction.

Ninja converts only after the operation returns, and has no public API for the conversion, so this
module uses two private methods of `Operation`. Ninja also has no hook for a router's decorator to
extend the schema. tests/views/test_ninja.py and test_schemas.py fail if a target changes.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any

from django.http import HttpRequest, HttpResponse, HttpResponseBase


def register_function(wrapper: Callable[..., Any]) -> None:
    """Patch Ninja if `wrapper` becomes an operation, without importing Ninja."""
    if "ninja.operation" in sys.modules:  # add_decorator() runs after the callbacks below
        _patch_operation()
    attributes, name = vars(wrapper), "_ninja_contribute_to_operation"
    # Copy the list, since wraps() shares it with the wrapped function.
    attributes[name] = [*attributes.get(name, ()), lambda operation: _patch_operation()]


@cache
def _patch_operation() -> None:
    """Wrap `_get_values`, which runs after authentication and just before the view function."""
    operation_class = sys.modules["ninja.operation"].Operation
    api_class = sys.modules["ninja"].NinjaAPI
    original, original_on_exception = operation_class._get_values, api_class.on_exception

    @wraps(original)
    def get_values(
        self: object, request: HttpRequest, path_params: object, temporal_response: HttpResponse
    ) -> object:
        vars(request)["_distlock_operation"] = self, temporal_response
        return original(self, request, path_params, temporal_response)

    @wraps(original_on_exception)
    def handle_exception(self: object, request: HttpRequest, exc: Exception) -> object:
        response = original_on_exception(self, request, exc)
        if isinstance(response, HttpResponseBase):
            # As in DRF, `exception` marks an error response. A lock in decorate_view() rolls back.
            vars(response)["exception"] = True
        return response

    operation_class._get_values, api_class.on_exception = get_values, handle_exception
    _patch_schema()


def _patch_schema() -> None:
    """Add the headers and statuses that `_views.openapi` has attached to an operation."""
    schema_class = sys.modules["ninja.openapi.schema"].OpenAPISchema
    original = schema_class.methods

    @wraps(original)
    def describe_methods(self: object, operations: list[Any]) -> dict[str, Any]:
        result: dict[str, Any] = original(self, operations)
        for operation in operations:
            for function in operation.view_func, operation.run:  # decorate_view() wraps `run`
                for schema in getattr(function, "_distlock_schemas", ()):
                    for method in result.keys() & map(str.lower, operation.methods):
                        result[method] = dict(result[method])  # the methods share one dict
                        schema.apply(result[method], method, status_type=int)
        return result

    schema_class.methods = describe_methods


def find_api(request: HttpRequest) -> object:
    """Return the `NinjaAPI` that serves `request`, or `None`."""
    if is_in_operation(request):
        return vars(request)["_distlock_operation"][0].api
    # In decorate_view() or middleware, only the closure of the URL's view refers to the API.
    view = inspect.unwrap(match.func) if (match := request.resolver_match) else None
    if inspect.isfunction(view) and view.__module__ == "ninja.operation":
        return inspect.getclosurevars(view).nonlocals["self"].operations[0].api
    return None


def is_in_operation(request: object) -> bool:
    return "_distlock_operation" in vars(request)


def is_operation(request: object, function: Callable[..., Any]) -> bool:
    """Return whether `function` is the operation of `request`, ignoring decorators."""
    if not is_in_operation(request):
        return False
    operation, _ = vars(request)["_distlock_operation"]
    return inspect.unwrap(operation.view_func) is inspect.unwrap(function)


def convert_result(
    request: object, function: Callable[..., Any], result: object, *, only_if_outermost: bool
) -> object:
    """Return the response for `result`, or `result` itself if `function` is not the operation.

    `only_if_outermost` skips the conversion under an outer decorator, such as `paginate`.
    """
    if not is_operation(request, function):
        return result
    operation, temporal_response = vars(request)["_distlock_operation"]
    is_outermost = getattr(operation.view_func, "__wrapped__", None) is function
    if operation.stream_format or (only_if_outermost and not is_outermost):
        return result
    return operation._result_to_response(request, result, temporal_response)
