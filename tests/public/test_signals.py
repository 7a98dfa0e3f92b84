"""Signals and log records from sync and async code, including receivers that raise or lock."""

import asyncio
import logging
from functools import partial

import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.db import connections, transaction

from distlock import Lock, LockBusy, LockLost, distributed_lock, list_locks, signals
from distlock._core import records
from distlock.testing import held_elsewhere
from scripts.lib.waiting import wait_until
from tests.support.locks import get_queue_length, revoke_lock
from tests.testapp.models import Item

SIGNALS = {
    "acquired": signals.lock_acquired,
    "waited": signals.lock_waited,
    "released": signals.lock_released,
    "busy": signals.lock_busy,
    "lost": signals.lock_lost,
}


def run_sync_block(lock, body=lambda: None):
    with lock as hold:
        body()
    return hold


@async_to_sync
async def run_async_block(lock, body=lambda: None):
    async with lock as hold:
        await sync_to_async(body)()
    return hold


@pytest.fixture(params=[run_sync_block, run_async_block])
def lock_runner(request):
    return request.param


@pytest.fixture
def connect_receiver(request):
    def connect_receiver(receiver, *kinds):
        for kind in kinds or SIGNALS:
            SIGNALS[kind].connect(receiver, weak=False)
            request.addfinalizer(partial(SIGNALS[kind].disconnect, receiver))

    return connect_receiver


@pytest.fixture
def received_signals(connect_receiver):
    received_signals = []
    kinds = {signal: kind for kind, signal in SIGNALS.items()}
    connect_receiver(lambda signal, **details: received_signals.append((kinds[signal], details)))
    return received_signals


@pytest.fixture
def debug_log(caplog):
    with caplog.at_level(logging.DEBUG, "distlock"):
        yield caplog


def test_no_signal_has_a_receiver_by_default():
    assert [kind for kind, signal in SIGNALS.items() if signal.has_listeners(Lock)] == []


def test_signals_are_sent_once_per_name_and_not_on_reentry(lock_runner, received_signals):
    hold = lock_runner(Lock("a", "b"), lambda: run_sync_block(Lock("a")))
    assert [(kind, details["name"], details["fence"]) for kind, details in received_signals] == [
        (kind, name, hold.fences[name]) for kind in ("acquired", "released") for name in "ab"
    ]
    assert all(details["sender"] is Lock for _, details in received_signals)
    assert received_signals[-1][1]["lost"] is False


def test_waited_and_held_for_are_measured(lock_runner, received_signals, in_thread):
    with Lock("a"):
        waiter = in_thread(lock_runner, Lock("a"))
        wait_until(lambda: get_queue_length("a") and list_locks()[0].queue[0].waited > 0.06)
    waiter.result()
    assert max(details.get("waited", 0) for _, details in received_signals) > 0.05
    assert max(details.get("held_for", 0) for _, details in received_signals) > 0.05


def test_signal_includes_the_decorator_template_and_label(received_signals):
    @distributed_lock("order:{pk}")
    def fulfil_order(pk): ...

    fulfil_order(7)
    _, details = received_signals[0]
    assert (details["name"], details["template"]) == ("order:7", "order:{pk}")
    assert details["label"].endswith(".fulfil_order")


def test_lock_busy_signal_includes_the_error(lock_runner, received_signals):
    with held_elsewhere("a"), pytest.raises(LockBusy) as exc_info:
        lock_runner(Lock("a"))
    [(kind, details)] = received_signals
    assert (kind, details["error"]) == ("busy", exc_info.value)


@pytest.mark.parametrize("detected_at", ["while held", "at release"])
def test_loss_is_signalled_and_logged_once(
    detected_at, lock_runner, received_signals, lock_redis, caplog
):
    with pytest.raises(LockLost):
        lock_runner(
            Lock("a"),
            partial(revoke_lock, "a") if detected_at == "while held" else lock_redis.flushdb,
        )
    wait_until(lambda: len(received_signals) == 3)
    assert sorted(kind for kind, _ in received_signals) == ["acquired", "lost", "released"]
    assert dict(received_signals)["released"]["lost"] is True
    reason = "an operator released it" if detected_at == "while held" else "Redis no longer has it"
    assert [(record.levelname, record.message) for record in caplog.records] == [
        ("ERROR", f"Lock 'a' was lost: {reason}.")
    ]


def raise_error(reason="broken", **kwargs):
    raise RuntimeError(reason)


async def araise_error(**kwargs):
    raise_error()


@pytest.mark.parametrize(
    "receiver", [raise_error, araise_error, partial(raise_error, "it has no __qualname__")]
)
def test_receiver_exception_affects_neither_the_lock_nor_other_receivers(
    receiver, lock_runner, connect_receiver, caplog
):
    names = []
    connect_receiver(receiver)
    connect_receiver(lambda name, **kwargs: names.append(name))
    lock_runner(Lock("a"))
    with held_elsewhere("b"), pytest.raises(LockBusy):
        lock_runner(Lock("b"))
    assert names == ["a", "a", "b"]
    assert list_locks() == []
    assert [record.exc_info[0] for record in caplog.records] == [RuntimeError] * 3


def test_async_receiver_does_not_fail_a_sync_lock_on_an_event_loop(connect_receiver):
    async def main():
        return run_sync_block(Lock("a"))

    connect_receiver(araise_error)
    assert not asyncio.run(main()).lost


@pytest.mark.parametrize("kind", ["acquired", "released"])
@pytest.mark.parametrize("name", ["a", "audit"])
@pytest.mark.parametrize("style", ["sync", "async"])
def test_receiver_can_acquire_a_lock(kind, name, style, lock_runner, connect_receiver):
    calls = []

    def acquire_in_receiver(**details):
        with Lock(name, wait=0):
            calls.append(details["name"])

    async def aacquire_in_receiver(**details):
        async with Lock(name, wait=0):
            calls.append(details["name"])

    connect_receiver(acquire_in_receiver if style == "sync" else aacquire_in_receiver, kind)
    lock_runner(Lock("a"))
    assert calls == ["a"]
    assert list_locks() == []


@pytest.mark.django_db(transaction=True, databases="__all__")
@pytest.mark.parametrize("rollback", [False, True])
def test_receiver_can_write_after_a_release_at_transaction_end(rollback, using, connect_receiver):
    items = Item.objects.using(using)
    connect_receiver(lambda **kwargs: items.create(stock=2), "released")
    with Lock("a", atomic=True, using=using):
        items.create(stock=1)
        transaction.set_rollback(rollback, using)
    assert sorted(item.stock for item in items.all()) == ([2] if rollback else [1, 2])


@pytest.mark.django_db(transaction=True)
def test_background_receiver_connection_is_closed(connect_receiver):
    used_connections = []

    def record_connection(**kwargs):
        Item.objects.create(stock=0)
        used_connections.append(connections["default"])

    connect_receiver(record_connection, "lost")
    with pytest.raises(LockLost), Lock("a"):
        revoke_lock("a")
    wait_until(lambda: used_connections and used_connections[0].connection is None)
    assert Item.objects.count() == 1


def test_each_event_is_logged_on_one_line(lock_runner, debug_log):
    lock_runner(Lock("a\nb"))
    with held_elsewhere("c"), pytest.raises(LockBusy):
        lock_runner(Lock("c"))
    records = [record for record in debug_log.records if record.module == "_logging"]
    assert [record.levelname for record in records] == ["DEBUG", "DEBUG", "INFO"]
    assert records[0].message.startswith(r"Acquired lock 'a\nb' with fence")


def test_logging_does_not_use_the_blocked_sync_thread(debug_log):
    async def main():
        async with Lock("a"):
            waiter = asyncio.create_task(sync_to_async(run_sync_block)(Lock("a", wait=10)))
            await asyncio.to_thread(wait_until, lambda: get_queue_length("a"))
            async with Lock("b"):
                pass
        return await waiter

    assert not asyncio.run(main()).lost


def test_long_hold_is_logged_once_while_held(lock_runner, monkeypatch, caplog):
    def exceed_long_hold_threshold():
        wait_until(lambda: caplog.records)
        [holder] = list_locks()[0].holders
        wait_until(lambda: list_locks()[0].holders[0].held_for > holder.held_for + 0.25)
        assert holder.held_for > 0.5

    monkeypatch.setattr(records, "LONG_HOLD", 0)
    lock_runner(Lock("a", lease=0.5), exceed_long_hold_threshold)
    [record] = caplog.records
    assert record.levelname == "WARNING"
    assert record.message.startswith("Lock 'a' has been held for")
