"""Spans and metrics as exported through the OpenTelemetry SDK."""

import time

import pytest
from asgiref.sync import async_to_sync
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode

from distlock import Lock, LockBusy, LockLost, distributed_lock, otel
from distlock.testing import held_elsewhere, lose

TEMPLATE = {"distlock.template": "user:{email}"}


class Telemetry:
    def __init__(self):
        self.exporter, self.reader = InMemorySpanExporter(), InMemoryMetricReader()
        self.tracer_provider = TracerProvider(shutdown_on_exit=False)
        self.tracer_provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.meter_provider = MeterProvider([self.reader], shutdown_on_exit=False)
        self.get_spans = self.exporter.get_finished_spans

    def instrument(self, **options):
        otel.instrument(
            tracer_provider=self.tracer_provider, meter_provider=self.meter_provider, **options
        )

    def get_data_points(self, name):
        [resource] = self.reader.get_metrics_data().resource_metrics
        [metric] = [metric for metric in resource.scope_metrics[0].metrics if metric.name == name]
        return metric.data.data_points


@pytest.fixture
def telemetry():
    telemetry = Telemetry()
    telemetry.instrument()
    yield telemetry
    otel.uninstrument()


@distributed_lock("user:{email}")
def update_user(email, body=lambda: time.sleep(0.02)):
    body()


@async_to_sync
@distributed_lock("user:{email}")
async def aupdate_user(email):
    time.sleep(0.02)


@pytest.mark.parametrize("call", [update_user, aupdate_user], ids=["sync", "async"])
def test_wait_and_hold_spans_are_children_of_the_current_span(call, telemetry):
    with telemetry.tracer_provider.get_tracer("test").start_as_current_span("request"):
        call("ann@example.com")
    wait, hold, request = telemetry.get_spans()
    assert (wait.name, hold.name) == ("distlock.wait", "distlock.hold")
    assert wait.parent == hold.parent == request.context
    assert hold.end_time - hold.start_time >= 0.02e9
    [hold_duration] = telemetry.get_data_points("distlock.hold.duration")
    assert hold_duration.attributes == {**TEMPLATE, "distlock.outcome": "released"}
    assert 0.02 <= hold_duration.sum < 20


def test_busy_and_lost_are_counted_by_template(telemetry):
    for email in ("ann@example.com", "bob@example.com"):
        with held_elsewhere(f"user:{email}"), pytest.raises(LockBusy):
            update_user(email)
    with pytest.raises(LockLost):
        update_user("ann@example.com", lambda: lose("user:ann@example.com"))

    for name, count in [("distlock.busy", 2), ("distlock.lost", 1)]:
        assert [(p.attributes, p.value) for p in telemetry.get_data_points(name)] == [
            (TEMPLATE, count)
        ]
    waits = telemetry.get_data_points("distlock.wait.duration")
    assert {p.attributes["distlock.outcome"]: p.count for p in waits} == {"busy": 2, "acquired": 1}
    assert telemetry.get_spans()[-1].status.status_code is StatusCode.ERROR


def test_spans_include_the_holder_label(telemetry):
    update_user("ann@example.com")
    assert [s.attributes["distlock.label"] for s in telemetry.get_spans()] == [
        f"{__name__}.update_user"
    ] * 2


def test_names_option_adds_names_to_spans_but_not_metrics(telemetry):
    telemetry.instrument(names=True)
    with held_elsewhere("user:ann@example.com"), pytest.raises(LockBusy):
        update_user("ann@example.com")
    update_user("ann@example.com")
    assert [s.attributes["distlock.name"] for s in telemetry.get_spans()] == [
        "user:ann@example.com"
    ] * 3
    assert "example.com" not in telemetry.reader.get_metrics_data().to_json()


def test_full_name_is_not_exported_by_default(telemetry):
    with Lock("ann@example.com"):
        distributed_lock(lambda email: email)(lambda email: None)("bob@example.com")
    exported = [span.to_json() for span in telemetry.get_spans()]
    assert len(exported) == 4
    assert "example.com" not in "".join([*exported, telemetry.reader.get_metrics_data().to_json()])


def test_instrument_is_idempotent_and_reversible(telemetry):
    telemetry.instrument()
    update_user("ann@example.com")
    otel.uninstrument()
    update_user("ann@example.com")
    assert len(telemetry.get_spans()) == 2
