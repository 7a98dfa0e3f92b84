"""The batch record table. The first row inserted with an item's id is its final outcome.

A leader inserts the result in the batch's transaction. A caller that stops waiting inserts an empty
row. Raw SQL bypasses routers and ORM caches.
"""

import time
from collections.abc import Sequence
from functools import partial

from django.db import Error, IntegrityError, connections

from distlock._db.backends.base import open_driver_cursor, restore_connection
from distlock._db.tables import PRUNE_BATCH_SIZE, PRUNE_INTERVAL, explain_missing_table
from distlock._logging import logger
from distlock._redis.clock import monotonic
from distlock.exceptions import LockError

from ..batch import BatchConflictError

TABLE = "distlock_batchrecord"
#: Seconds from a call until its item expires, after which no leader commits it.
ITEM_TTL = 600
#: Maximum clock difference between hosts, in seconds. Rows are kept twice as long after expiry.
MAX_CLOCK_SKEW = 300

_INSERT = f"INSERT INTO {TABLE} (id, expires_at, result) VALUES "
_explain_missing_table = partial(
    explain_missing_table, problem=f"A distributed batch cannot write to {TABLE}"
)
_prune_at: dict[str, float] = {}


def insert_results(alias: str, rows: Sequence[tuple[str, int, bytes]]) -> None:
    """Insert `rows`, each `(id, expires_at, result)`, in the open transaction of `alias`."""
    try:
        with _explain_missing_table(alias), connections[alias].cursor() as cursor:
            values = ", ".join(["(%s, %s, %s)"] * len(rows))
            cursor.execute(_INSERT + values, [value for row in rows for value in row])
    except IntegrityError as error:
        raise BatchConflictError(
            "An item of this batch was already served or withdrawn."
        ) from error
    # Check expiry after the insert, since an expired item's earlier row may just have been pruned.
    if time.time() > min(expires_at for _, expires_at, _ in rows):
        raise TimeoutError(
            f"A distributed batch must commit within {ITEM_TTL} seconds of each of its calls. "
            "It has been rolled back."
        )


def find_decided_ids(alias: str, item_ids: Sequence[str]) -> set[str]:
    with _explain_missing_table(alias), connections[alias].cursor() as cursor:
        cursor.execute(f"SELECT id FROM {TABLE} WHERE {_match_ids(item_ids)}", item_ids)
        return {item_id for (item_id,) in cursor.fetchall()}


def withdraw_item(alias: str, item_id: str, expires_at: int) -> bytes:
    """Return the committed result of `item_id`, or prevent its commit and return `b""`."""
    connection = connections[alias]
    try:
        restore_connection(connection)
        # Use the driver's cursor, so that this write is not counted as a commit of the request.
        with open_driver_cursor(connection) as cursor:
            try:
                with _explain_missing_table(alias), connection.wrap_database_errors:
                    cursor.execute(_INSERT + "(%s, %s, %s)", [item_id, expires_at, b""])
            except IntegrityError:
                with connection.wrap_database_errors:
                    cursor.execute(f"SELECT result FROM {TABLE} WHERE id = %s", [item_id])
                    if row := cursor.fetchone():
                        return bytes(row[0])
    except Error as error:
        raise _create_unknown_outcome_error(f"the database failed ({error})") from error
    if time.time() > expires_at + MAX_CLOCK_SKEW:
        raise _create_unknown_outcome_error("its record may have expired")
    prune_if_due(alias)
    return b""


def is_pruning_due(alias: str) -> bool:
    return monotonic() >= _prune_at.get(alias, 0)


def prune_if_due(alias: str) -> None:
    """Delete a batch of expired rows in `alias`. If more remain, the next call continues."""
    if not is_pruning_due(alias):
        return
    _prune_at[alias], connection = monotonic() + PRUNE_INTERVAL, connections[alias]
    try:
        connection.cursor().close()
        with connection.wrap_database_errors, open_driver_cursor(connection) as cursor:
            cursor.execute(
                f"SELECT id FROM {TABLE} WHERE expires_at < %s LIMIT {PRUNE_BATCH_SIZE}",
                [int(time.time()) - 2 * MAX_CLOCK_SKEW],
            )
            if item_ids := [item_id for (item_id,) in cursor.fetchall()]:
                cursor.execute(f"DELETE FROM {TABLE} WHERE {_match_ids(item_ids)}", item_ids)
    except Error as error:
        logger.warning("Expired batch records could not be pruned: %s", error)
    else:
        if len(item_ids) == PRUNE_BATCH_SIZE:
            _prune_at[alias] = 0


def _match_ids(item_ids: Sequence[str]) -> str:
    return f"id IN ({', '.join(['%s'] * len(item_ids))})"


def _create_unknown_outcome_error(reason: str) -> LockError:
    error = LockError(
        f"The outcome of this batched call is unknown, because {reason}. Check whether the item "
        "was saved before you send it again."
    )
    error.after_commit = True
    return error
