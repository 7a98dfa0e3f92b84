import pytest
from redis.crc import key_slot

from distlock import Lock, force_release, list_locks
from scripts.lib.cluster import Cluster
from scripts.lib.topologies import send_command
from scripts.lib.waiting import wait_until
from tests.deployments.load import KEY
from tests.support.locks import create_deadlock, get_queue_length, hold_in_thread, is_held

NAMES = [f"order:{index}" for index in range(30)]


@pytest.fixture(scope="module")
def servers():
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def cluster(servers, settings):
    servers.flush()
    settings.DISTLOCK = servers.get_settings()
    return servers


def list_lock_names():
    return [lock.name for lock in list_locks()]


def test_locks_are_distributed_and_listed_across_nodes(cluster):
    with Lock(*NAMES, using=None):
        counts = [len(send_command(node, "KEYS", "*:lock:*")) for node in cluster.nodes]
        assert sum(counts) == len(NAMES)
        assert min(counts) >= 5
        assert list_lock_names() == sorted(NAMES)


def test_cross_node_deadlock_is_detected(cluster):
    slots = [key_slot(f"distlock:lock:{name}".encode()) for name in NAMES]
    assert create_deadlock(NAMES[slots.index(min(slots))], NAMES[slots.index(max(slots))]) == 1


def test_force_release_succeeds_on_every_node(cluster):
    for name in NAMES[:10]:
        hold = Lock(name, using=None).acquire()
        assert force_release(name, hold.fence)
        wait_until(lambda: hold.lost)  # noqa: B023
    assert list_lock_names() == []


@pytest.mark.parametrize("name", ["{", "}", "{}", "a}b", "{a}b", "}{a}", "{{a}}", "{}{a}", "{é}"])
def test_name_with_braces_maps_to_one_lock(name, cluster, in_thread):
    with hold_in_thread(name):
        assert is_held(name)
        assert not is_held(f"{name}x")
        assert list_lock_names() == [name]
        waiter = in_thread(lambda: Lock(name, wait=30, using=None).acquire().release())
        wait_until(lambda: get_queue_length(name) == 1)
    waiter.result(30)


def test_slot_migration_under_load_loses_no_update(cluster, start_load):
    # using=None disables fencing, so that the database cannot mask a second holder.
    load = start_load({"DISTLOCK": cluster.get_settings()}, using=None)
    for _ in cluster.nodes:
        migration = cluster.begin_migration(KEY)
        for step in (migration.move_keys, migration.finish):
            load.wait_for_progress()
            step()
        assert send_command(migration.target, "EXISTS", KEY)
    assert load.finish() == {}


def test_lock_is_acquired_held_and_listed_during_migration(cluster):
    key = b"distlock:lock:moving"
    assert not is_held("another")  # caches the slot map before the migration
    migration = cluster.begin_migration(key)
    send_command(migration.target, "SCRIPT", "FLUSH")

    with Lock("moving", using=None):
        assert send_command(migration.target, "CLUSTER", "COUNTKEYSINSLOT", key_slot(key)) == 1
        assert is_held("moving")
        assert list_lock_names() == ["moving"]
        migration.finish()
        assert is_held("moving")
        assert list_lock_names() == ["moving"]
    assert not is_held("moving")
