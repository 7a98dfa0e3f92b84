"""Each database vendor's fence SQL and error classification."""

from django.db.backends.base.base import BaseDatabaseWrapper

from .base import Backend
from .mysql import MySQL
from .postgresql import PostgreSQL
from .sqlite import SQLite

BACKENDS: dict[str, Backend] = {"postgresql": PostgreSQL(), "sqlite": SQLite(), "mysql": MySQL()}
_UNSUPPORTED = Backend()


def get_backend(connection: BaseDatabaseWrapper) -> Backend:
    return BACKENDS.get(connection.vendor, _UNSUPPORTED)
