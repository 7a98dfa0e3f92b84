"""Publishes the outbox's messages to a Celery app's broker."""

from contextlib import suppress
from functools import cache
from typing import Any

from celery import Celery, current_app
from celery.app.utils import find_app
from kombu import Connection, Exchange, Producer, Queue, binding, pools
from kombu.utils import json

from distlock._interrupts import is_interrupt
from distlock._patches.celery import clear_binding_cache
from distlock._redis.clock import monotonic
from distlock._tasks.outbox.broker import BrokerUnavailable
from distlock._tasks.unique import ClaimRequest, Headers

type Fields = dict[str, Any]


class CeleryBroker:
    def __init__(self, app: Celery) -> None:
        self._app = app
        self.destination = f"celery:{app.main or ''}"[:200]
        #: This connection is never opened. Only its transport's type and error classes are used.
        self.default_connection: Connection = app.connection_for_write()
        self._driver = self.default_connection.transport.driver_type
        self._create_pool_key = cache(self._create_connection)

    def publish(self, payload: bytes, timeout: float) -> None:
        line, _, body = payload.partition(b"\n")
        envelope = json.loads(line)
        task = {**envelope["task"], "body": body}

        def publish_with_id(task_id: str, headers: Headers) -> None:
            task["headers"].update(headers)
            if task_id != task["correlation_id"]:  # a copy of a unique task's lost message
                task["correlation_id"] = task["headers"]["id"] = task_id
            self._publish_task(task, envelope.get("event"), timeout)

        if unique := envelope.get("unique"):
            ClaimRequest(**unique).publish_message(publish_with_id, task["correlation_id"])
        else:
            publish_with_id(task["correlation_id"], {})

    def _publish_task(self, task: Fields, event: Fields | None, timeout: float) -> None:
        pool = pools.connections[self._create_pool_key(timeout)]
        with pool.acquire(block=True, timeout=timeout) as connection:
            was_connected, started_at = connection.connected, monotonic()
            try:
                self._publish_message(connection, task, timeout)
            except (*connection.connection_errors, *connection.channel_errors):
                # The broker may have closed an idle connection. A timeout is not retried.
                if not was_connected or monotonic() - started_at > timeout / 2:
                    raise
                self._publish_message(connection, task, timeout)
            if event:
                with suppress(Exception):  # an error would cause `task` to be sent again
                    self._publish_message(connection, event, timeout)

    def _publish_message(self, connection: Connection, options: Fields, timeout: float) -> None:
        try:
            channel = _open_channel(connection)
            entities = [*map(_load_entity, options["declare"])]
            if self._driver == "redis" and options["exchange"]:
                # A restarted Redis has no bindings, and kombu would silently drop the message.
                for entity in entities:
                    clear_binding_cache(channel, entity.name)
                    entity(channel).declare()
            overrides = {"timeout": timeout, "confirm_timeout": timeout, "declare": entities}
            Producer(channel, auto_declare=False).publish(**{**options, **overrides})
        except BaseException:
            connection.collect()  # close() would wait for the broker
            raise

    def _create_connection(self, timeout: float) -> Connection:
        options: dict[str, Fields] = {
            "amqp": {"confirm_publish": True, "read_timeout": timeout, "write_timeout": timeout},
            "redis": {"socket_timeout": timeout, "socket_connect_timeout": timeout},
        }
        return self._app.connection_for_write(
            connect_timeout=timeout, transport_options=options.get(self._driver)
        )


@cache
def get_broker(app: Celery) -> CeleryBroker:
    return CeleryBroker(app)


def load_broker(app_path: str | None) -> CeleryBroker:
    """Return the broker for `manage.py distlock dispatch`. `app_path` is as for `celery -A`."""
    return CeleryBroker(find_app(app_path) if app_path else current_app)


def _open_channel(connection: Connection) -> Any:
    try:
        if not connection.connected:
            # Each failover URL is tried once.
            retries = max(len(connection.alt) - 1, 0)
            connection.ensure_connection(max_retries=retries, interval_start=0, interval_step=0)
        return connection.default_channel
    except Exception as error:
        if is_interrupt(error):
            raise
        raise BrokerUnavailable from error.__cause__ or error


def _load_entity(fields: Fields) -> Any:
    if "type" in fields:
        return Exchange(**fields)
    bindings = [binding(**_load_exchange(item)) for item in fields.get("bindings", ())]
    return Queue(**{**_load_exchange(fields), "bindings": bindings})


def _load_exchange(fields: Fields) -> Fields:
    return {**fields, "exchange": fields.get("exchange") and Exchange(**fields["exchange"])}
