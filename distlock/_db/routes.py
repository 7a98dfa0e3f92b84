"""Overrides database routers for reads under a lock, and on threads that run a caller's code."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS, connections, router
from django.db.models import Model

from distlock._holds.scope import has_open_hold
from distlock._interrupts import is_interrupt


class Route(NamedTuple):
    """A model's aliases without hints. `None` means that a router raised an exception."""

    write: str | None
    read: str | None


type Routes = dict[type[Model], Route]

#: Maps a model to the original thread's route and this thread's initial route, if they differ.
pinned_routes: ContextVar[dict[type[Model], tuple[Route, Route]] | None] = ContextVar(
    "distlock_pinned_routes", default=None
)


def get_routes() -> Routes:
    """Return the route of every model, since the models that a function uses are unknown."""
    if not any(hasattr(r, "db_for_write") or hasattr(r, "db_for_read") for r in router.routers):
        return {}
    return {
        model: Route(_try_route(router.db_for_write, model), _try_route(router.db_for_read, model))
        for model in apps.get_models(include_auto_created=True)
    }


def get_sharing_key(routes: Routes) -> object:
    """Return a comparable key for `routes`, omitting read aliases that may be random replicas."""
    return [
        write
        if read == write or router.allow_migrate_model(DEFAULT_DB_ALIAS, model)
        else (write, read)
        for model, (write, read) in routes.items()
    ]


def pin_routes(routes: Routes) -> None:
    """Use `routes` in this context, unless hints or later context changes select other aliases."""
    pinned_routes.set(None)
    initial = get_routes() if routes else {}
    pinned = {
        model: (route, initial[model])
        for model, route in routes.items()
        if initial.get(model, route) != route
    }
    if pinned:
        pinned_routes.set(pinned)


def _try_route(get_alias: Callable[[type[Model]], str], model: type[Model]) -> str | None:
    try:
        return get_alias(model)
    except Exception as error:  # the model is read-only, or no tenant is active
        if is_interrupt(error):
            raise
        return None


def get_pinned_alias(
    action: str, model: type[Model], hints: dict[str, object], call_routers: Callable[[], str]
) -> str:
    route, initial = (pinned_routes.get() or {})[model]
    if action == "read" and route.read and route.read == route.write:
        return router.db_for_write(model, **hints)  # the original thread uses no replica
    pinned_alias: str | None = getattr(route, action)
    initial_alias: str | None = getattr(initial, action)
    try:
        alias = call_routers()
    except Exception:
        if initial_alias or not pinned_alias:
            raise
        return pinned_alias
    if alias != initial_alias:
        return alias
    if not pinned_alias:
        raise RuntimeError(
            f"db_for_{action}({model._meta.label}) raises an exception in the context of this "
            "batched function's caller."
        )
    return pinned_alias


def get_locked_read_alias(alias: str, model: type[Model], hints: dict[str, object]) -> str:
    """Return the primary under a lock, as the replica `alias` may lack the last holder's writes."""
    if not has_open_hold():
        return alias
    try:
        primary = router.db_for_write(model, **hints)
    except Exception:  # some routers raise for a read-only model
        return alias
    is_guarded = primary != alias and has_open_hold(primary)
    return primary if is_guarded and _has_table(primary, alias, model, hints) else alias


def _has_table(primary: str, read_alias: str, model: type[Model], hints: dict[str, object]) -> bool:
    """Return whether `primary`, which may be Django's fallback alias, has the table of `model`."""
    writers = [candidate for candidate in router.routers if hasattr(candidate, "db_for_write")]
    if any(writer.db_for_write(model, **hints) for writer in writers):
        return True
    if not router.allow_migrate_model(primary, model):
        return False
    if (model._meta.concrete_model or model)._meta.managed:
        return True
    # Migrations skip an unmanaged model, so assume its table only if `read_alias` is a replica.
    read_settings = connections.settings[read_alias]
    is_mirror: bool = read_settings["TEST"]["MIRROR"] == primary
    return is_mirror or read_settings["NAME"] == connections.settings[primary]["NAME"]
