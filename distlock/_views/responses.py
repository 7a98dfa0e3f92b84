"""The error responses of a locked view, which never contain a lock name or a host name."""

from functools import partial
from http import HTTPStatus
from inspect import isawaitable

from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.translation import gettext as _

from distlock._async import run_in_thread
from distlock._conf.names import NameTooLargeError
from distlock._db.commits import Commits
from distlock._logging import logger
from distlock._requests import get_django_request
from distlock._runner import Call
from distlock._templates import BlankValueError
from distlock.exceptions import LockBusy, LockLost, LockUnavailable, StaleInstanceError

from .detection import is_view
from .frameworks import Rejection, handle_rejection
from .lock_names import AnonymousUserError, IncompleteRequestError

_JSON, _PROBLEM = "application/json", "application/problem+json"


async def convert_error(
    call: Call, request: HttpRequest, error: Exception, commits: Commits
) -> object:
    """Return the response that replaces `error`, or `None` if `error` must be raised."""
    if not (has_error_response(error, commits) and is_view(call, request)):
        return None
    busy_response = call.decorated.config.busy_response
    if not (busy_response and isinstance(error, LockBusy)):
        return create_error_response(request, error, commits)
    set_rejected(request, True)
    response = await run_in_thread(call.wakeup_type, lambda: busy_response(request, error))
    return await response if isawaitable(response) and not call.wakeup_type.blocking else response


def has_error_response(error: BaseException, commits: Commits | None) -> bool:
    """Return whether `error` becomes a response. After `commits`, a retry may be unsafe."""
    if not isinstance(error, LockBusy | LockLost | LockUnavailable):
        return isinstance(
            error,
            StaleInstanceError
            | NameTooLargeError
            | BlankValueError
            | IncompleteRequestError
            | AnonymousUserError,
        )
    # A write outside any lock, such as get_or_create(), must not turn LockBusy into a 500.
    if commits and (commits.under_lock if isinstance(error, LockBusy) else commits.any):
        error.after_commit = True
    return not error.after_commit


def create_error_response(
    request: HttpRequest, error: BaseException, commits: Commits | None
) -> HttpResponse:
    set_rejected(request, True)
    reject = partial(create_rejection, request, cause=error)
    if isinstance(error, StaleInstanceError):
        logger.warning("%s", error)  # the cause may be a bug in the view, which `error` describes
        return reject(409, "stale_instance", _("Another request has changed this."))
    if isinstance(error, AnonymousUserError):
        return reject(403, "not_authenticated", str(error))
    if isinstance(error, BlankValueError):  # str(error) contains the lock name
        return reject(400, "invalid", _("A required value in the request is blank."))
    if not isinstance(error, LockBusy | LockLost | LockUnavailable):
        return reject(400, "invalid", str(error))
    if isinstance(error, LockUnavailable):  # LockLost has already been logged
        logger.error("%s", error)
    if commits and commits.any:
        message = _("This is busy with another request, and was only partly done.")
        return reject(409, "partly_done", message)
    if isinstance(error, LockBusy):
        message = _("This is busy with another request. Try again in a moment.")
        response = reject(409, "lock_busy", message)
    else:
        message = _("This is unavailable right now. Try again in a moment.")
        response = reject(503, "lock_unavailable", message)
    response["Retry-After"] = "1"
    return response


def set_rejected(request: HttpRequest, value: bool) -> None:
    """Record whether `request` got a lock error response, which `idempotent` must not store."""
    vars(get_django_request(request))["_distlock_rejected"] = value


def is_rejected(request: HttpRequest) -> bool:
    return getattr(get_django_request(request), "_distlock_rejected", False)


def create_rejection(
    request: HttpRequest, status: int, code: str, message: str, cause: BaseException | None = None
) -> HttpResponse:
    """Return a `status` response from DRF's or Ninja's exception handler, or as JSON or text.

    Under `idempotent`, the default JSON follows RFC 9457.
    """
    body: dict[str, object] = {"detail": message, "code": code}
    content_type, offered_types = None, ["text/plain", _JSON]
    if hasattr(request, "idempotency_key"):
        body = {"type": "about:blank", "title": HTTPStatus(status).phrase, "status": status} | body
        content_type, offered_types = _PROBLEM, [_PROBLEM, _JSON, "text/plain", "text/html"]
    rejection = Rejection(status, code, message, body, content_type, cause)
    if (response := handle_rejection(request, rejection)) is None:
        if request.get_preferred_type(offered_types) in (_PROBLEM, _JSON):
            response = JsonResponse(body, content_type=content_type or _JSON, status=status)
        else:
            response = HttpResponse(message, "text/plain; charset=utf-8", status)
    response["Cache-Control"] = "no-store"
    return response
