import pytest

from distlock import Lock, LockBusy, LockError, force_release
from scripts.lib.waiting import wait_until
from tests.support.locks import find_lock

SHARED_LOCK = Lock("a", shared=True, wait=30)
EXCLUSIVE_LOCK = Lock("a", wait=30)
COUNTED_LOCK = Lock("a", limit=2, wait=30)


def test_shared_holders_coexist_and_exclude_other_modes(create_owner):
    fences = [create_owner().try_acquire(SHARED_LOCK).fence for _ in range(3)]
    assert fences == sorted(set(fences))
    assert create_owner().try_acquire(EXCLUSIVE_LOCK) is None
    assert create_owner().try_acquire(COUNTED_LOCK) is None


def test_waiting_writer_is_not_starved(create_owner):
    reader, writer = create_owner(), create_owner()
    read_hold = reader.acquire(SHARED_LOCK)
    write_future = writer.enqueue_waiter(EXCLUSIVE_LOCK)
    late_readers = [create_owner().enqueue_waiter(SHARED_LOCK) for _ in range(2)]
    reader.release(read_hold)
    write_future.result(30)
    assert not any(future.done() for future in late_readers)
    writer.release(write_future.result())
    assert all(future.result(30) for future in late_readers)


def test_readers_acquire_after_a_queued_writer_times_out(create_owner):
    create_owner().acquire(SHARED_LOCK)
    write_future = create_owner().enqueue_waiter(Lock("a", wait=0.2))
    assert create_owner().acquire(SHARED_LOCK)
    with pytest.raises(LockBusy):
        write_future.result(30)


@pytest.mark.parametrize(
    "non_exclusive_lock", [SHARED_LOCK, COUNTED_LOCK], ids=["shared", "counted"]
)
def test_upgrade_to_exclusive_raises_immediately(create_owner, non_exclusive_lock):
    owner = create_owner()
    hold = owner.acquire(non_exclusive_lock)
    with pytest.raises(LockError, match="cannot be upgraded"):
        owner.acquire(Lock("a", wait=None))
    hold.check()
    assert owner.acquire(non_exclusive_lock).fence == hold.fence


def test_exclusive_holder_can_reenter_as_shared(create_owner):
    owner = create_owner()
    assert owner.acquire(EXCLUSIVE_LOCK).fence == owner.try_acquire(SHARED_LOCK).fence


def test_counted_lock_grants_up_to_its_limit_in_fifo_order(create_owner):
    first = create_owner()
    hold = first.acquire(COUNTED_LOCK)
    create_owner().acquire(COUNTED_LOCK)
    third, fourth = (
        create_owner().enqueue_waiter(COUNTED_LOCK),
        create_owner().enqueue_waiter(COUNTED_LOCK),
    )
    assert not third.done()
    first.release(hold)
    third.result(30)
    assert not fourth.done()
    assert len(find_lock("a").holders) == 2


def test_counted_holders_expire_independently(create_owner):
    renewed_hold = create_owner().acquire(COUNTED_LOCK)
    expiring_hold = create_owner().acquire(Lock("a", limit=2, max_hold=0.2))
    create_owner().acquire(COUNTED_LOCK)
    assert expiring_hold.lost
    assert renewed_hold.fence in [holder.fence for holder in find_lock("a").holders]


def test_force_release_revokes_only_one_reader(create_owner):
    revoked_hold, remaining_hold = (
        create_owner().acquire(SHARED_LOCK),
        create_owner().acquire(SHARED_LOCK),
    )
    assert force_release("a", revoked_hold.fence)
    wait_until(lambda: revoked_hold.lost)
    assert [holder.fence for holder in find_lock("a").holders] == [remaining_hold.fence]
