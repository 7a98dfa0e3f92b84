"""A worker's thread that polls one database, for example to dispatch outbox messages."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress

from django.db import Error, connections
from django.db.backends.base.base import BaseDatabaseWrapper

from distlock._logging import logger

from .broker import describe_error
from .dispatch import TIMEOUT

#: Seconds between polls. `POLL_INTERVAL + LEASE` must stay below the documented ten seconds.
POLL_INTERVAL = 2


class Poller:
    def __init__(
        self,
        alias: str,
        process_batches: Callable[[], Iterator[object]],
        warning: str = "The outbox of %r cannot be dispatched: %s",
    ) -> None:
        """`process_batches` is called for each poll, and yields a value after each batch."""
        self._alias, self._process_batches, self._warning = alias, process_batches, warning
        self._stopping = threading.Event()
        self._thread = threading.Thread(
            target=self._poll_outbox, name="distlock-outbox", daemon=True
        )
        self._batch_lock = threading.Lock()
        self._is_paused = False

    def start(self) -> None:
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(
                before=self._pause_for_fork, after_in_parent=self._resume_after_fork
            )
        self._thread.start()

    def stop(self) -> None:
        """Stop polling. Wait for the current batch, so that its published messages are deleted."""
        self._stopping.set()
        self._thread.join(TIMEOUT)

    def _pause_for_fork(self) -> None:
        """Wait for the batch, so that no child inherits a driver's mutex or SQLite's file locks."""
        self._is_paused = self._thread.is_alive() and self._batch_lock.acquire(timeout=1)

    def _resume_after_fork(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self._batch_lock.release()

    def _poll_outbox(self) -> None:
        # `_connection` keeps a reference, or a forked child's finalizer would close the session.
        self._connection = connections[self._alias] = _create_unpooled_connection(self._alias)
        last_error = None
        while not self._stopping.is_set():
            try:
                self._dispatch_messages()
                last_error = None
            except Exception as failure:
                if (error := describe_error(failure)) != last_error:
                    logger.warning(self._warning, self._alias, error)
                last_error = error
            self._stopping.wait(POLL_INTERVAL)
        with suppress(Error):
            self._connection.close()

    def _dispatch_messages(self) -> None:
        batches = self._process_batches()
        while not self._stopping.is_set():
            with self._batch_lock:
                try:
                    if next(batches, None) is None:
                        return
                finally:
                    if self._connection.vendor == "sqlite":
                        self._connection.close()
                    else:
                        self._connection.close_if_unusable_or_obsolete()


def _create_unpooled_connection(alias: str) -> BaseDatabaseWrapper:
    """Return an unpooled connection to `alias`. Prefork children would share a pool's sockets."""
    connection = connections.create_connection(alias)
    options = {**connection.settings_dict["OPTIONS"]}
    options.pop("pool", None)
    connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
    return connection
