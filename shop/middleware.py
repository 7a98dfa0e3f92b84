from collections.abc import Callable
from http import HTTPStatus

from django.conf import settings
from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.template.loader import render_to_string
from django.template.response import SimpleTemplateResponse
from django.utils.http import url_has_allowed_host_and_scheme

ERROR_MESSAGES: dict[int, tuple[str, str]] = {
    403: ("That is not allowed", "You do not have permission to open this page."),
    404: ("Page not found", "There is nothing at this address."),
    405: ("That needs a form", "Nothing was done. This address only receives a form."),
    409: ("The shop is busy", "Try again in a moment."),
    503: ("The shop is unavailable", "Try again in a moment."),
}
FORBIDDEN_FORM_DESCRIPTION = (
    "Nothing was done. The form may be out of date, as it is once you have signed in again. "
    "Forms also need cookies, and some need a permission."
)
DEFAULT_ERROR_MESSAGE = (
    "Something went wrong",
    "Check whether it took effect before you try again.",
)


class ErrorPageMiddleware:
    """Render unstyled error responses as shop or admin pages for browsers, with the same status."""

    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        response = self.get_response(request)
        if "text/html" in request.headers.get("Accept", "") and _is_unstyled_error(response):
            response.content = _render_error_page(request, response)
            response["Content-Type"] = "text/html; charset=utf-8"
        return response


def _is_unstyled_error(response: HttpResponse) -> bool:
    if settings.DEBUG and response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
        return False  # keep Django's debug page
    is_page = response.streaming or isinstance(response, SimpleTemplateResponse)
    return response.status_code >= HTTPStatus.BAD_REQUEST and not is_page


def _render_error_page(request: HttpRequest, response: HttpResponse) -> str:
    title, description = ERROR_MESSAGES.get(response.status_code, DEFAULT_ERROR_MESSAGE)
    if response.status_code == HTTPStatus.FORBIDDEN and request.method == "POST":
        description = FORBIDDEN_FORM_DESCRIPTION
    # distlock's error responses are plain text, and state whether any write was committed.
    if response["Content-Type"].startswith("text/plain"):
        description = response.text
    context: dict[str, object] = {"title": title, "description": description}
    is_admin = request.resolver_match and "admin" in request.resolver_match.app_names
    template = "admin/shop/error.html" if is_admin else "shop/error.html"
    if response.status_code == HTTPStatus.INTERNAL_SERVER_ERROR:
        # Omit `request`, so that no context processor queries a database that may be unavailable.
        return render_to_string(template, context)

    if is_admin:
        context |= admin.site.each_context(request)
    referer = request.headers.get("Referer")
    if url_has_allowed_host_and_scheme(referer, {request.get_host()}):
        context["referer"] = referer
    context["can_retry"] = "Retry-After" in response
    return render_to_string(template, context, request)
