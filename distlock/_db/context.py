"""Copies a thread's database state (connections, tenants and routes) to another thread."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any, NamedTuple

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from . import routes, tables
from .guard import get_guard


class _TenantLibrary(NamedTuple):
    getter_name: str
    activate: Callable[[ModuleType, Any, ExitStack], object]


#: The multi-tenancy libraries that do not store the tenant on the connection, by module name.
_TENANT_LIBRARIES = {
    "django_multitenant.utils": _TenantLibrary(
        "get_current_tenant", lambda module, tenant, _: module.set_current_tenant(tenant)
    ),
    "django_pgschemas": _TenantLibrary(
        "get_current_schema", lambda module, schema, _: module.activate(schema)
    ),
    "django_scopes": _TenantLibrary(
        "get_scope",
        lambda module, scope, stack: scope and stack.enter_context(module.scope(**scope)),
    ),
}

#: The thread-locals in which ORM caches track atomic blocks, by module name. Without a copy, a
#: cache would treat a savepoint as a transaction, and invalidate before the commit.
_TRANSACTION_LOCALS = {
    "cachalot.cache": "cachalot_caches",
    "cacheops.transaction": "transaction_states",
}


class DatabaseContext:
    """A snapshot of the current thread's connections, tenants and routes."""

    def __init__(self, alias: str) -> None:
        # Connect now: a project's `connection_created` receiver may need this thread's context.
        if any(not str(key[0]).startswith("distlock.") for key, *_ in connection_created.receivers):
            connections[alias].ensure_connection()
        self._connections = connections.all()
        self._tenants = {
            name: getattr(module, library.getter_name)()
            for name, library in _TENANT_LIBRARIES.items()
            if (module := sys.modules.get(name))
        }
        self._routes = routes.get_routes()
        self._transaction_locals = [
            (local := getattr(module, attribute), vars(local))
            for name, attribute in _TRANSACTION_LOCALS.items()
            if (module := sys.modules.get(name))
        ]

    def has_execute_wrappers(self) -> bool:
        return any(connection.execute_wrappers for connection in self._connections)

    def get_sharing_key(self) -> object | None:
        """Return a key that is equal for equivalent contexts, or `None` if it cannot be derived."""
        guards = map(get_guard, self._connections)
        if self.has_execute_wrappers() or any(g and g.has_session_state for g in guards):
            return None
        return (
            [_identify_session(connection) for connection in self._connections],
            [getattr(tenant, "schema_name", tenant) for tenant in self._tenants.values()],
            routes.get_sharing_key(self._routes),
        )

    @contextmanager
    def activate(self) -> Iterator[None]:
        """Apply the snapshot to a new thread. The original thread must block until the exit."""
        with ExitStack() as stack:
            for connection in self._connections:
                connection.inc_thread_sharing()
                stack.callback(connection.dec_thread_sharing)
                connections[connection.alias] = connection
            stack.callback(self._close_new_connections)
            for local, attributes in self._transaction_locals:
                vars(local).update(attributes)
            for name, tenant in self._tenants.items():
                _TENANT_LIBRARIES[name].activate(sys.modules[name], tenant, stack)
            routes.pin_routes(self._routes)
            yield

    def _close_new_connections(self) -> None:
        """Close the connections of aliases that were added after the snapshot."""
        if len(connections.settings) != len(self._connections):
            for connection in connections.all(initialized_only=True):
                if connection not in self._connections:
                    connection.close()


def _identify_session(connection: BaseDatabaseWrapper) -> object:
    settings, schema = connection.settings_dict, getattr(connection, "schema_name", None)
    return tables.identify_database(connection), settings["USER"], dict(settings["OPTIONS"]), schema
