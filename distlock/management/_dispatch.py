"""Implements `manage.py distlock dispatch`, which publishes pending outbox messages."""

from collections import Counter
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from itertools import chain

from django.core.management.base import CommandError
from django.db import Error

from distlock._tasks.outbox.broker import Broker, BrokerUnavailable, describe_error
from distlock._tasks.outbox.dispatch import dispatch_batches
from distlock._tasks.outbox.table import find_tables, get_aliases


def dispatch_outbox(
    app_path: str | None, write: Callable[[str], None], unavailable_status: int
) -> None:
    brokers = _load_brokers(app_path)
    sent_count = failed_count = 0
    remaining, errors = Counter[str](), []
    try:
        for alias in get_aliases():
            try:
                for batch in chain(*(dispatch_batches(alias, broker) for broker in brokers)):
                    sent_count += batch.sent_count
                    failed_count += batch.failed_count
                for table in find_tables(alias):
                    remaining.update(table.count_messages())
            except Error as error:
                errors.append(f"The outbox of {alias!r} cannot be read: {describe_error(error)}.")
    except BrokerUnavailable as error:
        message = f"The broker cannot be reached: {describe_error(error)}."
        raise CommandError(message, returncode=unavailable_status) from None
    finally:
        write(f"Messages sent: {sent_count}.")
    for destination, count in remaining.items():
        is_known = any(destination == broker.destination for broker in brokers)
        hint = "" if is_known else " Name that Celery app with --app."
        write(f"Messages left for {destination}: {count}.{hint}")
    if failed_count:
        errors.append(f"Messages that failed: {failed_count}. The admin lists their errors.")
    if errors:
        raise CommandError(" ".join(errors))


def _load_brokers(app_path: str | None) -> list[Broker]:
    brokers: list[Broker] = import_module("distlock.tasks._workers").get_brokers()
    if app_path or find_spec("celery"):
        try:
            brokers.append(import_module("distlock.celery._broker").load_broker(app_path))
        except (ImportError, AttributeError) as error:
            raise CommandError(f"The Celery app cannot be loaded: {error}") from error
    return brokers
