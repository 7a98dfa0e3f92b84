"""The oversell scenarios, with MySQL's driver and its detection of blocked sessions."""

from functools import partial

import MySQLdb.connections
import pytest

from tests.db import test_oversell as scenarios
from tests.deployments.databases.test_mysql import is_blocked_in_mysql

pytestmark = pytest.mark.django_db(transaction=True)


def run_with_mysql_driver(function, *args, **kwargs):
    scenarios.psycopg = MySQLdb.connections  # the scenarios patch psycopg.Connection.commit
    return function(*args, **kwargs)


@pytest.fixture
def create_shop(spawn, monkeypatch):
    monkeypatch.setattr(scenarios, "is_blocked_in_postgres", is_blocked_in_mysql)
    return partial(scenarios.Shop, partial(spawn, run_with_mysql_driver), atomic_requests=True)


@pytest.mark.parametrize(
    ("interface", "expected_sales"), [("lock", 1), ("mixin", 1), ("cache-lock", 2)]
)
def test_only_plain_redis_lock_oversells(create_shop, interface, expected_sales, lock_redis):
    assert scenarios.run_slow_commit(create_shop(interface)) == expected_sales
    assert scenarios.run_paused_holder(create_shop(interface)) == expected_sales
    assert scenarios.run_redis_flush(create_shop(interface), lock_redis) == expected_sales


def test_holder_paused_after_last_lease_check_does_not_oversell(create_shop):
    assert (
        scenarios.run_paused_holder(create_shop("function-view"), pause_point="before commit") == 1
    )


def test_32_buyers_with_slow_commits_do_not_oversell(create_shop):
    assert scenarios.run_concurrent_slow_commits(create_shop("function-view", stock=100)) == 100
