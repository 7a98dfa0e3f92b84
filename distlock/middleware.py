"""Converts the lock errors that views raise to responses."""

from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin

from ._db import commits
from ._views.responses import create_error_response, has_error_response

__all__ = ["LockErrorMiddleware"]


class LockErrorMiddleware(MiddlewareMixin):
    """Converts a lock error from any view as `@distributed_lock` does. Add it to `MIDDLEWARE`.

    `LockBusy` and `StaleInstanceError` become 409, and `LockUnavailable` and `LockLost` become
    503. After a commit, an error whose response would invite a retry propagates to Django.
    """

    def process_view(self, request: HttpRequest, *args: object) -> None:
        commits.current.set(commits.Commits())

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if not has_error_response(error, request_commits := commits.current.get()):
            return None
        return create_error_response(request, error, request_commits)

    def process_response(self, request: HttpRequest, response: HttpResponse) -> HttpResponse:
        commits.current.set(None)
        return response
