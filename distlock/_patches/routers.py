"""Applies distlock's routing rules after the project's routers have decided.

An extra router would be dropped, since Django rebuilds the list when a test changes the setting.
The rules apply only under a lock, so the patch is installed at the process's first lock.
"""

from collections.abc import Callable
from functools import cache, partial, wraps

from django.db.models import Model
from django.db.utils import ConnectionRouter

from distlock._db import routes
from distlock._holds.scope import get_innermost


@cache
def install() -> None:
    for action in routes.Route._fields:
        name = f"db_for_{action}"
        setattr(ConnectionRouter, name, _wrap_method(getattr(ConnectionRouter, name), action))


def _wrap_method(method: Callable[..., str], action: str) -> Callable[..., str]:
    @wraps(method)
    def get_alias(self: ConnectionRouter, model: type[Model], **hints: object) -> str:
        if not self.routers:
            return method(self, model, **hints)
        if (pinned := routes.pinned_routes.get()) and model in pinned:
            call_routers = partial(method, self, model, **hints)
            alias = routes.get_pinned_alias(action, model, hints, call_routers)
        else:
            alias = method(self, model, **hints)
        if action == "read" and get_innermost():
            return routes.get_locked_read_alias(alias, model, hints)
        return alias

    return get_alias
