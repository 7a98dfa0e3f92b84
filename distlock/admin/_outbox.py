"""The admin list of committed task messages that are not yet published to the broker."""

from django.contrib import admin
from django.db.models import QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from distlock._db import tables
from distlock._tasks.outbox.table import get_aliases, is_table_visible
from distlock.models import OutboxMessage

from ._base import DatabaseFilter, TableAdmin
from ._cells import append_note, render_cell, render_timestamp
from ._text import render_text

_COLUMNS = ("task_name", "task_id", "created_at", "attempts", "last_error", "destination")


class OutboxMessageAdmin(TableAdmin):
    """The read-only admin of outbox messages. Task arguments are never shown.

    Viewing requires the permission `distlock.view_outboxmessage`.
    """

    list_display = ["task", "created", "failures", "error", "target"]
    fields = _COLUMNS
    lookup_fields = {*_COLUMNS, DatabaseFilter.parameter_name}
    list_display_links = None
    list_filter = [DatabaseFilter]
    ordering = ["id"]  # `id` is a UUIDv7, so the oldest message is first
    search_fields = ["task_name", "task_id"]
    search_help_text = _("Any part of a task's name or id. A running worker sends these messages.")

    def get_aliases(self) -> list[str]:
        return [alias for alias in get_aliases() if is_table_visible(alias)]

    def get_queryset(self, request: HttpRequest) -> QuerySet[OutboxMessage]:
        messages = super().get_queryset(request).defer("payload")
        if not (aliases := self.get_aliases()):
            return messages.none()
        # Hide the messages of other tenants.
        tenant = tables.get_tenant_schema(aliases[0])
        return messages.using(aliases[0]).filter(**{"tenant": tenant} if tenant else {})

    @admin.display(description=_("task"), ordering="task_name")
    def task(self, message: OutboxMessage) -> str:
        return append_note(render_text(message.task_name), render_text(message.task_id))

    @admin.display(description=_("created at"), ordering="created_at")
    def created(self, message: OutboxMessage) -> str:
        return render_cell(_("Created at"), render_timestamp(message.created_at))

    @admin.display(description=_("failures"), ordering="attempts")
    def failures(self, message: OutboxMessage) -> str:
        return render_cell(_("Failures"), str(message.attempts))

    @admin.display(description=_("last error"), ordering="last_error")
    def error(self, message: OutboxMessage) -> str:
        return render_cell(_("Last error"), render_text(message.last_error))

    @admin.display(description=_("destination"), ordering="destination")
    def target(self, message: OutboxMessage) -> str:
        return render_cell(_("Destination"), render_text(message.destination))
