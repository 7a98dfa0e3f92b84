from functools import partial

import pytest

from distlock import Lock
from scripts.lib.cluster import Cluster
from scripts.lib.sentinel import SentinelSet, create_sentinel_client
from scripts.lib.topologies import send_command
from scripts.lib.waiting import wait_until
from tests.admin.pages import LIST, get_listed_names, get_text
from tests.deployments.admin_operations import URLS, release_contended_lock, run_admin_operations

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.urls(URLS)]


def test_admin_supports_cluster_and_reports_node_failure(admin_client, settings):
    with Cluster() as cluster:
        settings.DISTLOCK = cluster.get_settings()
        run_admin_operations(admin_client)
        assert all(send_command(node, "DBSIZE") for node in cluster.nodes)

        cluster.nodes[-1].kill()

        page = get_text(admin_client.get(LIST))
        assert "Redis is unavailable" in page and "No lock is held" not in page


def test_admin_supports_sentinel_before_and_after_failover(admin_client, settings):
    with SentinelSet() as servers:
        settings.DISTLOCK = {"CLIENT": partial(create_sentinel_client, servers.ports)}
        run_admin_operations(admin_client)

        with Lock("survivor", using=None, lease=600), servers.replica.create_client() as replica:
            wait_until(lambda: replica.exists("distlock:lock:survivor"))
            servers.primary.kill()
            servers.wait_for_failover()

            wait_until(lambda: get_listed_names(admin_client, q="survivor") == ["survivor"])
            release_contended_lock(admin_client, "later")
