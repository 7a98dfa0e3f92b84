"""Reads under a lock with a real PostgreSQL replica whose WAL replay is paused."""

import dj_database_url
import psycopg
import pytest
from django.core.management import call_command
from django.db import connections
from django.test import RequestFactory, override_settings

from distlock import Lock
from scripts.lib.servers import PostgresServer
from scripts.lib.waiting import wait_until
from tests.support import sale
from tests.support.databases import Router
from tests.support.threads import start_thread
from tests.testapp.models import Item

pytestmark = pytest.mark.postgres


def sell_with_replica_router(primary, replica):
    for alias, url in [("default", primary), ("sqlite", replica)]:
        connections.settings[alias].update(dj_database_url.parse(url), OPTIONS={})
    call_command("migrate", run_syncdb=True, verbosity=0)
    pk = Item.objects.create(stock=5).pk
    with psycopg.connect(replica, autocommit=True) as standby:
        wait_until(lambda: standby.execute("SELECT to_regclass('testapp_item')").fetchone()[0])
        wait_until(Item.objects.using("sqlite").exists)
        standby.execute("SELECT pg_wal_replay_pause()")
    override_settings(DATABASE_ROUTERS=[Router(reads="sqlite", writes="default")]).enable()

    buyers = [
        start_thread(sale.sell_with_decorator, RequestFactory().post("/"), pk) for _ in range(8)
    ]
    statuses = sorted(buyer.result().status_code for buyer in buyers)
    with Lock("report"):
        return statuses, Item.objects.get().stock, Item.objects.using("sqlite").get().stock


def test_reads_use_primary_unless_replica_is_explicit(spawn):
    with PostgresServer() as primary, PostgresServer(primary) as replica:
        statuses, *stocks = spawn(
            sell_with_replica_router, primary.get_url(), replica.get_url()
        ).result(60)
    assert statuses == [sale.SOLD] * 5 + [sale.SOLD_OUT] * 3
    assert stocks == [0, 5]
