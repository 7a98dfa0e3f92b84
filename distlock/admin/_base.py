"""Base classes for the admins of locks, run records and outbox messages."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from django.contrib import admin, messages
from django.contrib.admin.views.main import ChangeList
from django.contrib.messages.storage.base import Message
from django.db.models import QuerySet
from django.http import HttpRequest, HttpResponse
from django.utils.text import capfirst
from django.utils.translation import gettext_lazy as _

if TYPE_CHECKING:
    _ModelAdmin = admin.ModelAdmin[Any]
else:
    _ModelAdmin = admin.ModelAdmin


class ReadOnlyAdmin(_ModelAdmin):
    show_facets = admin.ShowFacets.NEVER

    class Media:
        css = {"all": ["distlock/admin.css"]}

    def changelist_view(self, request: HttpRequest, extra_context: Any = None) -> HttpResponse:
        context = {"title": capfirst(self.opts.verbose_name_plural), **(extra_context or {})}
        return super().changelist_view(request, context)

    def has_add_permission(self, request: HttpRequest) -> bool:
        return False

    def has_change_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False

    def has_delete_permission(self, request: HttpRequest, obj: object = None) -> bool:
        return False


class TableAdmin(ReadOnlyAdmin):
    """A read-only admin for a table with a sensitive column, which must not be exposed."""

    show_full_result_count = False
    #: The fields that a URL may filter by. `?result__contains=` would reveal a stored response.
    lookup_fields: Collection[str] = ()

    def lookup_allowed(self, lookup: str, value: str, request: HttpRequest) -> bool:
        return lookup.partition("__")[0] in self.lookup_fields


def is_success_pending(request: HttpRequest, message: object) -> bool:
    """Return whether `message` is already queued for `request`, as after a double submission."""
    return Message(messages.SUCCESS, str(message)) in messages.get_messages(request)


class DatabaseFilter(admin.SimpleListFilter):
    """Selects one of the aliases that the model admin's `get_aliases()` returns."""

    title = _("database")
    parameter_name = "database"

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, str]]:
        self._aliases = model_admin.get_aliases()
        return [(alias, alias) for alias in self._aliases] if len(self._aliases) > 1 else []

    def choices(self, changelist: ChangeList) -> Any:
        """Return the choices without "All", because a queryset reads only one database."""
        _all, first, *others = super().choices(changelist)
        return [{**first, "selected": first["selected"] or not self.value()}, *others]

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> QuerySet[Any]:
        return queryset.using(self.value()) if self.value() in self._aliases else queryset
