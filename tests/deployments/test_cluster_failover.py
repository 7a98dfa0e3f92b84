import pytest
from django.test import override_settings

from distlock import Lock, list_locks
from scripts.lib.cluster import Cluster
from scripts.lib.topologies import send_command
from scripts.lib.waiting import wait_until
from tests.deployments.load import KEY


@pytest.mark.parametrize("fault", ["kill", "pause"])
@pytest.mark.slow
def test_primary_failure_under_load_loses_no_update(fault, start_load):
    with Cluster(node_timeout=2) as cluster:
        primary = cluster.get_node(KEY)
        replica = cluster.add_replica(primary)
        load = start_load({"DISTLOCK": cluster.get_settings()}, lease=3)

        getattr(primary, fault)()
        wait_until(lambda: send_command(replica, "ROLE")[0] == b"master", 60)

        assert load.finish().keys() <= {"LockLost"}


@pytest.mark.slow
def test_listing_discovers_added_node(settings, spawn):
    with Cluster() as cluster:
        settings.DISTLOCK = cluster.get_settings()
        assert list_locks() == []

        cluster.begin_migration(KEY, cluster.add_primary()).finish()
        spawn(acquire_with_min_hold, cluster.get_settings()).result()

        wait_until(list_locks)


def acquire_with_min_hold(config):
    with override_settings(DISTLOCK=config), Lock("counter", min_hold=60, using=None):
        pass
