"""A batched function inherits the context common to its callers, and no per-caller state."""

import itertools
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, nullcontext
from contextvars import Context, ContextVar
from functools import partial

import django_scopes
import pytest
from asgiref.local import Local
from asgiref.sync import async_to_sync
from django.core.exceptions import SynchronousOnlyOperation
from django.db import connection, router, transaction
from django.test import TestCase
from django.test.utils import override_script_prefix
from django.urls import get_script_prefix, get_urlconf, set_urlconf
from django.utils import timezone, translation

from distlock import Lock, LockLost
from distlock._batching import batched_call
from distlock.testing import lose
from scripts.lib.waiting import wait_until
from tests.batching.shop import batches, count_queued_calls, get_buyers, get_outcomes, sell_item
from tests.batching.tasks import run_async
from tests.support.databases import run_query
from tests.support.locks import hold_in_thread
from tests.testapp.models import Item, Sale

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

user_variable, tenant_variable = ContextVar("user", default=None), ContextVar("tenant")
thread_local, asgiref_local = threading.local(), Local()
NO_USERS = (None, None, None)


@pytest.fixture(autouse=True)
def _reset_state():
    batched_call._warn_of_context_dependency.cache_clear()
    yield
    set_users(None)
    vars(thread_local).clear()


def set_users(user):
    user_variable.set(user)
    thread_local.user = asgiref_local.user = user


def get_users():
    locals_ = (thread_local, asgiref_local)
    return user_variable.get(), *(getattr(local, "user", None) for local in locals_)


def test_function_and_callbacks_do_not_inherit_leader_user(hold_and_queue):
    callback_users = []

    def register_callback():
        transaction.on_commit(lambda: callback_users.append(get_users()))
        return get_users()

    def sell_as_user(user):
        set_users(user)
        return sell_item(1, register_callback), get_users()

    with hold_and_queue() as enqueue_call:
        futures = [enqueue_call(sell_as_user, user) for user in "ab"]
    assert get_outcomes(futures) == [(NO_USERS, ("a",) * 3), (NO_USERS, ("b",) * 3)]
    assert callback_users == [NO_USERS] * 2 and len(batches) == 1


@contextmanager
def run_raw_sql():
    run_query("SELECT 1")
    yield


@pytest.mark.parametrize("call", [sell_item, async_to_sync(sell_item.acall)], ids=["sync", "async"])
@pytest.mark.parametrize(
    "block", [nullcontext, transaction.atomic, partial(Lock, "cart"), run_raw_sql]
)
def test_single_item_batch_does_not_inherit_caller_user(block, call):
    set_users("a")
    with block():
        assert call(1, get_users) == NO_USERS


class UnderTestCase(TestCase):
    def test_function_reads_test_rows_without_inheriting_user(self):
        set_users("a")
        Item.objects.create()
        assert sell_item(1, lambda: (Item.objects.count(), get_users())) == (1, NO_USERS)


def test_batch_leaks_no_state_to_caller_or_next_batch():
    sell_item(1, partial(set_users, "a"))
    assert get_users() == sell_item(1, get_users) == NO_USERS
    assert not connection.allow_thread_sharing or connection.vendor == "sqlite"


def test_function_inherits_common_context():
    def get_context():
        locale = translation.get_language(), timezone.get_current_timezone_name()
        return *locale, get_script_prefix(), get_urlconf(), django_scopes.get_scope()["tenant"]

    def sell_in_context():
        set_urlconf("tenant.urls")
        with (
            translation.override("de"),
            timezone.override("Asia/Tokyo"),
            override_script_prefix("/shop/"),
            django_scopes.scope(tenant=7),
        ):
            return sell_item(1, get_context)

    assert Context().run(sell_in_context) == ("de", "Asia/Tokyo", "/shop/", "tenant.urls", 7)


def test_function_owns_caller_locks_and_is_fenced_by_them():
    with Lock("cart"):
        assert sell_item(1, Lock("cart").is_held) is True
    with pytest.raises(LockLost), Lock("cart"):
        sell_item(1, lambda: (lose("cart"), Item.objects.create()))
    assert not Item.objects.exists()


def test_sync_call_on_event_loop_is_rejected():
    async def main():
        sell_item(1, "a")

    with pytest.raises(SynchronousOnlyOperation):
        run_async(main)
    assert get_buyers() == ""


class StrictRouter:
    """Raises `AttributeError` for `Item` if `thread_local.database` is unset."""

    def db_for_write(self, model, **hints):
        return hints.get("alias") or (thread_local.database if model is Item else None)

    db_for_read = db_for_write


class ReplicaRouter:
    def db_for_read(self, model, **hints):
        is_pinned = model is not Item or hasattr(thread_local, "is_pinned")
        return "default" if is_pinned else f"replica {next(replica_numbers)}"


replica_numbers = itertools.count()


def test_routers_use_caller_database_unless_function_overrides_it(settings):
    settings.DATABASE_ROUTERS = [StrictRouter()]
    thread_local.database = "sqlite"

    def get_aliases():
        aliases = [router.db_for_write(Item), router.db_for_read(Item), router.db_for_write(Sale)]
        aliases.append(router.db_for_write(Item, alias="hinted"))
        thread_local.database = "overridden"
        return [*aliases, router.db_for_read(Item)]

    assert sell_item(1, get_aliases) == ["sqlite", "sqlite", "default", "hinted", "overridden"]


def test_caller_pinned_to_primary_reads_no_replica(settings):
    settings.DATABASE_ROUTERS = [ReplicaRouter()]
    thread_local.is_pinned = True
    assert sell_item(1, partial(router.db_for_read, Item)) == "default"


def get_nested_lock_name():
    with Lock("nested") as hold:
        return next(iter(hold.fences))


def test_function_inherits_context_variable_read_by_key_function(settings, in_thread):
    def sell_as_user(user):
        set_users(user)
        tenant_variable.set("x")
        return sell_item(1, lambda: (get_nested_lock_name(), get_users()))

    with hold_in_thread("x/item:1"):
        key_function = lambda name: f"{tenant_variable.get()}/{name}"  # noqa: E731
        settings.DISTLOCK = {**settings.DISTLOCK, "KEY_FUNCTION": key_function}
        futures = [in_thread(sell_as_user, user) for user in "ab"]
        wait_until(lambda: count_queued_calls() == 2)
    assert get_outcomes(futures) == [("x/nested", NO_USERS)] * 2 and len(batches) == 1


def test_callers_run_unbatched_if_key_function_reads_thread_local(settings, in_thread, caplog):
    def sell_as_user(user):
        set_users(user)
        thread_local.tenant = "x"
        return sell_item(1, lambda: (get_nested_lock_name(), thread_local.user))

    with hold_in_thread("x/item:1"):
        key_function = lambda name: f"{getattr(thread_local, 'tenant', '')}/{name}"  # noqa: E731
        settings.DISTLOCK = {**settings.DISTLOCK, "KEY_FUNCTION": key_function}
        futures = [in_thread(sell_as_user, user) for user in "ab"]
        wait_until(lambda: count_queued_calls() == 2)
    assert get_outcomes(futures) == [("x/nested", "a"), ("x/nested", "b")]
    assert caplog.text.count("KEY_FUNCTION depends on that context") == 1


@pytest.mark.postgres
@pytest.mark.parametrize("cache", ["cacheops", "cachalot"])
@pytest.mark.slow
def test_orm_cache_is_invalidated_when_caller_transaction_commits(cache):
    environment = {k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"}
    command = [sys.executable, "-m", "tests.batching.orm_cache_project", cache]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
    assert process.stdout.strip() == "[1, 2, 3, 2]", process.stderr
