"""A Django `ChangeList` whose rows are read from Redis."""

from collections.abc import Iterable
from operator import attrgetter
from typing import TYPE_CHECKING, Any, cast

from django.contrib import admin
from django.contrib.admin.views.main import ChangeList
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from distlock._admin_model import Lock
from distlock._core.records import Summary
from distlock._inspection.eviction import get_eviction_policy
from distlock._tasks.claims import ClaimInfo

from ._cells import KINDS
from ._entries import (
    REDIS_ERRORS,
    get_holders,
    get_sort_key,
    list_entries,
    load_info,
    search_entries,
)
from ._text import encode_slug

if TYPE_CHECKING:
    from ._lock_admin import LockAdmin


class EntryFilter(admin.SimpleListFilter):
    labels: dict[str, Any]

    def filter_entries(self, value: str, entries: list[Summary]) -> list[Summary]:
        raise NotImplementedError

    def lookups(self, request: HttpRequest, model_admin: object) -> Iterable[tuple[str, str]]:
        return self.labels.items()

    def queryset(self, request: HttpRequest, queryset: Any) -> Any:
        value = self.value()
        return self.filter_entries(value, queryset) if value in self.labels else queryset

    def add_counts(self, entries: list[Summary]) -> None:
        self.lookup_choices = [
            (value, f"{label} ({len(self.filter_entries(value, entries))})")
            for value, label in self.labels.items()
        ]


class StateFilter(EntryFilter):
    title = _("state")
    parameter_name = "state"
    labels = {"contended": _("Contended"), "long": _("Held long"), "late": _("Lease running out")}

    def filter_entries(self, value: str, entries: list[Summary]) -> list[Summary]:
        return list(filter(attrgetter("waiters" if value == "contended" else value), entries))


class KindFilter(EntryFilter):
    title = _("kind")
    parameter_name = "kind"
    labels = KINDS

    def filter_entries(self, value: str, entries: list[Summary]) -> list[Summary]:
        return [entry for entry in entries if entry.kind == value]


class LockChangeList(ChangeList):
    redis_error: Exception | None = None
    eviction_policy: str | None = None
    model_admin: LockAdmin

    def get_queryset(self, request: HttpRequest, exclude_parameters: object = None) -> Any:
        self.filter_specs, self.has_filters, *_, self.has_active_filters = self.get_filters(request)
        filters = cast("list[EntryFilter]", self.filter_specs)
        self.clear_all_filters_qs = self.get_query_string(
            remove=[str(spec.parameter_name) for spec in filters]
        )
        entries: list[Summary] = []
        try:
            entries = list_entries()
            self.eviction_policy = get_eviction_policy()
        except REDIS_ERRORS as error:
            self.redis_error = error
        self.full_result_count = len(entries)

        entries = search_results = search_entries(entries, self.query)
        for spec in filters:
            if not self.redis_error:
                spec.add_counts(search_results)
            entries = spec.queryset(request, entries)
        for column, direction in reversed(self.get_ordering_field_columns().items()):
            if 0 <= column < len(self.list_display) and (
                field := self.get_ordering_field(self.list_display[column])
            ):
                entries.sort(key=get_sort_key(str(field)), reverse=direction == "desc")
        return entries

    def get_ordering_field_columns(self) -> Any:
        """Default to descending `time_held`, so that new locks do not shift existing rows."""
        columns = enumerate(self.list_display)
        return super().get_ordering_field_columns() or {
            index: "desc" for index, column in columns if column == "time_held"
        }

    def get_results(self, request: HttpRequest) -> None:
        self.paginator = self.model_admin.get_paginator(request, self.queryset, self.list_per_page)
        self.result_count = self.paginator.count
        self.show_full_result_count, self.show_admin_actions = True, False
        self.can_show_all = self.result_count <= self.list_max_show_all
        self.multi_page = self.result_count > self.list_per_page
        # Locks may have been released since the last request, so clamp `page_num`.
        page = self.paginator.get_page(self.page_num)
        self.page_num = page.number
        visible_entries = self.queryset if self.show_all and self.can_show_all else page.object_list
        self.result_list = [self._create_row(entry) for entry in visible_entries]

    def _create_row(self, entry: Summary) -> Lock:
        row = Lock(pk=encode_slug(entry.name))
        row.info = load_info(entry)
        row.holders, row.waiter_count = get_holders(row.info), entry.waiters
        return row

    def url_for_result(self, result: Any) -> str:
        if isinstance(result.info, ClaimInfo):
            task = encode_slug(result.info.task_id)
            return self.model_admin.get_page_url("clear", result.pk, task)
        return self.model_admin.get_page_url("change", result.pk)

    def get_query_lock_url(self) -> str:
        """Return the detail URL for the name `query`: an idle lock may have an open transaction."""
        name = self.query.strip()
        return self.model_admin.get_page_url("change", encode_slug(name)) if name else ""
