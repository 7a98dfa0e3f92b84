"""Django's database API behaves the same with distlock installed, and under a lock."""

import threading
from contextlib import nullcontext, suppress
from functools import partial
from unittest.mock import patch

import pytest
from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.db import close_old_connections, connection, connections, models, router, transaction
from django.test.utils import CaptureQueriesContext, isolate_apps
from psycopg import IsolationLevel

from distlock import Lock, LockError, LockLost
from distlock._db import tables
from tests.support.databases import Router, run_query
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


@pytest.mark.postgres
def test_health_check_runs_before_fence(in_thread):
    def write_after_disconnect():
        connection.settings_dict = {
            **connection.settings_dict,
            "CONN_MAX_AGE": 600,
            "CONN_HEALTH_CHECKS": True,
        }
        connection.ensure_connection()
        close_old_connections()  # Django calls this between requests
        connection.connection.close()
        with Lock("stock"), transaction.atomic():
            Item.objects.create()

    in_thread(write_after_disconnect).result()
    assert Item.objects.count() == 1


def test_set_autocommit_reopens_closed_connection(items, using):
    items.count()
    connections[using].close()
    with Lock("stock"):
        transaction.set_autocommit(False, using)
        items.create()
        transaction.commit(using)
        transaction.set_autocommit(True, using)
    assert items.count() == 1


@pytest.mark.parametrize(("mirror", "expected"), [(None, "sqlite"), ("default", "default")])
@isolate_apps("tests.testapp")
def test_unmanaged_model_is_rerouted_only_from_replica(settings, monkeypatch, mirror, expected):
    class Archive(models.Model):  # noqa: DJ008
        class Meta:
            app_label, managed = "testapp", False

    monkeypatch.setitem(connections.settings["sqlite"]["TEST"], "MIRROR", mirror)
    settings.DATABASE_ROUTERS = [Router(reads="sqlite", writes=None)]
    with Lock("stock"):
        assert router.db_for_read(Archive) == expected


def test_acquisition_succeeds_when_available_apps_omits_distlock(settings, monkeypatch):
    settings.DISTLOCK = {**settings.DISTLOCK}  # resets the cached settings
    monkeypatch.setattr(tables, "_tables", {})
    apps.set_available_apps(["tests.testapp"])
    try:
        with Lock("stock"):
            Item.objects.create()
    finally:
        apps.unset_available_apps()


def test_log_names_failed_robust_callback(caplog):
    callback = partial(divmod, 1, 0)
    with Lock("stock"), transaction.atomic():
        transaction.on_commit(callback, robust=True)
    assert str(callback) in caplog.text


def test_query_log_contains_only_application_sql(items, using):
    def capture_queries(block):
        with CaptureQueriesContext(connections[using]) as queries, block:
            items.update(stock=items.count())
        return [query["sql"] for query in queries]

    assert capture_queries(Lock("stock")) == capture_queries(nullcontext())


def test_later_patch_of_connection_class_applies():
    Item.objects.count()
    wrapper_class = type(connections["default"])
    spy = patch.object(wrapper_class, "commit", autospec=True, side_effect=wrapper_class.commit)
    with spy as commit, transaction.atomic():
        Item.objects.create()
    assert commit.call_count == 1


def test_savepoints_with_sql_comments_preserve_fence(items, using):
    def append_comment(execute, sql, *args):
        return execute(f"{sql} /*controller='checkout'*/", *args)

    comment_wrapper = connections[using].execute_wrapper(append_comment)
    with comment_wrapper, transaction.atomic(using), Lock("stock"):
        items.count()
        with suppress(KeyError), transaction.atomic(using):
            with transaction.atomic(using):
                items.create()
            raise KeyError
        items.create()
    assert items.count() == 1


def insert_in_pipeline():
    with connection.connection.pipeline():
        run_query("INSERT INTO testapp_item (stock) VALUES (1)")


@pytest.mark.postgres
@pytest.mark.parametrize("using", ["default"])
def test_pipeline_is_fenced_in_transaction_and_rejected_in_autocommit(
    supersede_holder, monkeypatch
):
    monkeypatch.setattr(tables, "_tables", {})
    with Lock("stock", atomic=True):
        insert_in_pipeline()
    with Lock("stock"), connection.connection.pipeline(), transaction.atomic():
        insert_in_pipeline()
    with pytest.raises(LockError, match=r"pipeline.*atomic"), Lock("stock"):
        insert_in_pipeline()
    with pytest.raises(LockLost), Lock("stock"):
        Item.objects.count()
        supersede_holder()
        with transaction.atomic():
            insert_in_pipeline()
    assert Item.objects.count() == 2


@pytest.mark.postgres
def test_serializable_transactions_under_different_locks_do_not_conflict(in_thread):
    barrier = threading.Barrier(2, timeout=30)

    def insert_item(index):
        options = {"isolation_level": IsolationLevel.SERIALIZABLE}
        connection.settings_dict = {**connection.settings_dict, "OPTIONS": options}
        with Lock(f"account:{index}"):
            Item.objects.count()
            barrier.wait()
            with transaction.atomic(), Lock(f"invoice:{index}"):
                Item.objects.create()
                barrier.wait()

    for future in [in_thread(insert_item, index) for index in range(2)]:
        future.result()
    assert Item.objects.count() == 2


@pytest.mark.postgres
def test_missing_fence_table_privilege_error_suggests_grant():
    with Lock("stock"):
        Item.objects.count()
    for _ in ("the table is known", "the table is looked up"):
        with pytest.raises(ImproperlyConfigured, match="GRANT"), transaction.atomic():
            run_query("CREATE ROLE tenant")
            run_query("SET LOCAL ROLE tenant")
            with Lock("stock"):
                run_query("SELECT 1")
