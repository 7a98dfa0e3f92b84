"""The admin of run records. Deleting a record allows the recorded operation to run again."""

from collections.abc import Callable
from datetime import datetime
from urllib.parse import urlencode

from django.conf import settings
from django.contrib import admin, messages
from django.contrib.admin.helpers import ACTION_CHECKBOX_NAME
from django.contrib.admin.models import CHANGE, DELETION
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied
from django.db import DEFAULT_DB_ALIAS, transaction
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import reverse
from django.utils import timezone
from django.utils.html import format_html
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from distlock._db import tables
from distlock._logging import logger
from distlock._once.run_records import FAILURE_MARK, parse_origin
from distlock._once.runs import get_record_databases
from distlock.models import RunRecord

from . import _log
from ._base import DatabaseFilter, TableAdmin, is_success_pending
from ._cells import append_note, render_badge, render_cell, render_timestamp
from ._text import render_text, truncate_name

type Records = QuerySet[RunRecord]

_CONFIRMATION_TITLES = {
    "delete_selected": _("Forget that this work has run?"),
    "clear_failure_marks": _("Clear the on_commit failure mark?"),
}


def can_view_records(request: HttpRequest) -> bool:
    return any(map(request.user.has_perm, ("distlock.view_runrecord", "distlock.forget_runrecord")))


class FailureFilter(admin.SimpleListFilter):
    title = _("outcome")
    parameter_name = "outcome"

    def lookups(self, request: HttpRequest, model_admin: object) -> list[tuple[str, str]]:
        return [("failed", str(_("An on_commit callback failed")))]

    def queryset(self, request: HttpRequest, queryset: Records) -> Records:
        return queryset.filter(ran_by__startswith=FAILURE_MARK) if self.value() else queryset


class RunRecordAdmin(TableAdmin):
    """The pages that list the records of `run_once`, `idempotent` and `lock_once`.

    Viewing requires the permission `distlock.view_runrecord`. Deleting a record, or clearing its
    `on_commit` failure mark, requires `distlock.forget_runrecord`. Stored results are never shown.
    """

    list_display = ["record_name", "work", "user", "ran", "expires"]
    fields = ["name", "work", "user", "ran", "expires"]
    list_filter = [DatabaseFilter, "ran_at", FailureFilter]
    lookup_fields = {"name", "ran_at", "ran_by", "expires_at", "database", "outcome"}
    actions = ["delete_selected", "clear_failure_marks"]
    ordering = ["-ran_at"]
    search_fields = ["name", "ran_by"]
    search_help_text = _("Any part of a name, username, view, function, task or host.")

    def has_view_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return self.has_delete_permission(request) or can_view_records(request)

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return request.user.has_perm("distlock.forget_runrecord")

    def get_aliases(self) -> list[str]:
        return get_record_databases()

    def get_queryset(self, request: HttpRequest) -> Records:
        alias = next(iter(self.get_aliases()), DEFAULT_DB_ALIAS)
        records = super().get_queryset(request).using(alias).defer("result")
        # Prevent viewing or deleting the records of other tenants.
        tenant = tables.get_tenant_schema(alias)
        return records.filter(name__startswith=f"{tenant}/") if tenant else records

    def get_object(
        self, request: HttpRequest, object_id: str, from_field: object = None
    ) -> RunRecord | None:
        rows = self.get_queryset(request).filter(pk=object_id.replace("\0", ""))
        return next(filter(None, (rows.using(alias).first() for alias in self.get_aliases())), None)

    @admin.display(description=_("name"), ordering="name")
    def record_name(self, record: RunRecord) -> str:
        return render_text(truncate_name(record.name))

    @admin.display(description=_("work"))
    def work(self, record: RunRecord) -> str:
        origin = parse_origin(record.ran_by)
        work = append_note(render_text(origin.work), render_text(origin.process))
        if not record.ran_by.startswith(FAILURE_MARK):
            return work
        title = gettext("A repeat raises LockError until the mark is cleared")
        badge = render_badge(gettext("on_commit failed"), "long", title)
        return format_html("<div>{}</div>{}", badge, work)

    @admin.display(description=_("user"))
    def user(self, record: RunRecord) -> str:
        return render_cell(_("User"), render_text(parse_origin(record.ran_by).user))

    @admin.display(description=_("ran at"), ordering="ran_at")
    def ran(self, record: RunRecord) -> str:
        return render_cell(_("Ran at"), render_timestamp(record.ran_at))

    @admin.display(description=_("expires at"), ordering="expires_at")
    def expires(self, record: RunRecord) -> str:
        expires_at = record.expires_at and render_timestamp(record.expires_at)
        return render_cell(_("Expires at"), expires_at or gettext("Never"))

    def delete_view(
        self, request: HttpRequest, object_id: str, extra_context: object = None
    ) -> HttpResponse:
        """Render the `delete_selected` confirmation for `object_id`, posting to the change list."""
        if not self.has_delete_permission(request):
            raise PermissionDenied
        list_url = reverse("admin:distlock_runrecord_changelist", current_app=self.admin_site.name)
        if not (record := self.get_object(request, unquote(object_id))):
            self.message_user(request, _("That record no longer exists."), messages.WARNING)
            return HttpResponseRedirect(list_url)
        list_url += "?" + urlencode({DatabaseFilter.parameter_name: record._state.db})
        return self._render_confirmation(request, "delete_selected", [record], list_url)

    @admin.action(description=_("Forget the selected records"), permissions=["delete"])
    def delete_selected(self, request: HttpRequest, queryset: Records) -> HttpResponse | None:
        def forget_record(record: RunRecord, row: Records) -> None:
            if row.delete()[0]:
                origin = record.ran_by.removeprefix(FAILURE_MARK)
                summary = f"Forgot the record. It was run by {origin or 'an unknown process'}."
                self._log_action(request, record, summary, DELETION)
                username = request.user.get_username()
                message = "The record of %r was forgotten by %r in the admin."
                logger.warning(message, record.name, username)

        message = _("The selected records are forgotten, so their work can run again.")
        return self._run_action(request, "delete_selected", queryset, forget_record, message)

    @admin.action(description=_("Clear the on_commit failure mark"), permissions=["delete"])
    def clear_failure_marks(self, request: HttpRequest, queryset: Records) -> HttpResponse | None:
        def clear_mark(record: RunRecord, row: Records) -> None:
            if row.update(ran_by=record.ran_by.removeprefix(FAILURE_MARK)):
                self._log_action(request, record, "Cleared the on_commit failure mark.", CHANGE)
                username = request.user.get_username()
                logger.warning("The failure mark of %r was cleared by %r.", record.name, username)

        marked = queryset.filter(ran_by__startswith=FAILURE_MARK)
        message = _("The selected records now have no failure mark.")
        return self._run_action(request, "clear_failure_marks", marked, clear_mark, message)

    def _run_action(
        self,
        request: HttpRequest,
        action: str,
        queryset: Records,
        apply_action: Callable[[RunRecord, Records], None],
        message: object,
    ) -> HttpResponse | None:
        """Confirm `action`, then call `apply_action` for each record in `queryset`."""
        records, latest_run = list(queryset), _parse_latest_run(request)
        if records and not latest_run:
            return self._render_confirmation(request, action, records, request.get_full_path())
        # An operation that ran again after `latest_run` has a new record under the same key.
        if latest_run and any(record.ran_at > latest_run for record in records):
            warning = _("Nothing was changed, because some of this work has since run again.")
            self.message_user(request, warning, messages.WARNING)
            return None
        for record in records:
            with transaction.atomic(queryset.db):
                row = self.model.objects.using(queryset.db).defer("result")
                apply_action(
                    record, row.filter(pk=record.pk, ran_at=record.ran_at, ran_by=record.ran_by)
                )
        if not is_success_pending(request, message):
            self.message_user(request, str(message), messages.SUCCESS)
        return None

    def _render_confirmation(
        self, request: HttpRequest, action: str, records: list[RunRecord], list_url: str
    ) -> HttpResponse:
        context = self.admin_site.each_context(request) | {
            "title": _CONFIRMATION_TITLES[action],
            "subtitle": None,
            "opts": self.opts,
            "action": action,
            "action_checkbox_name": ACTION_CHECKBOX_NAME,
            "list_url": list_url,
            "latest_run": max(record.ran_at for record in records).isoformat(),
            "rows": [
                {
                    "pk": record.pk,
                    "name": self.record_name(record),
                    "work": self.work(record),
                    "user": self.user(record),
                    "ran_at": self.ran(record),
                }
                for record in records
            ],
        }
        request.current_app = self.admin_site.name
        return TemplateResponse(request, f"admin/distlock/runrecord/{action}.html", context)

    def _log_action(
        self, request: HttpRequest, record: RunRecord, summary: str, action_flag: int
    ) -> None:
        _log.create_entry(request.user, RunRecord, record.pk, record.name, summary, action_flag)


def _parse_latest_run(request: HttpRequest) -> datetime | None:
    """Return the newest `ran_at` on the confirmation page, as posted in `request`, or `None`."""
    try:
        latest_run = datetime.fromisoformat(request.POST.get("latest_run", ""))
    except ValueError:
        return None
    return latest_run if timezone.is_aware(latest_run) == settings.USE_TZ else None
