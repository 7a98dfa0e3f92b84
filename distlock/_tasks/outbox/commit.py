"""Stores a message in the caller's transaction, and publishes the message after the commit."""

from collections.abc import Callable
from functools import partial

from django.db import DEFAULT_DB_ALIAS, Error, connections, transaction

from distlock._conf.options import ALL_DATABASES
from distlock._db.guard import get_guard, get_open_transactions
from distlock._holds import scope
from distlock._holds.state import RELEASED, HoldState
from distlock._interrupts import is_interrupt
from distlock._logging import logger
from distlock._redis.clock import monotonic

from .broker import Broker, describe_error
from .table import LEASE, Message, Table, get_timestamp, insert_message

#: The caller's timeout for each broker operation, in seconds.
TIMEOUT = 2
#: Seconds after a timeout during which only dispatchers publish this process's messages.
SUSPENSION_PERIOD = 15

_suspended_until: dict[str, float] = {}


def select_alias(using: str | None) -> str:
    """Return `using`, or by default the alias of the caller's open transaction."""
    if using is not None:
        if using not in connections:
            raise ValueError(f"using={using!r} is not an alias in DATABASES.")
        return using
    aliases = [str(block.connection.alias) for block in get_open_transactions(ALL_DATABASES)]
    if len(aliases) < 2:
        return aliases[0] if aliases else DEFAULT_DB_ALIAS
    # Django does not record the order of transactions on different databases, but locks do.
    if alias := _find_lock_alias(aliases):
        return alias
    if DEFAULT_DB_ALIAS in aliases:
        return DEFAULT_DB_ALIAS
    raise ValueError(
        f"Transactions are open on the databases {aliases}. Pass the alias that must store the "
        "task as using, to apply_async_on_commit() or send_on_commit()."
    )


def _find_lock_alias(aliases: list[str]) -> str | None:
    """Return the alias in `aliases` on which the innermost lock has opened a transaction."""
    for hold in reversed(scope.get_holds()):
        if hold.atomic and hold.atomic.connection.alias in aliases:
            return str(hold.atomic.connection.alias)
    return None


def store_message(alias: str, broker: Broker, message: Message) -> None:
    due_at = get_timestamp(LEASE)
    table = insert_message(alias, broker.destination, message, due_at)
    connection = connections[alias]
    guard = get_guard(connection)
    # A transaction that atomic() does not manage has no callbacks, so a dispatcher publishes.
    if connection.in_atomic_block or not (guard and guard.is_open()):
        # `robust` keeps a failure from marking a run record, but also suppresses interrupts. So use
        # `robust` only in a lock's transaction, where `publish` runs after the lock's release.
        is_robust = _find_lock_alias([alias]) is not None
        publish = partial(_publish_after_commit, table, broker, message, due_at)
        call_on_commit(alias, publish, is_robust)


def call_on_commit(alias: str, callback: Callable[[], object], robust: bool = False) -> None:
    """Call `callback` after `alias` commits, and after the transaction's locks are released."""

    def schedule_callback() -> None:
        guard = get_guard(connections[alias])
        holds = (
            guard.callback_transactions[0].holds if guard and guard.callback_transactions else []
        )
        _call_after_release(
            [hold for hold in holds if not hold.is_open or hold.ends_with_transaction], callback
        )

    transaction.on_commit(schedule_callback, alias, robust)


def _call_after_release(holds: list[HoldState], callback: Callable[[], object]) -> None:
    while holds:
        if (hold := holds.pop()).status is not RELEASED:
            hold.after_release += (partial(_call_after_release, holds, callback),)
            return
    callback()


def _publish_after_commit(table: Table, broker: Broker, message: Message, due_at: int) -> None:
    """Publish `message` after its commit. Raise only an interrupt: a dispatcher retries errors."""
    try:
        # After a long transaction the insert's lease has expired, and a dispatcher may publish too.
        if due_at < get_timestamp(2 * TIMEOUT) and not table.claim([message.id], due_at):
            return
        if reason := _try_publish_message(broker, message):
            table.release([message.id], reason)
        else:
            table.delete([message.id])
    except Error as error:
        if is_interrupt(error):
            raise
        logger.warning(
            "The outbox row of task %s could not be updated: %s. It may be sent twice.",
            message,
            describe_error(error),
        )


def _try_publish_message(broker: Broker, message: Message) -> str | None:
    """Return a description of the error, or `None` if `broker` has accepted `message`."""
    if (started_at := monotonic()) < _suspended_until.get(broker.destination, 0):
        return "TimeoutError"
    try:
        broker.publish(message.payload, TIMEOUT)
    except Exception as error:
        if is_interrupt(error):
            raise
        if monotonic() - started_at > TIMEOUT / 2:
            _suspended_until[broker.destination] = monotonic() + SUSPENSION_PERIOD
        description = describe_error(error)
        logger.warning("Task %s stays in the outbox for a worker to send: %s", message, description)
        return description
    return None
