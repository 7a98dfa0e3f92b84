"""Labels holds with the running view, which Django otherwise exposes only to middleware."""

from functools import cache

from django.core.handlers.base import BaseHandler
from django.http import HttpRequest
from django.urls import ResolverMatch

from distlock._holds.work_units import current_request, labels


@cache
def install() -> None:
    original = BaseHandler.resolve_request

    def resolve_request(self: BaseHandler, request: HttpRequest) -> ResolverMatch:
        match = original(self, request)
        labels.set(("", match._func_path))
        current_request.set(request)
        return match

    BaseHandler.resolve_request = resolve_request  # type: ignore[method-assign]
