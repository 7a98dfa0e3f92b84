"""Django's connection and cursor, with the attributes that its type stubs omit."""

from typing import TYPE_CHECKING, cast

from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.utils import CursorWrapper

if TYPE_CHECKING:
    from types import ModuleType

    from django.db.transaction import Atomic

    from .guard import Guard

    class Connection(BaseDatabaseWrapper):
        Database: ModuleType
        atomic_blocks: list[Atomic]
        #: The connection's guard, or `None` until the first connect.
        _distlock: Guard
        #: The number of async transactions that keep this connection from expiring.
        _distlock_pin_count: int

    class Cursor(CursorWrapper):
        db: Connection

else:
    Connection, Cursor = BaseDatabaseWrapper, CursorWrapper


def get_connection(alias: str) -> Connection:
    return cast("Connection", connections[alias])


def get_connections() -> list[Connection]:
    return cast("list[Connection]", connections.all())
