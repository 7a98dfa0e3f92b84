"""Passes the rejection of a DRF or Ninja request to that framework's exception handler."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from django.db import connections
from django.http import HttpRequest, HttpResponse
lazy from ninja.errors import HttpError
lazy from rest_framework.exceptions import APIException, ErrorDetail

from distlock._db.guard import get_guard
from distlock._patches import ninja
from distlock._requests import is_drf_request
from distlock.exceptions import LockError


class Rejection(NamedTuple):
    status: int
    code: str
    message: str
    #: Replaces the body of the framework's default handler, which omits `code`.
    body: Mapping[str, object]
    #: The JSON media type of `body`, or `None` for the framework's default.
    content_type: str | None
    cause: BaseException | None


def handle_rejection(request: HttpRequest, rejection: Rejection) -> HttpResponse | None:
    """Return the DRF or Ninja response for `rejection`, or `None` for a plain Django view."""
    if is_drf_request(request):
        return _handle_in_drf(request.parser_context["view"], rejection)
    if api := ninja.find_api(request):
        return _handle_in_ninja(api, request, rejection)
    match = getattr(request, "resolver_match", None)
    if match and hasattr(getattr(match.func, "cls", None), "perform_authentication"):
        view = _create_drf_view(request, match)
        response = view.finalize_response(view.request, _handle_in_drf(view, rejection))
        return response.render() if hasattr(response, "render") else response  # type: ignore[no-any-return]
    return None


@contextmanager
def protect_test_transactions() -> Iterator[None]:
    """Undo DRF's `set_rollback()` on a `TestCase` transaction, which is not the request's."""
    protected = [
        connection
        for connection in connections.all(initialized_only=True)
        if (guard := get_guard(connection))
        and guard.is_in_test()
        and not (guard.is_open() or connection.needs_rollback)
    ]
    try:
        yield
    finally:
        for connection in protected:
            if connection.needs_rollback:
                connection.set_rollback(False)


def _create_drf_view(request: HttpRequest, match: Any) -> Any:
    """Return the DRF view of `match`, set up as by `dispatch()`, for its exception handler."""
    view = match.func.cls(**match.func.initkwargs)
    view.action_map = getattr(match.func, "actions", {})
    for method, action in view.action_map.items():
        setattr(view, method, getattr(view, action))
    view.setup(request, *match.args, **match.kwargs)
    view.request = view.initialize_request(request, *match.args, **match.kwargs)
    view.headers = view.default_response_headers
    view.format_kwarg = view.get_format_suffix(**match.kwargs)
    return view


def _handle_in_drf(view: Any, rejection: Rejection) -> HttpResponse:
    error = _create_error(APIException, rejection)
    vars(error).update(
        detail=ErrorDetail(rejection.message, rejection.code), default_code=rejection.code
    )
    with protect_test_transactions():
        response = view.handle_exception(error)
    if getattr(response, "data", None) == {"detail": rejection.message}:
        response.data = rejection.body
        renderer = getattr(view.request, "accepted_renderer", None)
        if renderer and renderer.media_type == "application/json":
            response.content_type = rejection.content_type
    return response  # type: ignore[no-any-return]


def _handle_in_ninja(api: Any, request: HttpRequest, rejection: Rejection) -> HttpResponse:
    response: HttpResponse = api.on_exception(request, _create_error(HttpError, rejection))
    default = api.create_response(request, {"detail": rejection.message}, status=rejection.status)
    if getattr(response, "content", None) == default.content:
        response.content = api.renderer.render(
            request, rejection.body, response_status=response.status_code
        )
        if rejection.content_type and api.renderer.media_type == "application/json":
            response["Content-Type"] = rejection.content_type
    return response


def _create_error(base: type[Exception], rejection: Rejection) -> Exception:
    """Return an exception that matches handlers for `base` and for `rejection.cause`."""
    cause = rejection.cause
    bases: tuple[type, ...] = (type(cause), base) if isinstance(cause, LockError) else (base,)
    error_class = _create_error_class(bases)
    error = error_class.__new__(error_class, rejection.message)
    vars(error).update(vars(cause) if isinstance(cause, LockError) else {})
    vars(error).update(status_code=rejection.status, code=rejection.code, message=rejection.message)
    error.__cause__ = cause
    return error


@cache
def _create_error_class(bases: tuple[type, ...]) -> type[Exception]:
    # Handlers send str(error) to the client, and `LockError.__str__` exposes a lock name and host.
    return type(bases[0].__name__, bases, {"__str__": Exception.__str__})
