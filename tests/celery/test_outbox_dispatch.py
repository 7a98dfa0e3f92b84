"""Dispatchers send each message once, and are not blocked by each other or by a failure."""

import threading
from datetime import timedelta
from io import StringIO
from unittest.mock import patch

import pytest
import time_machine
from celery import Celery
from django.core.management import CommandError, call_command
from django.db import connection, transaction

from distlock._tasks.outbox import dispatch as dispatch_module
from distlock._tasks.outbox.poller import _create_unpooled_connection
from distlock._tasks.outbox.table import LEASE, Table, get_timestamp
from distlock.celery._broker import CeleryBroker
from distlock.models import OutboxMessage

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

CHANGELIST = "/admin/distlock/outboxmessage/"


@pytest.fixture
def store_messages(define_task, broker_outage, monkeypatch):
    """A function that stores one unsent outbox message for each of `values`."""
    monkeypatch.setattr(dispatch_module, "BATCH_SIZE", 3)
    task = define_task()

    def store_messages(values, using="default"):
        with broker_outage(), transaction.atomic(using):
            for value in values:
                task.delay_on_commit(value)

    return store_messages


@pytest.fixture
def run_command(local_app, monkeypatch):
    monkeypatch.setattr("distlock.celery._broker.current_app", local_app)

    def run_command(*arguments):
        call_command("distlock", "dispatch", *arguments, stdout=(output := StringIO()))
        return output.getvalue()

    return run_command


def get_arguments(messages):
    return [message.payload[0][0] for message in messages]


def test_backlog_is_sent_in_order(store_messages, dispatch_outbox, drain_queue, using):
    store_messages(range(10), using)
    assert (dispatch_outbox(using), get_arguments(drain_queue())) == (10, [*range(10)])


def test_concurrent_dispatchers_send_each_message_once(
    store_messages, dispatch_outbox, drain_queue, in_thread, using
):
    store_messages(range(60), using)
    counts = [future.result(30) for future in [in_thread(dispatch_outbox, using) for _ in range(4)]]
    assert (sum(counts), sorted(get_arguments(drain_queue()))) == (60, [*range(60)])


def test_only_first_dispatcher_claims_message(store_messages, local_app, using):
    store_messages([7], using)
    table, due_by = Table(using), get_timestamp()
    ids = table.find_due(f"celery:{local_app.main}", due_by, limit=1)
    assert [len(table.claim(ids, due_by)) for _ in range(2)] == [1, 0]


def test_blocked_dispatcher_holds_only_its_batch_until_lease_expires(
    store_messages, dispatch_outbox, drain_queue, in_thread, using
):
    is_blocked, may_continue = threading.Event(), threading.Event()

    def block_publish(*args):
        is_blocked.set()
        may_continue.wait(30)
        raise SystemExit

    store_messages(range(5), using)
    with patch.object(CeleryBroker, "publish", block_publish):
        blocked_dispatch = in_thread(dispatch_outbox, using)
        assert is_blocked.wait(30)
    try:
        assert (dispatch_outbox(using), get_arguments(drain_queue())) == (2, [3, 4])
        with time_machine.travel(timedelta(seconds=LEASE)):
            assert (dispatch_outbox(using), get_arguments(drain_queue())) == (3, [0, 1, 2])
    finally:
        may_continue.set()
        blocked_dispatch.exception(30)


def test_failing_messages_do_not_delay_other_messages(
    store_messages, dispatch_outbox, drain_queue, caplog
):
    store_messages(range(7))
    OutboxMessage.objects.update(payload=b"corrupt")
    store_messages([7])
    assert dispatch_outbox() == 1
    store_messages([8])
    assert (dispatch_outbox(), get_arguments(drain_queue())) == (1, [7, 8])
    assert {message.last_error.split()[0] for message in OutboxMessage.objects.all()} == {
        "JSONDecodeError"
    }
    assert caplog.text.count("could not be sent from the outbox") == 7


def test_dispatcher_skips_messages_of_other_app(store_messages, dispatch_outbox):
    store_messages([7])
    with Celery("other", broker="memory://", set_as_current=False) as other:
        assert [dispatch_outbox(app=other), dispatch_outbox()] == [0, 1]


@pytest.mark.postgres
def test_poller_connection_is_not_pooled(monkeypatch):
    monkeypatch.setitem(connection.settings_dict["OPTIONS"], "pool", True)
    assert _create_unpooled_connection("default").pool is None
    assert connection.settings_dict["OPTIONS"]["pool"] is True


def test_command_sends_from_every_database(store_messages, run_command, drain_queue):
    store_messages([1])
    store_messages([2], "sqlite")
    assert (run_command(), get_arguments(drain_queue())) == ("Messages sent: 2.\n", [1, 2])


def test_command_reports_unsent_messages(store_messages, run_command, broker_outage, local_app):
    store_messages([1])
    with broker_outage(), pytest.raises(CommandError, match="cannot be reached") as raised:
        run_command()
    assert raised.value.returncode == 69
    assert f"left for celery:{local_app.main}: 1. Name" in run_command("--app=tests.celery.app")
    OutboxMessage.objects.update(payload=b"corrupt")
    with pytest.raises(CommandError, match="failed: 1"):
        run_command()
    with pytest.raises(CommandError, match="cannot be loaded"):
        run_command("--app=missing")


def test_admin_and_log_omit_arguments_and_error_text(
    store_messages, dispatch_outbox, admin_client, caplog
):
    store_messages(["hunter2"])
    with patch.object(CeleryBroker, "publish", side_effect=ValueError("redis://:hunter2@host")):
        dispatch_outbox()
    message = OutboxMessage.objects.get()
    pages = [admin_client.get(CHANGELIST + path).text for path in ("", f"{message.pk}/change/")]
    assert all(message.task_id in page and "ValueError" in page for page in pages)
    assert "hunter2" not in "".join([*pages, caplog.text])
    assert admin_client.get(CHANGELIST, {"payload__contains": "hunter"}).status_code == 400


def test_admin_is_read_only_and_lists_each_database(store_messages, admin_client):
    store_messages([7], "sqlite")
    message = OutboxMessage.objects.using("sqlite").get()
    assert message.task_id not in admin_client.get(CHANGELIST).text
    assert message.task_id in admin_client.get(CHANGELIST, {"database": "sqlite"}).text
    store_messages([8])
    pk = OutboxMessage.objects.get().pk
    for path in ("add/", f"{pk}/change/", f"{pk}/delete/"):
        assert admin_client.post(CHANGELIST + path).status_code == 403
