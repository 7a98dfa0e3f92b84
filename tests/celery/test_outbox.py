"""A task is stored in the caller's transaction, and is sent only after the commit."""

import signal
import threading
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest
import time_machine
from celery import Signature, chord, signals
from django.core.exceptions import ImproperlyConfigured
from django.db import connection, connections, transaction
from kombu import Exchange, Queue, binding
from kombu.exceptions import EncodeError

from distlock import Lock, LockLost, run_once
from distlock._tasks.claims import list_claims
from distlock._tasks.outbox.table import LEASE
from distlock.celery import LockedTask, send_on_commit
from distlock.celery._broker import CeleryBroker
from distlock.models import OutboxMessage
from distlock.testing import lose
from tests.celery.conftest import deliver_message
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def get_arguments(messages):
    return [message.payload[0][0] for message in messages]


@pytest.fixture(params=["delay_on_commit", "apply_async_on_commit", "send_on_commit"])
def send_message(request, define_task):
    if request.param == "send_on_commit":
        task = define_task(base=None)
        return lambda value: send_on_commit(task.s(value))
    task = define_task()
    if request.param == "delay_on_commit":
        return task.delay_on_commit
    return lambda value: task.apply_async_on_commit([value])


def test_message_is_stored_then_sent_then_deleted(send_message, drain_queue, using):
    messages = OutboxMessage.objects.using(using)
    with transaction.atomic(using):
        assert send_message(7) is None
        task_id = messages.get().task_id
        assert drain_queue() == []
    [message] = drain_queue()
    assert (message.headers["id"], message.payload[0], messages.count()) == (task_id, [7], 0)


def test_rollback_and_savepoint_rollback_discard_message(send_message, drain_queue):
    with suppress(ZeroDivisionError), transaction.atomic():
        send_message(1)
        raise ZeroDivisionError
    with transaction.atomic():
        send_message(2)
        with suppress(ZeroDivisionError), transaction.atomic():
            send_message(3)
            raise ZeroDivisionError
        send_message(4)
    assert (get_arguments(drain_queue()), OutboxMessage.objects.count()) == ([2, 4], 0)


def test_message_is_sent_immediately_without_transaction(send_message, drain_queue):
    send_message(7)
    assert (get_arguments(drain_queue()), OutboxMessage.objects.count()) == ([7], 0)


def test_broker_outage_neither_fails_caller_nor_loses_task(
    send_message, drain_queue, dispatch_outbox, broker_outage, using
):
    pay_order = run_once("pay", using=using)(lambda: send_message(7) or "paid")
    with broker_outage():
        assert [pay_order(), pay_order()] == ["paid", "paid"]
    stored = OutboxMessage.objects.using(using).get()
    assert [dispatch_outbox(using), dispatch_outbox(using)] == [1, 0]
    assert [message.headers["id"] for message in drain_queue()] == [stored.task_id]


def test_failing_callback_neither_loses_message_nor_marks_record(define_task, dispatch_outbox):
    pay_order = run_once("pay")(lambda: define_task().delay_on_commit(7) or "paid")
    with pytest.raises(ZeroDivisionError), transaction.atomic():
        transaction.on_commit(lambda: 1 / 0)
        pay_order()
    with time_machine.travel(timedelta(seconds=LEASE)):
        assert (pay_order(), dispatch_outbox()) == ("paid", 1)


def test_interrupt_during_send_propagates_to_caller(define_task):
    def raise_interrupt(*args):
        raise ZeroDivisionError

    task, previous_handler = define_task(), signal.signal(signal.SIGUSR1, raise_interrupt)
    try:
        with (
            patch.object(CeleryBroker, "publish", lambda *_: signal.raise_signal(signal.SIGUSR1)),
            pytest.raises(ZeroDivisionError),
            transaction.atomic(),
        ):
            task.delay_on_commit(7)
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert OutboxMessage.objects.count() == 1


def test_lost_lock_prevents_storing_message(define_task, drain_queue):
    with pytest.raises(LockLost), Lock("x"):
        lose("x")
        define_task().delay_on_commit(7)
    assert (drain_queue(), OutboxMessage.objects.count()) == ([], 0)


def test_message_commits_with_lock_transaction_instead_of_outer_transaction(
    define_task, drain_queue
):
    with transaction.atomic():
        run_once("pay", using="sqlite")(define_task().delay_on_commit)(7)
        transaction.set_rollback(True)
    assert get_arguments(drain_queue()) == [7]


def test_using_selects_database_among_two_transactions(define_task, drain_queue):
    task = define_task()
    with transaction.atomic(), transaction.atomic("sqlite"):
        task.delay_on_commit("default")
        task.apply_async_on_commit(["sqlite"], using="sqlite")
        send_on_commit(task.s("sqlite"), using="sqlite")
        transaction.set_rollback(True, "sqlite")
    assert get_arguments(drain_queue()) == ["default"]


def test_dispatcher_sends_message_of_manual_transaction(define_task, drain_queue, dispatch_outbox):
    transaction.set_autocommit(False)
    try:
        define_task().delay_on_commit(7)
        assert drain_queue() == []
        transaction.commit()
    finally:
        transaction.set_autocommit(True)
    with time_machine.travel(timedelta(seconds=LEASE)):
        assert dispatch_outbox() == 1


def test_dispatcher_skips_message_leased_by_inserting_process(
    define_task, drain_queue, dispatch_outbox
):
    with transaction.atomic():
        transaction.on_commit(dispatch_outbox)
        define_task().delay_on_commit(7)
    assert get_arguments(drain_queue()) == [7]


def test_dispatcher_sends_message_once_after_long_transaction(
    define_task, drain_queue, dispatch_outbox
):
    with time_machine.travel(datetime.now(UTC)) as clock, transaction.atomic():
        transaction.on_commit(dispatch_outbox)
        define_task().delay_on_commit(7)
        clock.shift(2 * LEASE)
    assert (get_arguments(drain_queue()), OutboxMessage.objects.count()) == ([7], 0)


def test_dispatched_message_equals_directly_sent_message(
    define_task, local_app, drain_queue, dispatch_outbox, broker_outage
):
    context = threading.local()

    def add_tenant(headers, **kwargs):
        headers["tenant"] = getattr(context, "tenant", None)

    task = define_task(serializer="literal", compression="gzip")
    options = {"countdown": 60, "expires": 600, "headers": {"trace": "t"}, "task_id": "id"}
    options["priority"] = 3
    signals.before_task_publish.connect(add_tenant)
    try:
        with time_machine.travel(datetime.now(UTC), tick=False), broker_outage():
            context.tenant = "acme"
            task.apply_async([{7}], link=task.si(8), **options)
            task.apply_async_on_commit([{7}], link=task.si(8), **options)
        del context.tenant, local_app.tasks["job"]
        dispatch_outbox()
    finally:
        signals.before_task_publish.disconnect(add_tenant)
    direct, stored = [
        (
            message.headers,
            message.body,
            message.content_type,
            {**message.properties, "delivery_tag": None},
        )
        for message in drain_queue()
    ]
    assert stored == direct
    assert (stored[0]["tenant"], stored[2]) == ("acme", "application/x-literal")


def test_queue_defined_only_by_caller_is_declared(define_task, local_app):
    exchange = Exchange(f"{local_app.main}-topic", "topic")
    reports = Queue(f"{local_app.main}-reports", exchange, bindings=[binding(exchange, "report.*")])
    define_task().apply_async_on_commit([7], queue=reports, routing_key="report.daily")
    with local_app.connection() as broker:
        assert get_arguments([reports(broker.default_channel).get()]) == [7]


def test_task_sent_event_is_published_with_task(define_task, local_app, drain_queue):
    local_app.conf.task_send_sent_event = True
    with local_app.connection() as broker:
        events = local_app.events.Receiver(broker).queue(broker.default_channel)
        events.declare()
        define_task().delay_on_commit(7)
        [message] = drain_queue()
        event = events.get(no_ack=True).payload
    assert (event["type"], event["uuid"]) == ("task-sent", message.headers["id"])


def test_unique_task_acquires_claim_at_publication(
    unique_task, drain_queue, dispatch_outbox, broker_outage
):
    with transaction.atomic():
        unique_task.delay_on_commit(7)
        transaction.set_rollback(True)
    with broker_outage():
        unique_task.delay_on_commit(7)
        send_on_commit(unique_task.s(7))
    assert list_claims() == []
    dispatch_outbox()
    unique_task.delay_on_commit(7)
    [message] = drain_queue()
    assert unique_task.delay(7).id == message.headers["id"]
    assert (deliver_message(unique_task, message), list_claims()) == ("SUCCESS", [])
    assert OutboxMessage.objects.count() == 0


def test_eager_mode_runs_task_after_commit(define_task, local_app):
    def create_item():
        Item.objects.create()

    local_app.conf.task_always_eager = True
    task = define_task(create_item)
    with transaction.atomic():
        task.delay_on_commit()
        send_on_commit(task.si() | task.si())
        assert (Item.objects.count(), OutboxMessage.objects.count()) == (0, 0)
    assert Item.objects.count() == 3


@pytest.mark.django_db(transaction=False, databases="__all__")
def test_captured_on_commit_callback_sends_message(
    send_message, drain_queue, django_capture_on_commit_callbacks
):
    with django_capture_on_commit_callbacks(execute=True) as callbacks:
        send_message(7)
        assert drain_queue() == []
    assert (len(callbacks), get_arguments(drain_queue()), OutboxMessage.objects.count()) == (
        1,
        [7],
        0,
    )


@pytest.mark.parametrize("method", ["delay", "apply_async"])
def test_mocked_send_method_is_called(define_task, drain_queue, method):
    with patch.object(task := define_task(), method) as mock:
        task.delay_on_commit(7)
    assert (mock.call_count, drain_queue(), OutboxMessage.objects.count()) == (1, [], 0)


def test_apply_async_override_is_used(define_task, drain_queue):
    class TenantTask(LockedTask):
        def apply_async(self, *args, **options):
            return super().apply_async(*args, **options, shadow="acme")

    define_task(base=TenantTask).delay_on_commit(7)
    assert [message.headers["shadow"] for message in drain_queue()] == ["acme"]


def test_delay_override_can_send_several_messages(define_task, drain_queue):
    class FanOutTask(LockedTask):
        def delay(self, values):
            for value in values:
                super().delay(value)

    define_task(base=FanOutTask, lock_unique="until_started").delay_on_commit([1, 2, 2, 3])
    assert get_arguments(drain_queue()) == [1, 2, 3]


def test_signature_uses_task_app_instead_of_current_app(define_task, broker_outage):
    with broker_outage():
        send_on_commit(Signature(task := define_task(), [7]))
    assert OutboxMessage.objects.get().destination == f"celery:{task.app.main}"


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda task: task.delay_on_commit(), TypeError, "order_id"),
        (lambda task: task.delay_on_commit(object()), EncodeError, "not JSON serializable"),
        (lambda task: send_on_commit(task), TypeError, "takes a signature"),
        (lambda task: send_on_commit(task.s(7), using="x"), ValueError, "not an alias"),
        (lambda task: task.apply_async_on_commit([7], connection=1), TypeError, "'connection'"),
        (lambda task: send_on_commit(chord([task.s(7)], task.s())), NotImplementedError, "backend"),
    ],
)
def test_invalid_input_raises_before_commit(define_task, call, error, cause):
    with transaction.atomic(), pytest.raises(error, match=cause):
        call(define_task())
    assert OutboxMessage.objects.count() == 0


def test_missing_outbox_table_allows_locks_and_send_suggests_migrate(
    define_task, dispatch_outbox, using
):
    with connections[using].cursor() as cursor:
        cursor.execute("ALTER TABLE distlock_outboxmessage RENAME TO renamed")
        try:
            with Lock("x", atomic=True, using=using):
                Item.objects.using(using).create()
            assert dispatch_outbox(using) == 0
            with pytest.raises(ImproperlyConfigured, match=rf"'{using}'.*manage.py migrate"):
                define_task().apply_async_on_commit([7], using=using)
        finally:
            cursor.execute("ALTER TABLE renamed RENAME TO distlock_outboxmessage")


@pytest.mark.postgres
def test_database_outage_after_commit_does_not_fail_caller(define_task, drain_queue, caplog):
    with transaction.atomic():
        transaction.on_commit(lambda: connection.connection.close())
        define_task().delay_on_commit(7)
    connection.close()
    assert (get_arguments(drain_queue()), "may be sent twice" in caplog.text) == ([7], True)
