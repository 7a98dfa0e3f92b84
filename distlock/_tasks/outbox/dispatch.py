"""Publishes the outbox messages that were not published after their commit."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from distlock._interrupts import is_interrupt
from distlock._logging import logger
from distlock._redis.clock import monotonic

from .broker import Broker, BrokerUnavailable, describe_error
from .table import LEASE, Message, Table, find_tables, get_timestamp

BATCH_SIZE = 100
#: A dispatcher's timeout for each broker operation, in seconds.
TIMEOUT = 4


class BatchResult(NamedTuple):
    sent_count: int
    failed_count: int


def dispatch_batches(alias: str, broker: Broker) -> Iterator[BatchResult]:
    """Publish each due message in `alias` to `broker` at most once. Yield after each batch.

    Raises:
        BrokerUnavailable: The remaining messages stay in the outbox.
    """
    due_by = get_timestamp()
    for table in find_tables(alias):
        while ids := table.find_due(broker.destination, due_by, BATCH_SIZE):
            messages = table.claim(ids, due_by)
            yield (result := _publish_batch(table, broker, messages))
            # Only previously failed messages remain, so leave the rest for the next poll.
            if messages and messages[0].attempts and not result.sent_count:
                break


def _publish_batch(table: Table, broker: Broker, messages: Sequence[Message]) -> BatchResult:
    deadline = monotonic() + LEASE - TIMEOUT
    sent_ids: list[str] = []
    failed_count = 0
    try:
        for index, message in enumerate(messages):
            if index and monotonic() > deadline:  # `LEASE` could expire during this publication
                table.release([unsent.id for unsent in messages[index:]], "")
                break
            try:
                broker.publish(message.payload, TIMEOUT)
            except BrokerUnavailable as error:
                table.release([unsent.id for unsent in messages[index:]], describe_error(error))
                raise
            except Exception as error:
                if is_interrupt(error):
                    raise
                failed_count += 1
                _record_failure(table, message, describe_error(error))
            else:
                sent_ids.append(message.id)
    finally:
        if sent_ids:
            table.delete(sent_ids)
    return BatchResult(len(sent_ids), failed_count)


def _record_failure(table: Table, message: Message, error: str) -> None:
    table.release([message.id], error, is_attempt=True)
    if not message.attempts:
        logger.error(
            "Task %s could not be sent from the outbox, and is retried: %s", message, error
        )
