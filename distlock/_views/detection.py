"""Distinguishes a view from a helper with a request parameter, whose caller would ignore a 409."""

import inspect
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from django.http import HttpRequest
from django.views import View

from distlock._patches import ninja
from distlock._runner import Call, get_view_class
from distlock._templates import VARIADIC_KINDS, get_signature

_VIEW_METHODS = {
    *View.http_method_names,
    *("dispatch", "list", "create", "retrieve", "update", "partial_update", "destroy"),
}
_MIDDLEWARE_METHODS = {"__call__", "process_request", "process_view"}


def is_view(call: Call, request: HttpRequest) -> bool:
    """Return whether the result of `call` becomes the response to `request`."""
    config, function = call.decorated.config, call.decorated.inner
    return_type = str(get_signature(function).return_annotation)
    if config.is_view or "Response" in return_type:
        return True
    if ninja.is_operation(request, call.decorated.function):
        return True
    match = getattr(request, "resolver_match", None)
    reachable = iterate_reachable(match.func, str(request.method)) if match else ()
    if any(candidate is getattr(function, "__func__", function) for candidate in reachable):
        return True

    instance, name = call.receiver, getattr(function, "__name__", "__call__")
    if instance is request:
        # Without `resolver_match`, the function is middleware or is called by a test.
        return not match or bool(get_view_class(function))
    if hasattr(instance, "view_func"):  # a Ninja operation, under decorate_view()
        return name == "run"
    if isinstance(instance, View):
        return name in _VIEW_METHODS or name == getattr(instance, "action", None)
    if hasattr(instance, "admin_site") or hasattr(instance, "admin_view"):
        is_action = name in request.POST.getlist("action")
        return is_action or name.endswith("_view") or name.startswith("response_")
    return name in _MIDDLEWARE_METHODS


def iterate_reachable(entry_point: object, method: str) -> Iterator[object]:
    """Yield `entry_point` and each wrapped callable that may handle the HTTP `method`."""
    pending, visited = [entry_point], {}
    while pending:
        if id(candidate := pending.pop()) not in visited:
            yield candidate
            visited[id(candidate)] = candidate
            pending += _iterate_wrapped(candidate, method)


def _iterate_wrapped(wrapper: object, method: str) -> Iterator[object]:
    """Yield the callables to which `wrapper` may pass a request with the HTTP `method`."""
    if isinstance(wrapper, partial):
        yield wrapper.func
    elif inspect.ismethod(wrapper):
        yield wrapper.__func__
    elif inspect.isfunction(wrapper):
        yield getattr(wrapper, "__wrapped__", None)
        yield getattr(get_view_class(wrapper), method.lower(), None)
        # A decorator without wraps(), such as DRF's @api_view, has its view only in its closure.
        parameters = get_signature(wrapper, follow_wrapped=False).parameters.values()
        if VARIADIC_KINDS.issubset(parameter.kind for parameter in parameters):
            for cell in wrapper.__closure__ or ():
                with suppress(ValueError):  # the cell is empty
                    yield cell.cell_contents
