"""`lock_once`: a repeated delivery returns the recorded result."""

from datetime import timedelta

import pytest
from celery import chain, chord

from distlock._tasks.claims import list_claims
from distlock.models import RunRecord
from distlock.testing import held_elsewhere, lose
from tests.celery import app as tasks
from tests.celery.conftest import deliver_message
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def test_repeated_calls_complete_chains_and_chords(prefork_worker, job):
    step = tasks.create_item_once.si(job.key)
    total = chord([step.clone() for _ in range(4)], tasks.sum_values.s()).delay().get(30)
    pk = Item.objects.get().pk
    assert (total, chain(step.clone(), step.clone()).delay().get(30)) == (4 * pk, pk)
    assert (tasks.create_item_once(job.key), job.runs) == (pk, 1)


def test_lost_lock_defers_task_and_replay_needs_no_lock(define_task, drain_queue):
    losses = ["x"]

    def write_and_lose_lock():
        Item.objects.create()
        Item.objects.using("sqlite").create()  # so that only lock_once makes it safe to repeat
        if losses:
            lose(losses.pop())

    options = {"lock_once_keep": timedelta(days=1), "lock_unique": "until_finished"}
    task = define_task(write_and_lose_lock, lock="x", lock_once=True, **options)
    task.delay()
    assert [deliver_message(task, *drain_queue()) for _ in range(2)] == ["IGNORED", "SUCCESS"]
    task.delay()
    with held_elsewhere("x"):
        assert deliver_message(task, *drain_queue()) == "SUCCESS"
    record = RunRecord.objects.get()
    assert (Item.objects.count(), list_claims(), "job[" in record.ran_by) == (1, [], True)
    assert (record.expires_at - record.ran_at).total_seconds() == pytest.approx(86400, abs=60)


def test_values_containing_separator_have_separate_records(define_task):
    def import_payment(account, reference):
        return [account, reference, Item.objects.create().pk]

    task = define_task(import_payment, lock="import:{account}:{reference}", lock_once=True)
    calls = [["acme", "eu:17"], ["acme:eu", "17"]] * 2
    assert ([task(*call)[:2] for call in calls], Item.objects.count()) == (calls, 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lock_once": "yes"}, "True or False"),
        ({"lock_once_keep": 60}, "needs lock_once"),
        ({"lock_once": True, "lock_options": {"limit": 2}}, "alone"),
    ],
)
def test_invalid_option_raises_at_task_definition(define_task, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        define_task(**options)
