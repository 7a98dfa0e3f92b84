"""Terminates the session of a holder that has lost its lock, but may never end its transaction.

The current holder's fence write waits for that transaction. Meanwhile another thread, with its own
connection, finds the blocking session, renews the lease, and then terminates the session.
The order matters: a session that locked the row before Redis confirmed the renewal cannot belong to
a later holder.
"""

import time
from contextlib import closing, suppress
from dataclasses import dataclass

from django.db import Error

from distlock._core.attempts import HELD
from distlock._holds import scope
from distlock._holds.grant import Grant
from distlock._logging import logger
from distlock._redis.threads import start_thread
from distlock.exceptions import LockUnavailable

from .backends.base import Row, create_second_connection
from .typed import Connection

#: Maximum seconds for which a former holder's transaction may block before it is terminated.
MAX_GRACE_PERIOD = 2.0
POLL_INTERVAL = 0.25


@dataclass(slots=True)
class SessionTerminator:
    """The `on_stall` callback of `grant`, while `connection` writes `row`."""

    connection: Connection
    table: str
    row: Row
    grant: Grant

    def __call__(self) -> None:
        start_thread("former-holder", self._poll_sessions)

    def _poll_sessions(self) -> None:
        grant = self.grant
        try:
            with scope.suspend_holds(), closing(create_second_connection(self.connection)) as other:
                other.ensure_connection()
                while grant.on_stall is self and grant.phase is HELD and not grant.is_lost():
                    with other.wrap_database_errors, suppress(LockUnavailable):
                        self._terminate_blocking_sessions(other)
                    time.sleep(POLL_INTERVAL)
        except Error as error:
            logger.warning(
                "Lock %r waits for a transaction in the %r database that could not be ended: %s",
                grant.name,
                self.connection.alias,
                error,
            )

    def _terminate_blocking_sessions(self, other: Connection) -> None:
        grant, backend = self.grant, other._distlock.backend
        candidates = backend.find_blockers(other, self.table, self.row)
        if blockers := [blocker for blocker in candidates if blocker.session not in grant.sessions]:
            grant.runtime.renew(grant)
        for blocker in blockers:
            if (
                grant.phase is HELD
                and not grant.is_lost()
                and backend.terminate_session(other, blocker)
            ):
                grant.report_ended_session(other.alias, blocker.session)
