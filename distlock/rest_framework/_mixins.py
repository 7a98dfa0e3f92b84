"""View mixins. Each wraps the handler in `initial()`, so a subclass's handler is also wrapped."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from django.core.exceptions import ImproperlyConfigured
from django.db import transaction
from django.db.models import Model
from django.http import HttpRequest, HttpResponseBase
from rest_framework.generics import GenericAPIView
from rest_framework.permissions import SAFE_METHODS
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from distlock._conf.options import LockOptions
from distlock._once.idempotency import HEADER
from distlock._views.frameworks import protect_test_transactions
from distlock._views.locked_request import (
    NonAtomicAliases,
    enter_contexts,
    get_atomic_aliases,
    get_non_atomic_aliases,
)
from distlock._views.openapi import get_schemas
from distlock._views.responses import create_rejection
from distlock.decorators import idempotent

from . import _etags
from ._object_request import ObjectRequest, reject_null_characters

if TYPE_CHECKING:
    _View = GenericAPIView[Any]
else:
    _View = object

_Handler = Callable[..., HttpResponseBase]


class LockedObjectMixin(_View):
    """Runs each unsafe request for one object under that row's lock, in a transaction.

    Permissions are checked before the wait, and `get_object()` then returns the current row.
    Detail responses have an `ETag`, and an `If-Match` that no longer matches gets 412.

    Attributes:
        lock_options: Any options of `Lock`, or `None` for no lock and no `ETag`. Also accepted as
            an argument of `@action`.
    """

    lock_options: LockOptions | None = {}
    #: Returns the version for a response's ETag.
    _read_version: Callable[[Response], str | None] | None = None

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _check_base_order(cls, LockedObjectMixin)

    def get_etag_state(self, instance: Any) -> object:
        """Return the JSON-like state of `instance` for `If-Match`: by default, all its fields."""
        return _etags.get_row_state(instance)

    @classmethod
    def as_view(cls, *args: Any, **kwargs: Any) -> Any:
        view = super().as_view(*args, **kwargs)
        # A waiter must have no open transaction, so dispatch() implements ATOMIC_REQUESTS.
        aliases = getattr(view, "_non_atomic_requests", ())
        vars(view)["_non_atomic_requests"] = NonAtomicAliases(aliases)
        return view

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        method = str(request.method)
        has_lookup = (self.lookup_url_kwarg or self.lookup_field) in kwargs
        self._is_detail = self._is_detail_request(method, has_lookup)
        aliases: list[str] = []
        if method in SAFE_METHODS or not self._is_detail:
            _, aliases = get_atomic_aliases(get_non_atomic_aliases(request))
        with enter_contexts(map(transaction.atomic, aliases)):
            return super().dispatch(request, *args, **kwargs)

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        name = str(request.method).lower()
        handler = getattr(self, name, None) if name in self.http_method_names else None
        if handler is None or self.lock_options is None or name in ("options", "trace"):
            return
        if request.method in SAFE_METHODS:
            vars(self)["get_object"] = partial(self._get_object_with_version, self.get_object)
        elif self._is_detail:
            setattr(self, name, partial(self._run_locked, handler))
        else:
            vars(self)["get_object"] = self._reject_unlocked_lookup

    def handle_exception(self, exc: Exception) -> Any:
        if isinstance(exc, _etags.PreconditionError):
            return create_rejection(self.request, *exc.args)
        with protect_test_transactions():
            return super().handle_exception(exc)

    def finalize_response(self, request: Request, response: Any, *args: Any, **kwargs: Any) -> Any:
        self._add_etag(response)
        return super().finalize_response(request, response, *args, **kwargs)

    def _is_detail_request(self, method: str, has_lookup: bool) -> bool:
        if self.lock_options is None:
            return False
        if (detail := getattr(self, "detail", None)) is not None:  # set by a router
            return bool(detail)
        action = getattr(self, "action_map", {}).get(method.lower())
        if action == "create" or (method == "POST" and not action and hasattr(self, "create")):
            return False
        has_own_lookup = type(self).get_object is not GenericAPIView.get_object
        return has_lookup or (has_own_lookup and method in ("PUT", "PATCH", "DELETE"))

    def _run_locked(self, handler: _Handler, request: Request, /, *args: Any, **kwargs: Any) -> Any:
        call_handler = partial(handler, request, *args, **kwargs)
        return ObjectRequest(self, request, call_handler).get_response()

    def _get_object_with_version(self, get_object: Callable[[], object]) -> object:
        reject_null_characters(self.kwargs)
        if isinstance(instance := get_object(), Model) and not self._read_version:
            # Compute the version before serialization, so it is never newer than the response data.
            version, expected = self._get_version(instance), _etags.parse_if_match(self.request)
            if expected is not None and version not in expected:
                raise _etags.create_mismatch_error()
            self._read_version = lambda response: version
        return instance

    def _reject_unlocked_lookup(self) -> None:
        raise ImproperlyConfigured(
            f"{type(self).__name__}.get_object() was called outside a detail route, so its row is "
            "not locked. Use @action(detail=True), or pass lock_options=None and take the lock."
        )

    def _get_version(self, instance: Model) -> str:
        return _etags.hash_state(self.get_etag_state(instance))

    def _add_etag(self, response: object) -> None:
        if not (self._read_version and isinstance(response, Response)) or "ETag" in response:
            return
        if 200 <= response.status_code < 300 and (version := self._read_version(response)):
            _etags.set_etag(response, version)


class IdempotentCreateMixin(_View):
    """Applies `@idempotent` to `create`, including a subclass's own `create`.

    Attributes:
        idempotency_options: The arguments of `@idempotent`, such as `{"required": False}`.
    """

    idempotency_options: Mapping[str, Any] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _check_base_order(cls, IdempotentCreateMixin)

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        super().initial(request, *args, **kwargs)
        if handler := self._get_idempotent_handler(method := str(request.method)):
            setattr(self, method.lower(), partial(handler, self))

    def _get_idempotent_handler(self, method: str) -> _Handler | None:
        if hasattr(self, "action_map"):
            name = "create" if getattr(self, "action", None) == "create" else ""
        else:
            name = "post" if method == "POST" else ""
        if not hasattr(type(self), name):
            return None
        return _decorate_create(type(self), name, tuple(self.idempotency_options.items()))


@cache
def _decorate_create(
    view_class: type, name: str, option_items: tuple[tuple[str, Any], ...]
) -> _Handler | None:
    """Return `view_class`'s method `name` with `@idempotent`, or `None` if already applied."""
    method: _Handler = getattr(view_class, name)
    schemas = (*get_schemas(method), *get_schemas(getattr(view_class, "create", None)))
    if any(header["name"] == HEADER for schema in schemas for header in schema.request_headers):
        return None

    def create_object(self: object, request: Request, *args: Any, **kwargs: Any) -> Any:
        return method(self, request, *args, **kwargs)

    # The module and qualified name label the lock and the run record.
    create_object.__module__ = view_class.__module__
    create_object.__qualname__ = f"{view_class.__qualname__}.{name}"
    return idempotent(**dict(option_items))(create_object)


def _check_base_order(view_class: type, mixin: type) -> None:
    bases = view_class.__mro__
    if APIView in bases and bases.index(APIView) < bases.index(mixin):
        raise TypeError(
            f"{mixin.__name__} has no effect after DRF's view class. Put it first in the bases "
            f"of {view_class.__name__}."
        )
