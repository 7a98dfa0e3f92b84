"""Helpers for Django's `HttpRequest` and for its DRF wrapper, `Request`."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeIs, cast

from django.http import HttpRequest


class DrfRequest(Protocol):
    """The attributes that DRF's `Request` adds. Other attributes are proxied to `HttpRequest`."""

    _request: HttpRequest
    data: object
    parser_context: Mapping[str, Any]


def find_request(args: Sequence[object]) -> HttpRequest | None:
    """Return the request in `args`, or `None`. A view's request is first, or follows `self`."""
    for candidate in args[:2]:
        if isinstance(candidate, HttpRequest) or is_drf_request(candidate):
            return cast("HttpRequest", candidate)
    return None


def is_drf_request(candidate: object) -> TypeIs[DrfRequest]:
    return hasattr(type(candidate), "successful_authenticator")


def is_before_drf_dispatch(view: object, request: HttpRequest) -> bool:
    """Return whether `view` is a DRF view that has not yet authenticated `request`."""
    return hasattr(view, "perform_authentication") and not is_drf_request(request)


def get_django_request(request: HttpRequest) -> HttpRequest:
    return request._request if is_drf_request(request) else request
