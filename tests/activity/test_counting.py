"""Lock operations are counted by pattern, and failures are recorded as incidents."""

import threading
import time
from contextlib import suppress

import pytest

from distlock import (
    Lock,
    LockBusy,
    LockDeadlock,
    LockLost,
    _events,
    distributed_lock,
    force_release,
)
from distlock._activity.metrics import ACQUIRED, BUSY, COUNT, HELD, LOST, WAITED, format_duration
from distlock._conf.process import get_process
from distlock.testing import held_elsewhere
from scripts.lib.waiting import wait_until
from tests.activity.records import get_incidents, get_patterns, get_report, record_calls
from tests.db.test_former_holders import increment_as_successor, pause_in_first_transaction
from tests.public.test_waits import block_in_database
from tests.support.locks import acquire_once, acquire_once_in_task, get_queue_length, revoke_lock
from tests.support.processes import parent
from tests.testapp.models import Item


@distributed_lock("order:{pk}", using=None)
def ship_order(pk, body=lambda: None):
    return body()


def test_uncontended_locks_are_counted_by_pattern_without_names(lock_redis):
    for pk in range(3):
        ship_order(pk)
        acquire_once_in_task(f"user:ann{pk}@example.com")
    with Lock("report"), Lock("report"):
        pass
    patterns = get_patterns()
    assert {name: p.total[ACQUIRED] for name, p in patterns.items()} == {
        "order:{pk}": 3,
        "user:*": 3,
        "report": 1,
    }
    assert patterns["order:{pk}"].total.get_percentiles(WAITED) == (0, 0, 0, 0)
    assert list(patterns["order:{pk}"].labels) == [f"{__name__}.ship_order"]
    assert "example.com" not in str([*map(lock_redis.hgetall, lock_redis.keys("*{activity}*"))])


def test_contended_pattern_ranks_first_and_reports_its_holder(in_thread, monkeypatch):
    monkeypatch.setattr(_events, "SLOW_WAIT", 0.05)
    monkeypatch.setattr("distlock._core.runtime.POLL_INTERVAL", 0.06)
    holder_history = get_process().runtime.holder_history

    def start_waiter():
        since, waiter = time.monotonic(), in_thread(ship_order, 7)
        wait_until(lambda: holder_history.get_longest_holder(b"distlock:lock:order:7", since))
        return waiter

    for _ in range(10):
        acquire_once("popular")
    ship_order(7, start_waiter).result(30)

    first, second = get_report().patterns
    assert (first.pattern, first.total[ACQUIRED], second.pattern) == ("order:{pk}", 2, "popular")
    assert first.total.get_seconds(WAITED) > 0.05 < first.total.get_seconds(HELD)
    assert [(name, entry[COUNT]) for name, entry in first.get_top_names()] == [("order:7", 1)]
    [slow] = get_incidents("slow")
    assert (slow.name, slow.waited) == ("order:7", first.total.get_seconds(WAITED))
    assert slow.detail.startswith(f"{__name__}.ship_order, pid ")


def test_busy_lost_and_forced_locks_are_recorded():
    with held_elsewhere("order:1"), pytest.raises(LockBusy):
        ship_order(1)
    with pytest.raises(LockLost):
        ship_order(2, lambda: revoke_lock("order:2"))
    total = get_patterns()["order:{pk}"].total
    assert (total[ACQUIRED], total[BUSY], total[LOST]) == (1, 1, 1)
    assert sorted((entry.kind, entry.name) for entry in get_report().incidents) == [
        ("forced", "order:2"),
        ("lost", "order:2"),
    ]


@pytest.mark.parametrize("detected_at", ["renewal", "release"])
def test_loss_reason_names_a_forced_release(detected_at, lock_redis, monkeypatch):
    if detected_at == "release":
        monkeypatch.setattr("distlock._core.listener.Listener._dispatch_message", lambda *_: None)
    with pytest.raises(LockLost, match="an operator released it"), Lock("a", using=None) as hold:
        assert force_release("a", hold.fence)
        wait_until(lambda: hold.lost or detected_at == "release")
    # The next attempt reuses the id, whose tombstone still exists.
    with pytest.raises(LockLost, match="Redis no longer has it"), Lock("a", using=None):
        fields = lock_redis.hgetall("distlock:lock:a")
        [field] = [field for field, value in fields.items() if value.startswith(b"H ")]
        lock_redis.hdel("distlock:lock:a", field)


def test_deadlock_incident_contains_the_cycle(in_thread):
    barrier = threading.Barrier(2)

    def fill_cart(first, second):
        with suppress(LockDeadlock), Lock(first, using=None):
            barrier.wait(30)
            acquire_once(second, wait=30)

    for cart in [in_thread(fill_cart, "sku:1", "sku:2"), in_thread(fill_cart, "sku:2", "sku:1")]:
        cart.result(60)
    [deadlock] = get_incidents("deadlock")
    assert sorted(step.split()[0] for step in deadlock.detail.split("; ")) == ["sku:1", "sku:2"]
    assert get_patterns()["sku:*"].total[BUSY] == 1


def hold_indefinitely():
    with Lock("job", lease=0.5, using=None):
        parent.send()
        parent.receive(60)


@pytest.mark.parametrize("failure_mode", ["kill", "pause"])
def test_takeover_is_recorded_once_for_multiple_waiters(failure_mode, spawn, in_thread):
    holder = spawn(hold_indefinitely)
    holder.receive()
    waiters = [in_thread(acquire_once, "job", wait=30) for _ in range(3)]
    wait_until(lambda: get_queue_length("job") == 3 or waiters[0].done())
    getattr(holder, failure_mode)()
    assert all(waiter.result(30) for waiter in waiters)
    [takeover] = get_incidents("takeover")
    assert (takeover.name, takeover.count) == ("job", 1)
    assert takeover.detail.startswith(f"pid {holder.pid} on ")


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_terminated_session_is_an_incident_and_its_wait_is_counted(spawn, monkeypatch):
    monkeypatch.setattr("distlock._db.former_holders.MAX_GRACE_PERIOD", 0.1)
    monkeypatch.setattr(_events, "SLOW_WAIT", 0.05)
    pk = Item.objects.create().pk
    former = spawn(pause_in_first_transaction, pk, lease=0.5)
    former.receive()
    former.pause()
    wait_until(lambda: not Lock("job").is_locked())
    increment_as_successor(pk, wait=30)
    wait_until(lambda: get_incidents("ended"))
    assert get_patterns()["job"].total.get_seconds(WAITED) >= 0.1
    assert [entry.detail for entry in get_incidents("slow")] == [
        "another transaction that is still open"
    ]


@pytest.mark.postgres
@pytest.mark.django_db(transaction=True)
def test_row_lock_timeout_counts_as_busy(monkeypatch):
    monkeypatch.setattr("distlock._rows.query.MIN_WAIT", 0.1)
    item = Item.objects.create()
    with block_in_database("row", item), suppress(LockBusy), item.locked(wait=0):
        pass
    total = get_patterns()["testapp.item:{pk}"].total
    assert total[BUSY] == 1
    assert total.get_seconds(WAITED) >= 0.1


def test_key_function_does_not_affect_the_pattern(settings):
    tenants = iter(["acme", "zenith"])
    settings.DISTLOCK = {**settings.DISTLOCK, "KEY_FUNCTION": lambda n: f"{next(tenants)}/{n}"}
    acquire_once("order:1")
    acquire_once("order:2")
    assert {name: p.total[ACQUIRED] for name, p in get_patterns().items()} == {"order:*": 2}


def test_equivalent_templates_merge_into_one_pattern():
    record_calls((template, "order:7", "", 0, 1) for template in ["order:{id}", "order:{order_id}"])
    assert {name: p.total[ACQUIRED] for name, p in get_patterns().items()} == {"order:{id}": 2}


@pytest.mark.parametrize(
    ("template", "value"),
    [
        ("order:{value}", 7),
        ("order:{value}", "blue-mug-2"),
        ("cart:{value}", "auth.user:7"),
        ("tenant:{value}:order:7", "acme"),
        ("oauth2.token:{value}", 7),
        ("export-{value}", "monthly"),
        ("{value}", "order:7"),
        ("{value}:stock", "shop.product:7"),
        ("report:nightly", ""),
    ],
)
def test_name_has_one_pattern_in_every_interface(template, value):
    name = template.format(value=value)
    for source in (template, lambda value: name):
        distributed_lock(source, using=None)(lambda value: None)(value)
    acquire_once(name)
    assert [pattern.total[ACQUIRED] for pattern in get_report().patterns] == [3]


def test_different_structures_keep_separate_patterns():
    ship_order(7)
    acquire_once("order:7:refund")
    acquire_once("orders:7")
    assert set(get_patterns()) == {"order:{pk}", "order:*:refund", "orders:*"}


def test_task_id_is_stripped_from_the_label():
    record_calls(("p", "p", f"shop.tasks.ship_order[{task_id}]", 0, 1) for task_id in "abc")
    assert {k: v[ACQUIRED] for k, v in get_patterns()["p"].labels.items()} == {
        "shop.tasks.ship_order": 3
    }


@pytest.mark.parametrize("scale", [0.001, 1, 1000])
def test_percentiles_are_accurate_across_multiple_writes(scale):
    for offset in range(4):
        record_calls(("p", "p", "", 0, scale * n / 1000) for n in range(1 + offset, 1001, 4))
    total = get_patterns()["p"].total
    expected = [scale * quantile for quantile in (0.5, 0.95, 0.99, 1)]
    assert total.get_percentiles(HELD) == pytest.approx(expected, rel=0.05)
    assert total.get_seconds(HELD) == pytest.approx(500.5 * scale)


def test_format_duration_selects_unit_and_precision():
    assert [format_duration(s) for s in (0, 0.00026, 0.042, 0.9999, 5.71, 99, 600, 36000)] == [
        *("0 ms", "0.3 ms", "42 ms", "1.0 s", "5.7 s", "99 s", "10 min", "10.0 h")
    ]
