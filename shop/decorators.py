from collections.abc import Callable
from functools import wraps
from typing import Any
from uuid import uuid4

from django.contrib import messages
from django.contrib.auth.models import User
from django.http import HttpRequest, HttpResponse
from django.shortcuts import redirect
from django.urls import reverse
from django.views.decorators.http import require_POST

from shop.errors import DuplicateRequestError, RequestRejectedError

View = Callable[..., HttpResponse]


class AuthenticatedRequest(HttpRequest):
    """An `HttpRequest` that has passed `require_sign_in`. Used only in type annotations."""

    user: User


def handle_form_post(error_view: str, *, duplicate_view: str = "") -> Callable[[View], View]:
    """Require an authenticated POST, and convert the view's rejections into redirects.

    `RequestRejectedError` redirects to the URL name `error_view`, with its message.
    `DuplicateRequestError` redirects to its `url`, or else to `duplicate_view` or `error_view`.
    """

    def decorate_view(view: View) -> View:
        @wraps(view)
        def call_view(request: HttpRequest, **kwargs: Any) -> HttpResponse:
            try:
                return view(request, **kwargs)
            except DuplicateRequestError as error:
                messages.info(request, str(error))
                return redirect(error.url or duplicate_view or reverse(error_view, kwargs=kwargs))
            except RequestRejectedError as error:
                messages.error(request, str(error))
                # Pass `quantity` in the query string, so that the product form keeps the input.
                # Pass a new `key` too: the message cookie makes back navigation refetch the form.
                quantity = request.POST.get("quantity", "")[:10]
                query = {"quantity": quantity, "key": str(uuid4())} if quantity else None
                return redirect(reverse(error_view, kwargs=kwargs, query=query))

        return require_POST(require_sign_in(call_view))

    return decorate_view


def require_sign_in(view: View) -> View:
    """Wrap `view` like `login_required`, and pass the sign-in page a `reason` to display."""

    @wraps(view)
    def call_view(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        if request.user.is_authenticated:
            return view(request, **kwargs)
        if request.method == "POST":
            # Set `next` to the form's page, not the POST URL. `LoginView` validates `next`.
            query = {"reason": "form", "next": request.headers.get("Referer", "")}
        else:
            query = {"reason": "page", "next": request.get_full_path()}
        return redirect(reverse("shop:sign_in", query=query))

    return call_view


def cache_for_history(view: View) -> View:
    """Cache the response of `view` for back navigation only, to preserve the form's `key`.

    The form must POST to another URL, because a POST evicts its own URL from the browser's cache.
    """

    @wraps(view)
    def call_view(request: HttpRequest, **kwargs: Any) -> HttpResponse:
        response = view(request, **kwargs)
        response["Cache-Control"] = "private, max-age=0"
        return response

    return call_view
