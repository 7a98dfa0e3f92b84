"""Rejects an access check below the decorator, since a replay would skip that check."""

import inspect
import sys
from collections.abc import Sequence

from django.core.exceptions import ImproperlyConfigured
from django.http import HttpRequest

from distlock._requests import is_before_drf_dispatch
from distlock._runner import Call, DecoratedFunction

_NINJA_HINT = "directly on the operation, not in decorate_view()"


def check_decorator_order(call: Call, request: HttpRequest) -> None:
    decorated, view = call.decorated, call.view
    mixins = sys.modules.get("django.contrib.auth.mixins")  # an import would require the auth app
    if is_before_drf_dispatch(view, request):
        hint = "below @api_view, or on the handler, such as post()"
    elif getattr(view, "auth_callbacks", None):
        hint = _NINJA_HINT
    elif hasattr(decorated.function, "login_url"):  # set by user_passes_test() and its shortcuts
        hint = "below @login_required and @permission_required"
    elif mixins and mixins.AccessMixin in _get_wrapped_classes(decorated, view):
        hint = "on the handler, such as post(), not on dispatch()"
    else:
        return
    raise create_order_error(decorated.label, hint)


def create_order_error(
    label: str, hint: str = f"below the authentication. With Ninja, that is {_NINJA_HINT}"
) -> ImproperlyConfigured:
    return ImproperlyConfigured(
        f"@idempotent or @run_once on {label} runs before the request is authenticated and "
        f"authorized, so a replay would skip those checks. Put it {hint}."
    )


def _get_wrapped_classes(decorated: DecoratedFunction, view: object) -> Sequence[type]:
    """Return the classes whose `dispatch` runs inside `decorated.function`."""
    if view_class := getattr(decorated.function, "view_class", None):
        return inspect.getmro(view_class)
    if getattr(decorated.inner, "__name__", "") != "dispatch":
        return ()
    dispatch = inspect.unwrap(getattr(decorated.inner, "__func__", decorated.inner))
    classes = type(view).__mro__
    for index, base in enumerate(classes):
        if "dispatch" in vars(base) and inspect.unwrap(vars(base)["dispatch"]) is dispatch:
            return classes[index:]
    return classes
