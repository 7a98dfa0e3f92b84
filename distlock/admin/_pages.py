"""The base view of the admin pages, and the detail page of one lock."""

from itertools import chain
from typing import TYPE_CHECKING, Any, cast

from django.contrib import messages
from django.contrib.admin.models import LogEntry
from django.contrib.admin.utils import quote, unquote
from django.core.exceptions import PermissionDenied
from django.db import DatabaseError
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.http.response import HttpResponseBase
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils.translation import gettext as _
from django.views import View

from distlock._conf.names import clean_names, get_model_template, get_row_lock_name
from distlock._conf.text import escape_invisible
from distlock._core.records import HolderInfo, WaiterInfo
from distlock._inspection.locks import describe_lock, get_full_name, iter_snapshots
from distlock._inspection.sessions import Session, find_session, get_session_databases

from . import _cells, _log
from ._entries import REDIS_ERRORS
from ._text import DIGEST_PREFIX, decode_slug, encode_slug, format_slug, render_text, truncate_name

if TYPE_CHECKING:
    from ._lock_admin import LockAdmin

MAX_WAITERS = 100
MAX_HISTORY_ROWS = 10


def is_refresh(request: HttpRequest) -> bool:
    return "Distlock-Refresh" in request.headers


def get_refresh_context(request: HttpRequest) -> dict[str, Any]:
    """Return empty `messages` if `request` is a refresh, to preserve another tab's messages."""
    return {"messages": []} if is_refresh(request) else {}


def _clean_slug(raw_slug: str) -> str:
    """Return `raw_slug` in the canonical form that `LogEntry.object_id` stores."""
    slug = unquote(raw_slug)  # the admin's "Recent actions" links quote the slug
    if slug.startswith(DIGEST_PREFIX):
        return escape_invisible(slug)
    try:
        return encode_slug(clean_names([decode_slug(slug)])[0])
    except ValueError:
        raise Http404 from None


class Page(View):
    admin = cast("LockAdmin", None)  # set by `as_view()`
    slug: str

    def has_permission(self) -> bool:
        return self.admin.has_view_permission(self.request)

    def dispatch(self, request: HttpRequest, *args: object, **kwargs: Any) -> HttpResponseBase:
        if not self.has_permission():
            raise PermissionDenied
        if "slug" in kwargs:
            self.slug = _clean_slug(kwargs.pop("slug"))
        try:
            return super().dispatch(request, **kwargs)
        except REDIS_ERRORS as error:
            if request.method != "POST":
                return self.render("detail", redis_error=error, **self.get_log_context())
            self.admin.message_user(request, _("Nothing was done."), messages.ERROR)
            return HttpResponseRedirect(request.get_full_path())  # the GET displays the error

    def find_name(self) -> str | None:
        """Return the name for `slug`, or `None` for a digest unknown to the log and Redis."""
        if not self.slug.startswith(DIGEST_PREFIX):
            return decode_slug(self.slug)
        logged_names = map(_log.get_lock_name, _log.find_entries(self.slug)[:1])
        names = chain(logged_names, (name for name, _values, _now in iter_snapshots()))
        return next((name for name in names if encode_slug(name) == self.slug), None)

    def get_log_context(self) -> dict[str, Any]:
        """Return the part of the detail page's context that does not require Redis."""
        entries = _log.find_entries(self.slug)
        latest = list(entries[:MAX_HISTORY_ROWS])
        if not self.slug.startswith(DIGEST_PREFIX):
            title = format_slug(self.slug)
        else:
            title = _log.get_lock_name(latest[0]) if latest else _("Lock")
        return {
            "title": title,
            "slug": self.slug,
            "history": [build_history_row(entry) for entry in latest],
            "history_count": entries.count() if len(latest) == MAX_HISTORY_ROWS else 0,
        }

    def render(self, template: str, **context: object) -> HttpResponse:
        site = self.admin.admin_site
        self.request.current_app = site.name
        defaults = site.each_context(self.request) | get_refresh_context(self.request)
        context = {**defaults, "opts": self.admin.opts, "subtitle": None, **context}
        return TemplateResponse(self.request, f"admin/distlock/lock/{template}.html", context)


def build_holder_row(holder: HolderInfo) -> dict[str, Any]:
    return {
        "identity": _cells.render_participant(holder),
        "fence": str(holder.fence),  # the template would add thousands separators to an int
        "since": holder.acquired_at,
        "held": _cells.render_time_held(holder),
        "lease": _cells.render_lease_bar(holder),
    }


def _build_waiter_row(waiter: WaiterInfo) -> dict[str, Any]:
    identity, waited = _cells.render_participant(waiter), _cells.format_seconds(waiter.waited)
    return {"identity": identity, "kind": _cells.KINDS[waiter.kind], "waited": waited}


def build_session_row(session: Session) -> dict[str, Any]:
    transaction_age, statement_age = session.transaction_age, session.statement_age
    return {
        "session": session,
        "pid": str(session.pid),
        "using": encode_slug(session.using),
        "transaction_age": transaction_age and _cells.format_seconds(transaction_age),
        "statement_age": statement_age and _cells.format_seconds(statement_age),
    }


def build_history_row(entry: LogEntry) -> dict[str, Any]:
    return {
        "entry": entry,
        "name": render_text(truncate_name(_log.get_lock_name(entry))),
        "summary": render_text(_log.get_action_summary(entry)),
        "is_lock": _log.is_lock_entry(entry),
    }


class Detail(Page):
    def get(self, request: HttpRequest) -> HttpResponse:
        if (name := self.find_name()) is None:
            return self.render("detail", **self.get_log_context())
        lock = describe_lock(name)
        queue = [_build_waiter_row(waiter) for waiter in lock.queue[:MAX_WAITERS]]
        return self.render(
            "detail",
            name=render_text(name),
            kind=_cells.render_kind(lock) if lock.holders or lock.waiters else None,
            holders=[build_holder_row(holder) for holder in lock.holders],
            queue=queue,
            hidden_waiter_count=lock.waiters - len(queue),
            can_release=self.admin.has_release_permission(request),
            **self.get_log_context() | {"title": escape_invisible(name)},
            **self._get_session_context(name),
            **self._get_object_context(name),
        )

    def _get_session_context(self, name: str) -> dict[str, Any]:
        sessions, failures = [], []
        # A refresh skips transactions under 1 s old, because each probe opens a connection.
        min_age = 1 if is_refresh(self.request) else 0
        for using in get_session_databases():
            try:
                if session := find_session(name, using, min_age):
                    sessions.append(build_session_row(session))
            except DatabaseError as error:
                failures.append((using, error))
        return {"sessions": sessions, "database_failures": failures}

    def _get_object_context(self, name: str) -> dict[str, Any]:
        """Return the context for the row that `name` locks, if the user has view permission."""
        site, request = self.admin.admin_site, self.request
        if not name.isprintable():  # PostgreSQL rejects a query parameter that contains NUL
            return {}
        for model, model_admin in site._registry.items():
            # KEY_FUNCTION may have added a prefix to the row's lock name.
            pk = name.partition(get_model_template(model).removesuffix("{pk}"))[2]
            try:
                is_match = pk and get_full_name(get_row_lock_name(model, pk)) == name
            except ValueError:  # `pk` is not a valid primary key for `model`
                continue
            row = model_admin.get_object(request, pk) if is_match else None
            if row is not None and model_admin.has_view_or_change_permission(request, row):
                url_name = f"admin:{model._meta.app_label}_{model._meta.model_name}_change"
                url = reverse(url_name, args=[quote(row.pk)], current_app=site.name)
                return {"object": row, "object_url": url}
        return {}
