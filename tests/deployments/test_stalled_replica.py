import pytest

from distlock import Lock, LockUnavailable, list_locks
from scripts.lib.topologies import ReplicatedPair
from scripts.lib.waiting import wait_until
from tests.support.locks import acquire_once, acquire_once_in_task, get_queue_length, hold_in_thread


@pytest.fixture(scope="module")
def servers():
    with ReplicatedPair() as pair:
        yield pair


@pytest.fixture
def pair(servers, settings):
    settings.DISTLOCK = {"URL": servers.primary.get_url(), "REPLICAS": 1}
    yield servers
    servers.replica.resume()


def test_grant_is_replicated_before_block_starts(pair):
    with pair.replica.create_client() as replica:
        for index in range(20):
            with Lock(f"job:{index}", using=None):
                assert replica.exists(f"distlock:lock:job:{index}")


@pytest.mark.parametrize("acquire_lock", [acquire_once, acquire_once_in_task])
def test_unreplicated_grant_raises_and_is_released(acquire_lock, pair):
    acquire_lock("report")
    pair.replica.pause()

    with pytest.raises(LockUnavailable, match="0 of 1 replicas"):
        acquire_lock("report", wait=0, lease=300)
    wait_until(lambda: list_locks() == [])

    pair.replica.resume()
    acquire_lock("report")


def test_waiter_does_not_receive_unreplicated_grant(pair, in_thread):
    with hold_in_thread("report"):
        waiter = in_thread(acquire_once, "report", wait=2, lease=300)
        wait_until(lambda: get_queue_length("report") == 1)
        pair.replica.pause()

    assert isinstance(waiter.exception(30), LockUnavailable)
    wait_until(lambda: list_locks() == [])
