"""Runs the handler of an unsafe request under the lock of the row that `get_object()` returns."""

from collections.abc import Awaitable, Callable, Mapping
from functools import cache
from typing import Any

from django.core.exceptions import ImproperlyConfigured, ObjectDoesNotExist, PermissionDenied
from django.db import router
from django.db.models import Model, QuerySet
from django.http import Http404, HttpRequest, HttpResponseBase
from rest_framework.exceptions import APIException
from rest_framework.generics import GenericAPIView
from rest_framework.response import Response

from distlock._conf.names import get_instance_lock_name, get_model_template
from distlock._core.attempts import EXCLUSIVE
from distlock._holds.state import HoldState
from distlock._instances import blocks
from distlock._instances.refresh import refresh_instance
from distlock._lock import create_lock_for
from distlock._once.idempotency import HEADER
from distlock._once.responses import REPLAYED_HEADER
from distlock._redis.clock import monotonic
from distlock._redis.wakeups import run_blocking
from distlock._rows.query import RowQuery
from distlock._runner import Call, DecoratedFunction, LockConfig
from distlock._views.locked_request import LockedRequest, get_non_atomic_aliases
from distlock.exceptions import LockBusy

from . import _etags

#: The exceptions of `get_object()` for a missing row, or a row that the user may not change.
_LOOKUP_ERRORS = (Http404, ObjectDoesNotExist, PermissionDenied, APIException)


class ObjectRequest(LockedRequest):
    """One unsafe request for one object.

    The object is looked up before the wait, and again under the lock. If a lookup fails, the
    handler still runs, since it may create the row or replay a response. `get_object()` raises.
    """

    _instance: Model

    def __init__(
        self, view: Any, request: HttpRequest, handler: Callable[[], HttpResponseBase]
    ) -> None:
        decorated = _decorate_handler(tuple(view.lock_options.items()))
        call = Call(decorated, (self, request), {}, is_async=False)
        super().__init__(call, request, get_non_atomic_aliases(request))
        self._view, self._handler = view, handler
        #: The exception that `get_object()` raises in the handler.
        self._error: Exception | None = None

    def get_response(self) -> object:
        view = self._view
        self._look_up_object, view.get_object = view.get_object, self._get_object
        try:
            self._find_object()
            return run_blocking(self.run())
        finally:
            del view.get_object

    def _find_object(self) -> None:
        view = self._view
        try:
            reject_null_characters(view.kwargs)
            self._instance = self._look_up_object()
        except _LOOKUP_ERRORS as error:
            self._error = error
        else:
            if not isinstance(self._instance, Model):
                raise ImproperlyConfigured(
                    f"LockedObjectMixin needs a model instance from {type(view).__name__}"
                    f".get_object(), not {type(self._instance).__name__}."
                )
            self._expected_versions = _etags.parse_if_match(self._request)

    def _needs_lock(self) -> bool:
        return not (self._error or self._instance._state.adding)

    def _create_lock(self, before_waiting: Callable[[], Awaitable[None]] | None) -> None:
        view, instance, options = self._view, self._instance, self._config.options
        model = instance.__class__
        self._has_default_lookup = type(view).get_object is GenericAPIView.get_object
        rows: Any = QuerySet(model)
        if self._has_default_lookup:  # one query then locks the row and repeats the lookup
            rows = view.filter_queryset(view.get_queryset())
            if view.lookup_field not in ("pk", model._meta.pk.name):
                value = view.kwargs[view.lookup_url_kwarg or view.lookup_field]
                rows = rows.filter(**{view.lookup_field: value})
        self._alias = alias = rows._db or router.db_for_write(model, instance=instance)
        for_update = options.atomic and options.limit == EXCLUSIVE
        self._query = RowQuery(rows, [instance.pk], alias, for_update)
        self._name, self._deadline = get_instance_lock_name(instance), monotonic() + options.wait
        label = f"{type(view).__module__}.{type(view).__qualname__}"
        label += f".{getattr(view, 'action', None) or str(self._request.method).lower()}"
        template = get_model_template(model)
        self._lock = create_lock_for(
            [self._name], self._options, template, label, before_waiting, database=alias
        )

    def _get_object(self) -> Model:
        if self._error:
            raise self._error
        return self._instance

    def _run_handler(self, request: HttpRequest) -> HttpResponseBase:
        view = self._view
        if self._hold:
            try:
                self._reload_object(self._hold)
            except _LOOKUP_ERRORS as error:
                self._error = error
        if self._error or not self._hold:
            return self._handler()
        expected = self._expected_versions
        if expected is not None and view._get_version(self._instance) not in expected:
            self._error = _etags.create_mismatch_error()
            if HEADER not in request.headers:  # otherwise, the handler may replay its response
                raise self._error
        view._read_version = self._read_version
        try:
            response = self._handler()
            if self._error and response.status_code < 400 and REPLAYED_HEADER not in response:
                raise self._error
            view._add_etag(response)
        finally:
            view._read_version = None
        return response

    def _reload_object(self, hold: HoldState) -> None:
        found = self._instance
        try:
            [current] = self._query.fetch_rows(hold.grants[0], self._deadline).values()
        except ObjectDoesNotExist:
            raise Http404(f"No {found._meta.object_name} matches the given query.") from None
        if self._has_default_lookup:
            self._view.check_object_permissions(self._request, current)
        else:
            refresh_instance(found, current)  # get_object() may return a cached instance
            if (current := self._look_up_object()) != found:
                raise LockBusy(self._name, "a request that has changed the result of get_object()")
        blocks.enter_row(hold, self._name, current, None)
        self._instance = current

    def _read_version(self, response: Response) -> str | None:
        """Return the version for the ETag of `response`, or `None` if the row is deleted."""
        instance = self._instance
        if instance.pk is None:
            return None
        # Query the row, which a trigger or another query may have changed. Skip the query if the
        # client sent no If-Match: an outdated version can only cause a 412, never a lost update.
        serialized = getattr(getattr(response.data, "serializer", None), "instance", None)
        if serialized is instance and self._expected_versions is None:
            return self._view._get_version(instance)  # type: ignore[no-any-return]
        rows: QuerySet[Any] = QuerySet(self._instance.__class__, using=self._alias)
        for row in rows.filter(pk=instance.pk).order_by():
            return self._view._get_version(row)  # type: ignore[no-any-return]
        return None


def reject_null_characters(url_kwargs: Mapping[str, object]) -> None:
    """Raise `Http404` if `url_kwargs` contain NUL, which would raise `DataError` on PostgreSQL."""
    if any("\0" in value for value in url_kwargs.values() if isinstance(value, str)):
        raise Http404


@cache
def _decorate_handler(option_items: tuple[tuple[str, object], ...]) -> DecoratedFunction:
    options = dict(option_items)
    config = LockConfig("object", {"atomic": options.get("using", "") is not None, **options})
    config.is_view = True
    return DecoratedFunction(ObjectRequest._run_handler, config)
