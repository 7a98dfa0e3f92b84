"""`LockAdmin`: the change list columns, the permissions and the URL routes."""

from typing import Any

from django.contrib import admin
from django.http import HttpRequest, HttpResponse
from django.urls import URLPattern, path, reverse, reverse_lazy
from django.utils.translation import gettext as _
from django.utils.translation import gettext_lazy, ngettext

from distlock._admin_model import Lock
from distlock._tasks.claims import ClaimInfo

from . import _cells
from ._actions import ClearClaim, EndSession, Release
from ._activity import Activity
from ._base import ReadOnlyAdmin
from ._changelist import KindFilter, LockChangeList, StateFilter
from ._history import History
from ._pages import Detail, get_refresh_context
from ._text import render_text, truncate_name


def can_view_locks(request: HttpRequest) -> bool:
    return any(map(request.user.has_perm, ("distlock.view_lock", "distlock.release_lock")))


class LockAdmin(ReadOnlyAdmin):
    """The admin that lists and force-releases locks and task claims.

    Registered on the default site. For another site: `site.register(LockModel, LockAdmin)`.
    Viewing requires the permission `distlock.view_lock`, and releasing `distlock.release_lock`.
    """

    list_display = ["name", "kind", "holder", "time_held", "lease_left", "queue"]
    list_filter = [StateFilter, KindFilter]
    list_per_page = 50
    search_fields = ["id"]  # any non-empty value enables the search box
    search_help_text = gettext_lazy("Any part of a name, host, pid, view or task.")
    preserve_filters = False
    actions = None

    def has_view_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return self.has_release_permission(request) or can_view_locks(request)

    def has_release_permission(self, request: HttpRequest) -> bool:
        return request.user.has_perm("distlock.release_lock")

    def get_urls(self) -> list[URLPattern]:
        routes: list[tuple[str, str, Any]] = [
            ("", "changelist", self.changelist_view),
            ("activity/", "activity", Activity.as_view(admin=self)),
            ("history/", "log", History.as_view(admin=self)),
            ("<slug>/change/", "change", Detail.as_view(admin=self)),
            ("<slug>/release/<int:fence>/", "release", Release.as_view(admin=self)),
            ("<slug>/end/<using>/<xid>/", "end", EndSession.as_view(admin=self)),
            ("<slug>/clear/<task>/", "clear", ClearClaim.as_view(admin=self)),
        ]
        patterns = []
        for route, name, view in routes:
            protected_view: Any = self.admin_site.admin_view(view)
            protected_view.login_url = reverse_lazy("admin:login", current_app=self.admin_site.name)
            patterns.append(path(route, protected_view, name=f"distlock_lock_{name}"))
        return patterns

    def get_page_url(self, page: str, *args: object) -> str:
        return reverse(f"admin:distlock_lock_{page}", args=args, current_app=self.admin_site.name)

    def get_changelist(self, request: HttpRequest, **kwargs: object) -> type[LockChangeList]:
        return LockChangeList

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = get_refresh_context(request) | (extra_context or {})
        return super().changelist_view(request, context)

    @admin.display(description=gettext_lazy("name"), ordering="name")
    def name(self, row: Lock) -> str:
        return render_text(truncate_name(row.info.name))

    @admin.display(description=gettext_lazy("kind"), ordering="kind")
    def kind(self, row: Lock) -> str:
        return _cells.render_kind(row.info)

    @admin.display(description=gettext_lazy("holder"), ordering="holders")
    def holder(self, row: Lock) -> str:
        if isinstance(row.info, ClaimInfo):
            return _cells.render_task(row.info)
        if not row.holders:
            return _("Changing hands")
        first = _cells.render_participant(row.holders[0])
        count = len(row.holders) - 1
        note = ngettext("and %d other", "and %d others", count) % count
        return _cells.append_note(first, note) if count else first

    @admin.display(description=gettext_lazy("time held"), ordering="seniority")
    def time_held(self, row: Lock) -> str:
        content = row.holders and _cells.render_time_held(row.holders[0])
        return _cells.render_cell(_("Time held"), content)

    @admin.display(description=gettext_lazy("lease left"), ordering="lease_left")
    def lease_left(self, row: Lock) -> str:
        bar = row.holders and _cells.render_lease_bar(_cells.find_most_urgent_holder(row.holders))
        return _cells.render_cell(_("Lease left"), bar)

    @admin.display(description=gettext_lazy("queue"), ordering="waiters")
    def queue(self, row: Lock) -> str:
        count = row.waiter_count
        title = ngettext("%d waiting", "%d waiting", count) % count
        badge = count and _cells.render_badge(count, "contended", title)
        return _cells.render_cell(_("Queue"), badge)
