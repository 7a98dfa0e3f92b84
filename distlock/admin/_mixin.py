"""`LockableAdminMixin`, for the admin of a model that has `LockableMixin`."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import LogEntry
from django.contrib.admin.options import TO_FIELD_VAR, get_content_type_for_model
from django.contrib.admin.utils import unquote
from django.core import checks
from django.core.exceptions import ValidationError
from django.db import connections, router, transaction
from django.db.models import Model, QuerySet
from django.forms import Media, ModelForm
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.urls import NoReverseMatch, reverse
from django.utils.html import format_html
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from distlock._conf.names import clean_pk
from distlock._core.records import LockInfo
from distlock._inspection.locks import describe_locks, get_full_name
from distlock._logging import logger
from distlock.exceptions import LockBusy, LockError, LockLost, LockUnavailable, StaleInstanceError
from distlock.models import LockableMixin

from ._base import is_success_pending
from ._lock_admin import can_view_locks
from ._stale_forms import StaleState, add_stale_check
from ._text import encode_slug, format_participant, render_text

if TYPE_CHECKING:
    Base = admin.ModelAdmin[Any]
else:
    Base = object

_LOCK_ERRORS = (LockBusy, LockLost, LockUnavailable, StaleInstanceError)
_SESSION_KEY = "_distlock_saved"
#: The maximum digests per session, so that a cookie-based session stays within the size limit.
_MAX_SAVED_DIGESTS = 10


class LockableAdminMixin(Base):
    """A `ModelAdmin` mixin that locks a `LockableMixin` instance during a save or a delete.

    Only edited fields are written. If an edited field has changed since the page was rendered, the
    form is redisplayed with the newer value. If acquisition fails, the page shows an error and
    nothing is saved. Add "locked_by" to `list_display` for a column that names the holder.
    """

    @property
    def media(self) -> Media:
        return super().media + Media(js=["distlock/submit_guard.js"])

    def message_user(self, request: HttpRequest, message: Any, *args: Any, **kwargs: Any) -> None:
        if not is_success_pending(request, message):
            super().message_user(request, message, *args, **kwargs)

    def check(self, **kwargs: Any) -> list[checks.CheckMessage]:
        errors = super().check(**kwargs)
        if not issubclass(self.model, LockableMixin):
            message = f"LockableAdminMixin needs {self.model.__name__} to be lockable."
            hint = "Add distlock.models.LockableMixin to the model's bases."
            errors.append(checks.Error(message, hint, type(self), "distlock.E101"))
        return errors

    @admin.display(description=gettext_lazy("locked by"))
    def locked_by(self, obj: LockableMixin) -> str | None:
        """Return the lock status of `obj`, with its holder if the user may view locks."""
        if obj._state.adding:
            return None
        [lock] = vars(obj).get("_distlock_locks") or _get_row_locks([obj])
        if not isinstance(lock, LockInfo):
            return lock
        # Django passes no request to a column, so the views store the permission on `obj`.
        if not vars(obj).get("_distlock_can_view"):
            return _("Locked")
        holders = render_text(_format_holders(lock))
        url_name = f"{self.admin_site.name}:distlock_lock_change"
        try:
            url = reverse(url_name, args=[encode_slug(lock.name)])
        except NoReverseMatch:  # this site has no lock pages
            return holders
        return format_html('<a href="{}">{}</a>', url, holders)

    def get_changelist_instance(self, request: HttpRequest) -> Any:
        changelist = super().get_changelist_instance(request)
        rows, can_view = list(changelist.result_list), can_view_locks(request)
        for row in rows:
            row._distlock_can_view = can_view
        if "locked_by" in changelist.list_display:
            # A list that is redisplayed with errors must not show this request as the holder.
            own_keys = vars(request).get("_distlock_held_keys", ())
            for row, lock in zip(rows, _get_row_locks(rows), strict=True):
                row._distlock_locks = [None if row.pk in own_keys else lock]
        return changelist

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        context["adminform"].form.instance._distlock_can_view = can_view_locks(request)
        return super().render_change_form(request, context, *args, **kwargs)

    def changeform_view(
        self, request: HttpRequest, object_id: str | None = None, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        view = partial(super().changeform_view, request, object_id, *args, **kwargs)
        if request.method != "POST":
            return view()
        if object_id is None or "_saveasnew" in request.POST:
            # A new row has no lock name yet, but `save_model()` may acquire a lock.
            return self._run_locked_view(request, [], view, has_form=True)
        row = self._find_row(request, object_id)
        if row is None or not self.has_change_permission(request, row):
            return view()
        return self._run_locked_view(request, [row.pk], view, has_form=True)

    def delete_view(
        self, request: HttpRequest, object_id: str, *args: Any, **kwargs: Any
    ) -> HttpResponse:
        view = partial(super().delete_view, request, object_id, *args, **kwargs)
        row = self._find_row(request, object_id) if request.method == "POST" else None
        if row is None or not self.has_delete_permission(request, row):
            return view()
        return self._run_locked_view(request, [row.pk], view, has_form=False)

    def changelist_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        view = partial(super().changelist_view, request, *args, **kwargs)
        post, raw_keys = request.POST, []
        is_deleting = "delete_selected" in post.getlist("action") and "post" in post
        if is_deleting and self.has_delete_permission(request):
            raw_keys += post.getlist(ACTION_CHECKBOX_NAME)
        if self.list_editable and "_save" in post and self.has_change_permission(request):
            field = re.compile(rf"form-\d+-{re.escape(self.opts.pk.name)}")
            raw_keys += [str(post[key]) for key in post if field.fullmatch(key)]
        keys = []
        for key in raw_keys:
            with suppress(ValueError):  # Django's view rejects the invalid key
                keys.append(clean_pk(self.model, key))
        if keys:
            return self._run_locked_view(request, keys, view, has_form=not is_deleting)
        return self._run_action(request, view) if "action" in post else view()

    def get_queryset(self, request: HttpRequest) -> QuerySet[Any]:
        rows = super().get_queryset(request)
        # Read from the primary: a replica may lack the previous holder's writes.
        using = getattr(request, "_distlock_using", None)
        return rows.using(using) if using and not rows._db else rows  # type: ignore[attr-defined]

    def get_form(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        form = super().get_form(request, *args, **kwargs)
        return _add_lock_error(request, _add_stale_check(request, form))

    def get_changelist_formset(self, request: HttpRequest, **kwargs: Any) -> Any:
        formset: Any = super().get_changelist_formset(request, **kwargs)
        formset.form = _add_stale_check(request, formset.form)
        return _add_lock_error(request, formset)

    def get_formsets_with_inlines(
        self, request: HttpRequest, obj: Model | None = None
    ) -> Iterator[Any]:
        for formset, inline in super().get_formsets_with_inlines(request, obj):
            formset.form = _add_stale_check(request, formset.form, parent=obj)
            yield formset, inline

    def save_form(self, request: HttpRequest, form: ModelForm[Any], change: bool) -> Any:
        if error := getattr(request, "_distlock_error", None):
            raise error  # a subclass built its form without `_add_lock_error()`
        return super().save_form(request, form, change)

    def _find_row(self, request: HttpRequest, object_id: str) -> Any:
        """Return the row `object_id` for a permission check. Django rereads the locked row."""
        to_field = request.POST.get(TO_FIELD_VAR, request.GET.get(TO_FIELD_VAR))
        if to_field and not self.to_field_allowed(request, to_field):
            return None
        request._distlock_using = router.db_for_write(self.model)  # type: ignore[attr-defined]
        return self.get_object(request, unquote(object_id), to_field)

    def _run_locked_view(
        self, request: Any, keys: list[Any], view: Callable[[], HttpResponse], has_form: bool
    ) -> HttpResponse:
        request._distlock_using = router.db_for_write(self.model)
        using = self.get_queryset(request)._db or request._distlock_using  # type: ignore[attr-defined]
        message_count = len(request._messages._queued_messages)
        try:
            with ExitStack() as stack:
                rows = self.model._base_manager.using(using)
                try:
                    stack.enter_context(self.model.get_many_locked(keys, queryset=rows))
                except self.model.DoesNotExist:
                    message = _("Nothing was changed: a row is gone.")
                    return self._redirect_with_error(request, message)
                request._distlock_held_keys = set(keys)
                response = view()
            if isinstance(response, HttpResponseRedirect):
                _store_saved_digests(request)
            return _set_conflict_status(request, response)
        except _LOCK_ERRORS as error:
            if error.after_commit:
                raise
            # Discard the messages of the rolled-back save.
            del request._messages._queued_messages[message_count:]
            # Rendering the form runs queries, which fail while `needs_rollback` is set.
            connection = connections[using]
            if (connection.in_atomic_block and connection.needs_rollback) or not has_form:
                return self._redirect_with_error(request, _get_error_message(error))
            request._distlock_error = error
        return _set_conflict_status(request, view())  # redisplay the form with the posted data

    def _run_action(self, request: Any, view: Callable[[], HttpResponse]) -> HttpResponse:
        """Run the admin action in `view`, which acquires its own locks and may commit partially."""
        message_count = len(request._messages._queued_messages)
        try:
            return view()
        except _LOCK_ERRORS as error:
            logger.warning("An action in the admin was stopped: %s", error)
            for connection in connections.all(initialized_only=True):
                if connection.settings_dict["ATOMIC_REQUESTS"] and connection.in_atomic_block:
                    transaction.set_rollback(True, connection.alias)  # as if `error` propagated
                    del request._messages._queued_messages[message_count:]
            message = _(
                "The action stopped at a lock that is busy or unavailable. "
                "Some of its work may have been done."
            )
            if isinstance(error, StaleInstanceError):
                message = _(
                    "The action stopped at a row that other work had changed. "
                    "Some of its work may have been done."
                )
            return self._redirect_with_error(request, message)

    def _redirect_with_error(self, request: HttpRequest, message: str) -> HttpResponse:
        self.message_user(request, message, messages.ERROR)
        return HttpResponseRedirect(request.get_full_path())


def _add_stale_check(request: Any, form: Any, parent: Model | None = None) -> Any:
    def has_saved_since(instance: Model, time: datetime) -> bool:
        logged_instance = parent or instance
        return LogEntry.objects.filter(
            user_id=request.user.pk,
            content_type=get_content_type_for_model(logged_instance),
            object_id=str(logged_instance.pk),
            action_time__gte=time,
        ).exists()

    if not getattr(form._meta.model, "lock_check_stale", True):
        return form
    return add_stale_check(form, has_saved_since, _get_stale_state(request))


def _get_stale_state(request: Any) -> StaleState:
    saved_digests = getattr(request, "session", {}).get(_SESSION_KEY, {})
    state: StaleState = vars(request).setdefault("_distlock_stale", StaleState(saved_digests))
    return state


def _store_saved_digests(request: Any) -> None:
    state = _get_stale_state(request)
    if state.posted_digests and hasattr(request, "session"):
        digests = {**state.saved_digests, **state.posted_digests}
        request.session[_SESSION_KEY] = dict(list(digests.items())[-_MAX_SAVED_DIGESTS:])


def _set_conflict_status(request: HttpRequest, response: HttpResponse) -> HttpResponse:
    error = getattr(request, "_distlock_error", None)
    has_conflict = _get_stale_state(request).has_conflict or isinstance(error, StaleInstanceError)
    if has_conflict and response.status_code == 200:
        response.status_code = 409
    return response


def _get_error_message(error: LockError) -> str:
    if isinstance(error, StaleInstanceError):
        return _("Nothing was changed, because other work has changed the same data.")
    if isinstance(error, LockBusy):
        return _("Nothing was changed, because other work has the lock. Try again in a moment.")
    return _("Nothing was changed, because the lock is unavailable. Try again in a moment.")


def _add_lock_error(request: HttpRequest, form: Any) -> Any:
    """Return the class `form`, subclassed to fail validation if `request` had a lock error."""
    if not (error := getattr(request, "_distlock_error", None)):
        return form

    def clean(self: object) -> None:
        raise ValidationError(_get_error_message(error), code="locked")

    return type(form)(form.__name__, (form,), {"clean": clean})


def _get_row_locks(rows: Iterable[LockableMixin]) -> list[LockInfo | str | None]:
    """Return for each of `rows` a `LockInfo`, `None` if idle, or a Redis outage message."""
    names = [get_full_name(row.lock_name) for row in rows]
    try:
        locks = describe_locks(names)
    except LockUnavailable:
        return [_("Unknown: Redis is unavailable")] * len(names)
    return [locks.get(name) for name in names]


def _format_holders(lock: LockInfo) -> str:
    if (count := len(lock.holders)) > 1:
        return ngettext("%d holder", "%d holders", count) % count
    return format_participant(lock.holders[0]) if count else _("Changing hands")
