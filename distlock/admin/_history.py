"""The audit log page for locks, claims and run records, which works without Redis."""

from django.core.paginator import Paginator
from django.db.models import Model
from django.http import HttpRequest, HttpResponse
from django.utils.translation import gettext as _

from distlock._admin_model import Lock
from distlock._conf.text import escape_invisible
from distlock.models import RunRecord

from . import _log
from ._pages import Page, build_history_row
from ._run_records import can_view_records

PAGE_SIZE = 50


class History(Page):
    def has_permission(self) -> bool:
        return bool(self._get_visible_models())

    def _get_visible_models(self) -> list[type[Model]]:
        models: list[type[Model]] = [Lock] if super().has_permission() else []
        return [*models, RunRecord] if can_view_records(self.request) else models

    def get(self, request: HttpRequest) -> HttpResponse:
        query, lock = request.GET.get("q", ""), escape_invisible(request.GET.get("lock", ""))
        entries = _log.find_entries(lock, query, self._get_visible_models())
        page = Paginator(entries, PAGE_SIZE).get_page(request.GET.get("p"))
        return self.render(
            "history",
            title=_("History"),
            query=query,
            lock=lock,
            page=page,
            history=[build_history_row(entry) for entry in page],
        )
