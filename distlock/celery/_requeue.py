"""Sends a delivered message back to its source queue, and to no other queue."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

from celery import Celery, signals
from celery.utils.quorum_queues import detect_quorum_queues
from celery.worker.request import Request
from kombu import Exchange, Producer, Queue, pools
from kombu.serialization import registry  # type: ignore[attr-defined]
from kombu.transport.native_delayed_delivery import CELERY_DELAYED_DELIVERY_EXCHANGE

from distlock._patches.celery import expose_content_type
from distlock._tasks.runs import DEFERRED_HEADER, LOST_HEADER, RequeueError
from distlock._tasks.unique import CLAIM_HEADER, COPY_HEADER

#: The header with the exchange and the routing key of the message's first delivery.
ROUTE_HEADER = "distlock_route"

#: RabbitMQ drops a message with these headers as part of a dead-letter cycle.
_BROKER_HEADER = re.compile(r"x-(death|first-death-.*|last-death-.*|delivery-count|acquired-count)")
#: For a quorum queue, Celery prefixes the routing key with the delay, in binary.
_DELAY_PREFIX = re.compile(r"([01]\.){28}")


@signals.task_received.connect
def _handle_received(request: Request, **kwargs: object) -> None:
    if hasattr(request.task, "lock_options"):
        expose_content_type(request)  # `requeue_message()` selects the serializer by content type


def restore_route(request: Any) -> None:
    """Restore `request.delivery_info` to the first delivery's, for the body and its retries."""
    if route := (request.headers or {}).get(ROUTE_HEADER):
        request.delivery_info = {**request.delivery_info, **route}


def filter_headers(headers: Mapping[str, object], is_deferral: bool) -> dict[str, object]:
    """Return `headers` without the entries that a new message must not inherit."""
    excluded = {CLAIM_HEADER, COPY_HEADER, *filter(_BROKER_HEADER.fullmatch, headers)}
    if not is_deferral:
        excluded |= {DEFERRED_HEADER, LOST_HEADER, ROUTE_HEADER}
    return {name: value for name, value in headers.items() if name not in excluded}


def requeue_message(task: Any, delay: float) -> None:
    """Requeue `task.request`, due in `delay` seconds. Return after the broker's confirmation."""
    request, app = task.request, task.app
    route = {part: request.delivery_info.get(part) or "" for part in ("exchange", "routing_key")}
    queue = _find_source_queue(app, **route)
    properties = request.properties or {}
    options = {name: request.get(name) for name in ("argsrepr", "kwargsrepr", "compression")}
    options["ignore_result"] = vars(request).get("ignore_result")
    options["serializer"] = registry.type_to_name.get(properties.get("content_type", ""))
    options["delivery_mode"] = properties.get("delivery_mode")
    # Without the `parent_id` header, Celery would make the task its own parent.
    options["headers"] = {**request.headers, ROUTE_HEADER: route, "parent_id": request.parent_id}
    # Build the message as `retry()` does, to keep its id and its position in a canvas.
    message = task.signature_from_request(queue=queue.name)
    message.set(**{name: value for name, value in options.items() if value is not None})
    with acquire_confirming_producer(app) as producer:
        if detect_quorum_queues(app, _get_driver_type(app))[0]:
            # RabbitMQ counts whole seconds, and rejects a delay of 0.
            queue, delay = _bind_delay_route(app, queue, producer), math.ceil(delay)
        else:
            message.set(exchange="", exchange_type="direct")
        message.apply_async(queue=queue, countdown=delay, producer=producer, add_to_parent=False)


@contextmanager
def acquire_confirming_producer(app: Celery) -> Iterator[Producer | None]:
    """Yield a producer with `confirm_publish`, without which RabbitMQ rejects messages silently."""
    if _get_driver_type(app) != "amqp" or app.conf.broker_transport_options.get("confirm_publish"):
        yield None  # selects Celery's default producer
        return
    connection = app.connection_for_write(transport_options={"confirm_publish": True})
    with pools.producers[connection].acquire(block=True) as producer:
        yield producer


def _get_driver_type(app: Any) -> str:
    return str(app.producer_pool.connections.connection.transport.driver_type)


def _find_source_queue(app: Celery, exchange: str, routing_key: str) -> Queue:
    """Infer the source queue from `exchange` and `routing_key`. A message has no queue name."""
    if not exchange:
        return app.amqp.queues[routing_key]
    consumed = list(app.amqp.queues.consume_from.values())
    if _DELAY_PREFIX.match(routing_key):
        bound = [queue for queue in consumed if _has_delay_binding(queue, routing_key)]
    else:
        bound = [queue for queue in consumed if _is_bound(queue, exchange, routing_key)]
    queues = bound or (consumed if len(consumed) == 1 else [])
    # Not every broker can address one worker's queue on a fanout exchange.
    if not queues or any(item.exchange.type == "fanout" for item in _get_bindings(queues[0])):
        raise RequeueError
    return queues[0]


def _bind_delay_route(app: Celery, queue: Queue, producer: Producer | None) -> Queue:
    """Return `queue` with a route through RabbitMQ's delay exchanges, as a quorum queue requires.

    The routing key of `queue` may match other queues, so `queue` is bound with a unique key.
    """
    key = "distlock." + blake2b(queue.name.encode(), digest_size=8).hexdigest()
    other_queues = [other for other in app.amqp.queues.values() if other.name != queue.name]
    if any(_has_delay_binding(other, key) for other in other_queues):
        raise RequeueError
    exchange = Exchange(CELERY_DELAYED_DELIVERY_EXCHANGE, type="topic")
    with app.producer_or_acquire(producer) as sender:
        bind = sender.connection.autoretry(_bind_queue, max_retries=1)
        bind(queue.name, exchange.name, f"#.{key}")
    return Queue(queue.name, exchange, routing_key=key)


def _bind_queue(queue: str, exchange: str, routing_key: str, channel: Any) -> None:
    channel.queue_bind(queue=queue, exchange=exchange, routing_key=routing_key)


def _get_bindings(queue: Queue) -> Iterable[Any]:
    return queue.bindings or [queue]


def _is_bound(queue: Queue, exchange: str, key: str) -> bool:
    return any(
        _is_topic_match(binding.routing_key or "", key)
        if binding.exchange.type == "topic"
        else binding.exchange.type != "direct" or (binding.routing_key or "") == key
        for binding in _get_bindings(queue)
        if binding.exchange.name == exchange
    )


def _has_delay_binding(queue: Queue, key: str) -> bool:
    bindings = [binding for binding in _get_bindings(queue) if binding.exchange.type == "topic"]
    return any(_is_topic_match(f"#.{binding.routing_key or ''}", key) for binding in bindings)


def _is_topic_match(pattern: str, key: str) -> bool:
    """Return whether `key` matches the topic `pattern`, where `*` is one word and `#` is many."""
    wildcards = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
    words = [wildcards.get(word) or re.escape(f".{word}") for word in pattern.split(".")]
    return bool(re.fullmatch("".join(words), f".{key}"))
