"""The outbox with a real broker and real workers."""

import os
import signal
import subprocess
import sys

import pytest
from celery import Celery, chain, chord, group
from django.db import transaction

from distlock._tasks.outbox import commit
from distlock.celery import send_on_commit
from distlock.models import OutboxMessage
from scripts.lib.servers import RedisServer
from scripts.lib.waiting import wait_until
from tests.celery import app as tasks
from tests.celery.conftest import deliver_message
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def commit_and_kill_process(key, using):
    with transaction.atomic(using):
        transaction.on_commit(lambda: os.kill(os.getpid(), signal.SIGKILL), using)
        tasks.exclusive.apply_async_on_commit([key, using], task_id=key + using)


def test_worker_sends_message_of_killed_process(prefork_worker, job, spawn):
    aliases = ["default", "sqlite"]
    for using in aliases:
        spawn(commit_and_kill_process, job.key, using)
    for using in aliases:
        messages = OutboxMessage.objects.using(using)
        wait_until(messages.exists)
        messages.update(due_at=0)  # expires the killed process's lease
    assert [tasks.app.AsyncResult(job.key + using).get(30) for using in aliases] == aliases
    wait_until(lambda: not any(OutboxMessage.objects.using(using).exists() for using in aliases))
    assert job.runs == 2


def test_django_setup_imports_adapter_if_celery_is_imported():
    code = "import celery, django, sys; django.setup(); assert 'distlock.celery' in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.fixture
def private_broker(monkeypatch):
    """A Redis server, and a task that uses the server as its broker and result backend."""
    monkeypatch.setattr(commit, "_suspended_until", {})
    with RedisServer("--requirepass", "hunter2") as server:
        url = server.get_url().replace("//", "//:hunter2@")
        with Celery("private", broker=url, backend=url, set_as_current=False) as app:
            yield server, app.task(name="job", shared=False, lazy=False)(tasks.simulate_work)


def get_queue_length(server):
    with server.create_client(password="hunter2") as client:
        return client.llen("celery")


def test_stopped_broker_and_backend_do_not_fail_caller(private_broker, dispatch_outbox, caplog):
    server, task = private_broker
    send_on_commit(task.s("before"))
    server.kill()
    with transaction.atomic():
        send_on_commit(task.s("during"))
        send_on_commit(chord([task.s(1), task.s(2)], task.s()))
    errors = [message.last_error for message in OutboxMessage.objects.all()]
    assert errors == ["BrokerUnavailable (ConnectionError)"] * 2
    server.start()
    send_on_commit(task.s("after"))
    assert (dispatch_outbox(app=task.app), get_queue_length(server)) == (2, 3)
    assert "hunter2" not in caplog.text


def test_paused_broker_times_out_once(private_broker, monkeypatch, caplog):
    server, task = private_broker
    monkeypatch.setattr(commit, "TIMEOUT", 0.3)
    server.pause()
    with transaction.atomic():
        for number in range(3):
            send_on_commit(task.s(number))
    assert (OutboxMessage.objects.count(), caplog.text.count("stays in the outbox")) == (3, 1)


def test_lost_redis_topic_binding_is_redeclared(private_broker):
    server, task = private_broker
    task.app.conf.task_default_exchange_type = "topic"
    send_on_commit(task.s(1))
    with server.create_client(password="hunter2") as client:
        client.flushall()
    send_on_commit(task.s(2))
    assert get_queue_length(server) == 1


def create_steps(key):
    return [tasks.add_values.s(number, 1, key) for number in (1, 2)]


CANVASES = {
    "chain": lambda key: chain(tasks.add_values.s(1, 2, key), tasks.add_values.s(2, key)),
    "chord": lambda key: chord(create_steps(key), tasks.sum_values.s()),
    "nested": lambda key: (
        tasks.add_values.s(0, 1, key)
        | group(tasks.add_values.s(increment, key) for increment in (1, 2))
        | tasks.sum_values.s()
    ),
}


@pytest.mark.parametrize("kind", CANVASES)
def test_canvas_is_sent(prefork_worker, job, kind):
    canvas = CANVASES[kind](job.key)
    result = canvas.freeze()
    with transaction.atomic():
        send_on_commit(canvas)
    assert result.get(30) == 5


def test_group_and_chunks_are_sent(prefork_worker, job):
    send_on_commit(group(create_steps(job.key)))
    send_on_commit(tasks.add_values.chunks([(1, 2, job.key)] * 3, 2))
    job.wait_for_runs(5)


def test_canvas_has_stable_ids_and_queue_of_first_task(define_task, local_app, drain_queue):
    local_app.conf.update(
        task_default_queue="unused", task_routes={"job": {"queue": local_app.main}}
    )
    task = define_task()
    canvas = group(task.s("hunter2"), task.s(2) | task.s())
    send_on_commit(canvas)
    send_on_commit(canvas)
    first, second = drain_queue()
    assert "hunter2" not in repr(first.headers)
    task_ids = []
    for message in (first, first, second):
        assert deliver_message(local_app.tasks["distlock.send_canvas"], message) == "SUCCESS"
        task_ids.append({message.headers["id"] for message in drain_queue()})
    assert len(task_ids[0]) == 2
    assert task_ids[0] == task_ids[1]
    assert task_ids[0].isdisjoint(task_ids[2])


def test_replace_commits_and_replacement_runs_once(prefork_worker, job):
    results = [tasks.create_item_and_replace.delay(job.key).get(30) for _ in range(2)]
    assert (results, Item.objects.count(), job.runs) == ([3, None], 1, 1)


def test_replace_preserves_position_in_chain_and_chord(prefork_worker, job):
    first, second = (tasks.create_item_and_replace.si(job.key + suffix) for suffix in "ab")
    canvas = chord([first, second | tasks.add_values.s(1, job.key)], tasks.sum_values.s())
    assert (canvas.delay().get(30), Item.objects.count()) == (7, 2)


@pytest.mark.parametrize("options", [{"lock_once": True}, {"lock_options": {"atomic": True}}])
def test_replacement_is_sent_after_broker_outage(
    define_task, drain_queue, dispatch_outbox, broker_outage, options
):
    ship = define_task(name="ship")

    def charge_order(self):
        Item.objects.create()
        return self.replace(ship.si(7))

    task = define_task(charge_order, bind=True, **options)
    task_id = task.delay().id
    [message] = drain_queue()
    with broker_outage():
        # A second delivery must not store a result under the id that the replacement inherited.
        for _ in range(2 if task.lock_once else 1):
            assert deliver_message(task, message) == "IGNORED"
    dispatch_outbox()
    assert [(message.headers["task"], message.headers["id"]) for message in drain_queue()] == [
        ("ship", task_id)
    ]
    assert Item.objects.count() == 1
