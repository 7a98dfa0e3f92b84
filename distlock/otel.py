"""OpenTelemetry spans and metrics, from a lock's events.

Spans and metrics carry the lock's template. A lock name may identify a person and has unbounded
cardinality, so spans include it only with `names=True`, and metrics never do.
"""

from time import time_ns

from opentelemetry import metrics, trace

from ._events import Event, Subscriber, add_subscriber, isolate_receiver, remove_subscriber
from ._redis.commands import decode

__all__ = ["instrument", "uninstrument"]

#: Histogram boundaries in seconds. The SDK's defaults assume milliseconds.
_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_subscribers: list[Subscriber] = []


def instrument(
    *,
    tracer_provider: trace.TracerProvider | None = None,
    meter_provider: metrics.MeterProvider | None = None,
    names: bool = False,
) -> None:
    """Report waits, holds and losses to OpenTelemetry. A second call replaces the first call.

    Args:
        tracer_provider, meter_provider: The providers to use. By default, the global providers.
        names: Add each lock's full name to its spans. Names can contain personal data.
    """
    tracer = trace.get_tracer("distlock", tracer_provider=tracer_provider)
    meter = metrics.get_meter("distlock", meter_provider=meter_provider)
    wait_time, hold_time = (
        meter.create_histogram(name, "s", text, explicit_bucket_boundaries_advisory=_BUCKETS)
        for name, text in [
            ("distlock.wait.duration", "Time spent waiting for a lock, granted or not."),
            ("distlock.hold.duration", "Time for which a lock was held."),
        ]
    )
    busy_count = meter.create_counter("distlock.busy", "{lock}", "Attempts that ended busy.")
    lost_count = meter.create_counter("distlock.lost", "{lock}", "Locks lost by their holders.")

    @isolate_receiver(__name__)
    def record_event(event: Event) -> None:
        source = event.source
        template = {"distlock.template": source.template or "_OTHER"}
        if event.kind == "lost":
            lost_count.add(1, template)
            return
        if event.kind == "released":
            kind, seconds, outcome = "hold", event.held_for, "lost" if event.lost else "released"
            attributes = template | {"distlock.outcome": outcome}
            hold_time.record(seconds, attributes)
        else:
            kind, seconds, outcome = "wait", event.waited, "busy" if event.error else "acquired"
            attributes = template | {"distlock.outcome": outcome, "distlock.where": event.where}
            wait_time.record(seconds, attributes)
        if event.error:
            busy_count.add(1, template)
        details = {
            "distlock.label": decode(source.label),
            "distlock.holder": event.error.holder if event.error else event.holder,
            "distlock.name": source.name if names else "",
        }
        # Do not make the span current: holds need not nest, and may end in another context.
        end_time = int(event.ended_at * 1e9) or time_ns()
        span = tracer.start_span(
            f"distlock.{kind}",
            attributes=attributes | {key: value for key, value in details.items() if value},
            start_time=end_time - int(seconds * 1e9),
        )
        if event.lost:
            span.set_status(trace.StatusCode.ERROR)
        span.end(end_time)

    uninstrument()
    _subscribers.append(record_event)
    add_subscriber(record_event, "acquired", "waited", "busy", "released", "lost")


def uninstrument() -> None:
    """Stop the reporting that `instrument` started, if any."""
    while _subscribers:
        remove_subscriber(_subscribers.pop())
