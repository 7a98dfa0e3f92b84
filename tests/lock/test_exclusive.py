import os
import socket
import time

import pytest

from distlock import Lock, LockBusy, LockLost, force_release, list_locks
from distlock._holds.grant import owned_grants
from scripts.lib.waiting import wait_until
from tests.support.locks import find_lock, get_queue_length, is_held


def test_lock_has_one_holder_at_a_time(create_owner):
    first, second = create_owner(), create_owner()
    hold = first.acquire(Lock("a"))
    assert second.try_acquire(Lock("a")) is None
    assert second.try_acquire(Lock("b"))
    first.release(hold)
    assert second.try_acquire(Lock("a"))


@pytest.mark.parametrize("wait", [0, 0.05])
def test_lock_busy_names_the_holder_and_dequeues_the_waiter(create_owner, wait):
    create_owner().acquire(Lock("a"))
    with pytest.raises(LockBusy, match=f"'a' is held by pid {os.getpid()} on ") as exc_info:
        create_owner().acquire(Lock("a", wait=wait))
    assert socket.gethostname() in exc_info.value.holder
    assert get_queue_length("a") == 0


def test_waiters_acquire_in_fifo_order_with_increasing_fences(create_owner):
    lock, holder = Lock("a", wait=30), create_owner()
    hold = holder.acquire(lock)
    queue = [(waiter := create_owner(), waiter.enqueue_waiter(lock)) for _ in range(5)]
    while queue:
        holder.release(hold)
        holder, granted = queue.pop(0)
        assert granted.result(30).fence > hold.fence
        assert not any(later_future.done() for _, later_future in queue)
        hold = granted.result()


def test_new_request_does_not_bypass_the_queue(create_owner):
    holder, lock = create_owner(), Lock("a", wait=30)
    hold = holder.acquire(lock)
    create_owner().enqueue_waiter(lock)
    holder.release(hold)
    assert holder.try_acquire(lock) is None


def test_fence_increases_across_a_flush(create_owner, redis):
    previous_fence = create_owner().run_locked(Lock("a"), lambda hold: hold.fence)
    redis.flushall()
    assert create_owner().acquire(Lock("a")).fence > previous_fence


def test_lease_is_renewed_while_held(create_owner):
    hold = create_owner().acquire(Lock("a", lease=0.6))
    with pytest.raises(LockBusy):
        create_owner().acquire(Lock("a", wait=0.8))
    hold.check()


def test_reentered_lock_is_held_until_the_last_release(create_owner):
    owner = create_owner()
    outer, inner = owner.acquire(Lock("a")), owner.acquire(Lock("a", wait=0))
    assert inner.fence == outer.fence
    owner.release(outer)
    owner.release(outer)
    assert is_held("a")
    owner.release(inner)
    assert not is_held("a")


def test_full_queue_raises_lock_busy_immediately(create_owner):
    lock = Lock("a", wait=None, max_waiters=1)
    create_owner().acquire(lock)
    pending = create_owner().enqueue_waiter(lock)
    with pytest.raises(LockBusy):
        create_owner().acquire(lock)
    assert not pending.done()


def test_max_hold_expires_a_renewed_lock(create_owner):
    holder = create_owner()
    hold = holder.acquire(Lock("a", max_hold=0.3))
    create_owner().acquire(Lock("a", wait=20))
    assert hold.lost
    with pytest.raises(LockLost, match="max_hold"):
        holder.release(hold)
    assert is_held("a")


def test_min_hold_persists_after_the_block_raises(create_owner):
    owner = create_owner()
    with pytest.raises(ZeroDivisionError):
        owner.run_locked(Lock("a", min_hold=600), lambda hold: 1 / 0)
    assert owner.try_acquire(Lock("a")) is None


def test_min_hold_expires(create_owner):
    started_at = time.monotonic()
    create_owner().run_locked(Lock("a", min_hold=0.2), lambda hold: None)
    create_owner().acquire(Lock("a", wait=20))
    assert time.monotonic() - started_at >= 0.2


def test_multiple_names_are_acquired_all_or_none(create_owner):
    holder, other = create_owner(), create_owner()
    hold = holder.acquire(Lock("c"))
    assert other.try_acquire(Lock("c", "b", "a", min_hold=600)) is None
    assert [lock.name for lock in list_locks()] == ["c"]
    holder.release(hold)
    assert list(other.acquire(Lock("c", "b", "a", "a")).fences) == ["a", "b", "c"]


def test_losing_one_name_while_waiting_for_the_next_raises_lock_lost(create_owner):
    holder = create_owner()
    hold = holder.acquire(Lock("b"))
    future = create_owner().enqueue_waiter(Lock("a", "b", wait=30), "b")
    assert force_release("a", find_lock("a").holders[0].fence)
    wait_until(
        lambda: any(grant.name == "a" and grant.is_lost() for grant in list(owned_grants.values()))
    )
    holder.release(hold)
    with pytest.raises(LockLost, match="'a'"):
        future.result(30)
    assert list_locks() == []


def test_force_release_notifies_the_holder_and_grants_the_next_waiter(create_owner):
    holder = create_owner()
    hold = holder.acquire(Lock("a", lease=600))
    pending = create_owner().enqueue_waiter(Lock("a", wait=30))
    assert not force_release("a", hold.fence + 1)
    assert force_release("a", hold.fence)
    successor = pending.result(30)
    wait_until(lambda: hold.lost)
    with pytest.raises(LockLost):
        holder.release(hold)
    assert [entry.fence for entry in find_lock("a").holders] == [successor.fence]


def test_loss_detected_at_release_raises_lock_lost(create_owner, redis):
    with pytest.raises(LockLost, match="no longer has it"):
        create_owner().run_locked(Lock("a"), lambda hold: redis.flushall())


def test_lock_lost_does_not_mask_the_block_exception(create_owner, redis):
    with pytest.raises(ZeroDivisionError):
        create_owner().run_locked(Lock("a"), lambda hold: (redis.flushall(), 1 / 0))


def test_waiters_requeue_after_a_flush(create_owner, redis):
    create_owner().acquire(Lock("a"))
    pending = [create_owner().enqueue_waiter(Lock("a", wait=30)) for _ in range(3)]
    redis.flushall()
    wait_until(lambda: sum(entry.done() for entry in pending) == 1 and get_queue_length("a") == 2)


def test_special_characters_in_names_are_literal(create_owner):
    names = ["a", "A", " a", "a ", "{a}", "}{", "a}b", "*", "a\0b", "a\r\nb", "é", "e\u0301"]
    names += ["锁", "\udc80", "a:lock:b", "%s", "x" * 4096]
    holder, other = create_owner(), create_owner()
    for name in names:
        assert holder.try_acquire(Lock(name)) and not other.try_acquire(Lock(name)), name
    assert sorted(lock.name for lock in list_locks()) == sorted(names)


def test_every_key_expires(create_owner, redis):
    create_owner().acquire(Lock("held"))
    create_owner().enqueue_waiter(Lock("held", wait=30))
    create_owner().run_locked(Lock("released", lease=86400), lambda hold: None)
    assert len([key for key in redis.scan_iter() if b"{activity}" not in key]) == 2
    assert 0 < redis.ttl("distlock:lock:held") <= 60
    assert 0 < redis.ttl("distlock:lock:released") <= 60
