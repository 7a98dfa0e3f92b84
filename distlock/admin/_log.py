"""Records and queries operators' actions in Django's `LogEntry` table.

`object_id` is a lock's slug or a run record's key. The first line of `change_message` is the action
summary, untranslated so that queries can match the text. A name too long for `object_repr` is on
the second line.
"""

from collections.abc import Iterable
from typing import Any

from django.contrib.admin.models import CHANGE, LogEntry
from django.contrib.admin.options import get_content_type_for_model
from django.contrib.auth import get_user_model
from django.db import router, transaction
from django.db.models import Model, Q, QuerySet

from distlock._admin_model import Lock
from distlock._conf.text import escape_invisible

from ._text import MAX_DISPLAY_LENGTH, encode_slug, split_query


def record_action(user: Any, name: str, summary: str) -> None:
    create_entry(user, Lock, encode_slug(name), name, summary, CHANGE)


def create_entry(
    user: Any, model: type[Model], object_id: str, name: str, summary: str, action_flag: int
) -> None:
    display_name = escape_invisible(name)
    with transaction.atomic(router.db_for_write(LogEntry)):
        LogEntry.objects.create(
            user_id=user.pk,
            content_type=get_content_type_for_model(model),
            object_id=object_id,
            object_repr=display_name[:MAX_DISPLAY_LENGTH],
            action_flag=action_flag,
            change_message=f"{summary}\n{display_name}"
            if len(display_name) > MAX_DISPLAY_LENGTH
            else summary,
        )


def find_entries(
    slug: str = "", query: str = "", models: Iterable[type[Model]] = (Lock,)
) -> QuerySet[LogEntry]:
    """Return the log entries for `slug`, `query` and `models`, newest first.

    Reads the primary database, because a replica may lag.
    """
    queryset = LogEntry.objects.using(router.db_for_write(LogEntry))
    queryset = queryset.filter(content_type__in=[*map(get_content_type_for_model, models)])
    if slug:  # on MySQL, `exact` is case-insensitive and `contains` is case-sensitive
        queryset = queryset.filter(object_id=slug, object_id__contains=slug)
    fields = "object_repr", "change_message", f"user__{get_user_model().USERNAME_FIELD}"
    for word in split_query(escape_invisible(query)):
        name, summary, user = (Q((f"{field}__icontains", word)) for field in fields)
        queryset = queryset.filter(name | summary | user)
    return queryset.select_related("user").order_by("-action_time", "-pk")


def get_action_summary(entry: LogEntry) -> str:
    # Version 0.2.0 logged the deletion of a run record with an empty `change_message`.
    return entry.change_message.partition("\n")[0] or "Forgot the record."


def is_lock_entry(entry: LogEntry) -> bool:
    return entry.content_type_id == get_content_type_for_model(Lock).pk


def get_lock_name(entry: LogEntry) -> str:
    """Return the lock name in `entry`, with control characters escaped."""
    return entry.change_message.partition("\n")[2] or entry.object_repr
