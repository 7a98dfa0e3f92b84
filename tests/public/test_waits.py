"""Waits in Redis and in the database are reported in signals, logs and traces."""

import gc
import threading
import time
from contextlib import contextmanager, nullcontext, suppress

import pytest
from django.core.signals import request_finished, request_started
from django.db import transaction

from distlock import Lock, LockBusy, _events, _logging, distributed_lock
from distlock._conf.patterns import get_pattern
from distlock._conf.process import get_process
from distlock._db import fence
from distlock._events import Event, Source, emit
from distlock._rows import query
from scripts.lib.waiting import wait_until
from tests.public.test_otel import telemetry  # noqa: F401
from tests.public.test_signals import (  # noqa: F401
    connect_receiver,
    received_signals,
    run_async_block,
    run_sync_block,
)
from tests.support.locks import find_lock, get_queue_length, is_blocked_in_postgres, revoke_lock
from tests.support.threads import start_thread
from tests.testapp.models import Item

# ruff: noqa: F811


@pytest.fixture(autouse=True)
def _shorten_timeouts(monkeypatch):
    monkeypatch.setattr(_logging, "_warned_at", {})
    monkeypatch.setattr(_events, "SLOW_WAIT", 0.05)
    monkeypatch.setattr("distlock._core.runtime.POLL_INTERVAL", 0.05)
    for module in (fence, query):
        monkeypatch.setattr(module, "MIN_WAIT", 0.1)


@contextmanager
def block_in_database(where, item, should_release=lambda: False):
    """Lock the row of `item`, or its fence row, in another transaction."""
    locked, done = threading.Event(), threading.Event()

    def hold_row_lock():
        with transaction.atomic():
            if where == "row":
                Item.objects.select_for_update().get(pk=item.pk)
            else:
                with Lock(item):
                    Item.objects.count()
                revoke_lock(f"testapp.item:{item.pk}")
            locked.set()
            wait_until(lambda: done.is_set() or start_thread(should_release).result())
            time.sleep(0.06)
            transaction.set_rollback(True)

    blocker = start_thread(hold_row_lock)
    wait_until(lambda: locked.is_set() or blocker.done())
    try:
        yield
    finally:
        done.set()
        blocker.result(30)


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
@pytest.mark.usefixtures("unterminable_sessions")
@pytest.mark.parametrize("where", ["fence", "row"])
@pytest.mark.parametrize("outcome", ["acquired", "busy"])
def test_database_wait_is_reported_in_signals_traces_and_logs(
    where, outcome, received_signals, telemetry, caplog
):
    item, is_busy = Item.objects.create(), outcome == "busy"
    with block_in_database(where, item, lambda: not is_busy and is_blocked_in_postgres()):
        received_signals.clear()
        telemetry.exporter.clear()
        with (
            pytest.raises(LockBusy) if is_busy else nullcontext(),
            item.locked(wait=0 if is_busy else 30),
        ):
            pass
        ended_at = time.time()

    kind = "busy" if is_busy else "waited"
    [details] = [
        d for k, d in received_signals if k == kind and d["where"] == where and d["waited"] > 0.05
    ]
    assert details["ended_at"] <= ended_at
    span = max(
        (span for span in telemetry.get_spans() if span.attributes.get("distlock.where") == where),
        key=lambda span: span.end_time - span.start_time,
    )
    assert (span.end_time - span.start_time) / 1e9 == pytest.approx(details["waited"], abs=1e-3)
    assert span.end_time / 1e9 == pytest.approx(details["ended_at"], abs=1e-3)
    assert span.attributes["distlock.outcome"] == outcome
    assert f"for lock 'testapp.item:{item.pk}', held by a" in caplog.text


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_receiver_can_query_after_a_database_wait(connect_receiver):
    item = Item.objects.create()
    connect_receiver(lambda **kwargs: Item.objects.create(stock=7), "busy")
    with block_in_database("row", item), pytest.raises(LockBusy), item.locked(wait=0):
        pass
    assert Item.objects.filter(stock=7).count() == 1


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
@pytest.mark.usefixtures("unterminable_sessions", "received_signals")
def test_pending_signal_does_not_retain_an_unreferenced_hold():
    def handle_request():
        hold = Lock(item, wait=0).acquire()
        Item.objects.count()
        hold.release()

    item = Item.objects.create()
    with block_in_database("fence", item):
        request_started.send(None)
        with suppress(LockBusy):
            handle_request()
        gc.collect()
        request_finished.send(None)
    wait_until(lambda: not Lock(item).is_locked())


@distributed_lock("report:{pk}")
def export_report(pk, body):
    return body()


@pytest.mark.parametrize("lock_runner", [run_sync_block, run_async_block])
def test_every_waiter_reports_the_blocking_holder(
    lock_runner, in_thread, received_signals, telemetry, caplog
):
    holder_history = get_process().runtime.holder_history

    def start_two_waiters():
        waiters = [in_thread(lock_runner, Lock("report:1", wait=30)) for _ in range(2)]
        wait_until(lambda: get_queue_length("report:1") == 2)
        since = time.monotonic()
        wait_until(lambda: holder_history.get_longest_holder(b"distlock:lock:report:1", since))
        return waiters

    for waiter in export_report(1, start_two_waiters):
        waiter.result(30)
    holders = [
        details["holder"].split(",")[0] for kind, details in received_signals if kind == "acquired"
    ]
    assert holders == ["", f"{__name__}.export_report", f"{__name__}.export_report"]
    assert sum("distlock.holder" in span.attributes for span in telemetry.get_spans()) == 2
    [warning] = caplog.records
    assert warning.levelname == "WARNING"
    assert f"s for lock 'report:1', held by {__name__}.export_report, pid " in warning.message


def test_wait_time_is_not_attributed_to_the_next_name(received_signals, in_thread):
    with Lock("a"):
        started_at = time.monotonic()
        waiter = in_thread(run_sync_block, Lock("a", "b", wait=30))
        wait_until(lambda: get_queue_length("a") and find_lock("a").queue[0].waited > 0.1)
    waiter.result(30)
    waited = {
        details["name"]: details["waited"]
        for kind, details in received_signals
        if kind == "acquired"
    }
    assert waited["a"] + waited["b"] < time.monotonic() - started_at


def emit_wait(template, name, label, waited, holder=""):
    source = Source(get_process().runtime, name, template, label.encode())
    source.has_waited = True
    emit(Event("batched", source, waited=waited, holder=holder))


def test_slow_wait_warning_is_rate_limited_per_pattern_and_globally(caplog, monkeypatch):
    emit_wait("quick", "quick", "", 0.01)
    for pk in range(3):
        emit_wait("order:{pk}", f"order:{pk}", "shop.buy", 2, "shop.export")
    assert caplog.messages == ["shop.buy waited 2.0 s for lock 'order:0', held by shop.export."]
    for index in range(500):
        emit_wait(f"pattern {index}:{{pk}}", "name", "", 2)
    assert len(caplog.messages) == _logging.MAX_PATTERNS
    monkeypatch.setattr(_logging, "WARNING_INTERVAL", 0)
    emit_wait("order:{pk}", "order:9", "", 2)
    assert caplog.messages[-1] == "A caller waited 2.0 s for lock 'order:9', held by someone else."


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("nightly-report", "nightly-report"),
        ("order:17", "order:*"),
        ("order:17:ship", "order:*:ship"),
        ("app:orders:17", "app:orders:*"),
        ("order_17", "order_*"),
        ("invoice-2027-01-02", "invoice-*"),
        ("user:ann", "user:*"),
        ("user:ann.lee@example.com:cart", "user:*:cart"),
        ("ann@example.com", "*"),
        ("job:deadbeef-cafe-4bad-babe-0123456789ab", "job:*"),
        ("files/9f86d081/upload", "files/*/upload"),
        ("x" * 4096, "x" * 200),
    ],
    ids=lambda text: text[:30],
)
def test_plain_names_are_grouped_into_patterns(name, pattern):
    assert get_pattern(name) == pattern
