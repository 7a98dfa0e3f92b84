"""Reports a view that cannot share batches because of `ATOMIC_REQUESTS`."""

import traceback

from django.db import connections

from distlock._db.guard import get_open_transactions
from distlock._holds.work_units import labels
from distlock._logging import logger

#: The modules that call a sync view, under WSGI and ASGI. They distinguish views from Celery tasks.
_HANDLER_MODULES = ("django.core.handlers.base", "asgiref.sync")
_reported_views: set[str] = set()


def report_atomic_request(label: str) -> None:
    """Warn once per view if `ATOMIC_REQUESTS` keeps the function `label` from sharing batches."""
    if not (view := labels.get()[-1]) or view in _reported_views:
        return
    aliases = [alias for alias, config in connections.settings.items() if config["ATOMIC_REQUESTS"]]
    if any(map(get_open_transactions, aliases)) and any(
        frame.f_globals.get("__name__") in _HANDLER_MODULES
        for frame, _ in traceback.walk_stack(None)
    ):
        _reported_views.add(view)
        logger.warning(
            "Each batch of %s has one item, because the view %s calls it in a transaction, as "
            "with ATOMIC_REQUESTS. Apply transaction.non_atomic_requests to the callback of the "
            "view's URL pattern. For a DRF router or a Ninja API, apply it to `pattern.callback` "
            "for each pattern in `router.urls` or `api.urls[0]`, and include those patterns.",
            label,
            view,
        )
