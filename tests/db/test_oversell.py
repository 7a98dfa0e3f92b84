"""Three failure modes in which a plain Redis lock oversells.

Each scenario returns the number of items sold. It runs with distlock, and with django-redis's
`cache.lock` as a control that must oversell.
"""

import time
from collections import Counter
from functools import partial

import psycopg
import pytest
from django.conf import settings
from django.core.cache import cache
from django.db import connection
from django.test import Client, override_settings

from scripts.lib.waiting import wait_until
from tests.support import sale
from tests.support.locks import get_queue_length, is_blocked_in_postgres
from tests.support.processes import parent
from tests.support.threads import start_thread
from tests.testapp.models import Item

pytestmark = [pytest.mark.postgres, pytest.mark.django_db(transaction=True)]

parametrize_interface = pytest.mark.parametrize(
    "interface", ["lock", "mixin", "function-view", "class-view"]
)


def configure_shop(atomic_requests, **lock_settings):
    connection.settings_dict["ATOMIC_REQUESTS"] = atomic_requests
    override_settings(
        ROOT_URLCONF=sale.__name__,
        MIDDLEWARE=["distlock.middleware.LockErrorMiddleware"],
        DISTLOCK={**settings.DISTLOCK, **lock_settings},
    ).enable()


def install_pre_commit_hook(action):
    commit = psycopg.Connection.commit

    def commit_after_hook(self):
        if vars(sale.buyer_state).pop("has_bought", False):
            action()
        commit(self)

    psycopg.Connection.commit = commit_after_hook


def wait_for_parent():
    parent.send()
    parent.receive()


def buy_item(url, atomic_requests, pause_point=None, **lock_settings):
    configure_shop(atomic_requests, **lock_settings)
    if pause_point == "after reading":
        sale.run_after_read_hook = wait_for_parent
    elif pause_point == "before commit":
        install_pre_commit_hook(wait_for_parent)
    return Client().post(url).status_code


def buy_concurrently(url, atomic_requests, buyer_count):
    configure_shop(atomic_requests, WAIT=60)
    install_pre_commit_hook(partial(time.sleep, 0.002))

    def buy_until_rejected():
        client, statuses = Client(), []
        while not statuses or statuses[-1] == sale.SOLD:
            statuses.append(client.post(url).status_code)
        return statuses

    threads = [start_thread(buy_until_rejected) for _ in range(buyer_count)]
    return [status for thread in threads for status in thread.result()]


class Shop:
    def __init__(self, spawn, interface, atomic_requests, stock=1):
        self.item = Item.objects.create(stock=stock)
        self.start = lambda function, **options: spawn(
            function, f"/{interface}/{self.item.pk}", atomic_requests, **options
        )

    def start_second_buyer(self, *, may_queue=False):
        """Start a buyer process, and wait until it finishes or blocks."""
        buyer = self.start(buy_item)
        wait_until(
            lambda: (
                buyer.finished
                or is_blocked_in_postgres()
                or (may_queue and get_queue_length(self.item.lock_name))
            )
        )
        return buyer

    def count_sales(self, statuses):
        """Assert that `statuses` matches the database, and return the number of sales."""
        self.item.refresh_from_db()
        assert self.item.stock == 0
        assert self.item.sales.count() == statuses.count(sale.SOLD)
        assert set(statuses) <= {sale.SOLD, sale.SOLD_OUT, 503}, Counter(statuses)
        return self.item.sales.count()


def run_slow_commit(shop):
    first = shop.start(buy_item, pause_point="before commit")
    first.receive()
    second = shop.start_second_buyer(may_queue=True)
    first.send()
    return shop.count_sales([first.result(), second.result()])


def run_concurrent_slow_commits(shop):
    workers = [shop.start(buy_concurrently, buyer_count=16) for _ in range(2)]
    statuses = [status for worker in workers for status in worker.result(60)]
    assert statuses.count(sale.SOLD_OUT) == 32
    return shop.count_sales(statuses)


def run_paused_holder(shop, pause_point="after reading"):
    first = shop.start(buy_item, pause_point=pause_point, LEASE=0.6)
    first.receive()
    first.pause()
    second = shop.start_second_buyer()
    first.send()
    first.resume()
    return shop.count_sales([first.result(), second.result()])


def run_redis_flush(shop, lock_redis):
    first = shop.start(buy_item, pause_point="after reading")
    first.receive()
    cache.clear()
    # Simulate the effect of cache.clear() on locks stored in the cache's Redis database.
    lock_redis.flushdb()
    second = shop.start_second_buyer()
    first.send()
    return shop.count_sales([first.result(), second.result()])


@parametrize_interface
def test_slow_commit_does_not_oversell(spawn, interface, atomic_requests):
    assert run_slow_commit(Shop(spawn, interface, atomic_requests)) == 1


@parametrize_interface
@pytest.mark.slow
def test_32_buyers_with_slow_commits_do_not_oversell(spawn, interface):
    assert (
        run_concurrent_slow_commits(Shop(spawn, interface, atomic_requests=True, stock=100)) == 100
    )


@parametrize_interface
def test_paused_holder_does_not_oversell(spawn, interface, atomic_requests):
    assert run_paused_holder(Shop(spawn, interface, atomic_requests)) == 1


@parametrize_interface
def test_holder_paused_after_last_lease_check_does_not_oversell(spawn, interface):
    assert (
        run_paused_holder(Shop(spawn, interface, atomic_requests=True), pause_point="before commit")
        == 1
    )


@parametrize_interface
def test_redis_flush_does_not_oversell(spawn, interface, atomic_requests, lock_redis):
    assert run_redis_flush(Shop(spawn, interface, atomic_requests), lock_redis) == 1


def test_control_cache_lock_oversells_with_a_slow_commit(spawn):
    assert run_slow_commit(Shop(spawn, "cache-lock", atomic_requests=True)) == 2


def test_control_cache_lock_oversells_with_a_paused_holder(spawn, atomic_requests):
    assert run_paused_holder(Shop(spawn, "cache-lock", atomic_requests)) == 2


def test_control_cache_lock_oversells_after_cache_clear(spawn, atomic_requests, lock_redis):
    assert run_redis_flush(Shop(spawn, "cache-lock", atomic_requests), lock_redis) == 2
