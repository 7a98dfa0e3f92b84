"""After `SENTINEL FAILOVER`, the old primary continues to grant locks for several seconds."""

from functools import partial

import pytest

from scripts.lib.sentinel import SentinelSet, create_sentinel_client
from scripts.lib.topologies import send_command


@pytest.mark.slow
def test_planned_failover_loses_no_update(start_load):
    with SentinelSet() as servers:
        config = {"DISTLOCK": {"CLIENT": partial(create_sentinel_client, servers.ports)}}
        load = start_load(config, lease=3)

        send_command(servers.sentinels[0], "SENTINEL", "FAILOVER", servers.SERVICE)
        servers.wait_for_failover()
        load.add_process()  # connects to the new primary; the other processes use the old primary
        load.wait_for_progress()

        servers.wait_for_replica()
        assert load.finish().keys() <= {"LockLost"}
