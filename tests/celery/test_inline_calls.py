"""Definitions, direct calls and eager mode."""

import pytest
from celery import Task
from django.db import transaction

from distlock import LockBusy, LockLost, LockUnavailable, list_locks
from distlock._tasks.claims import list_claims
from distlock.celery import LockedTask
from distlock.testing import capture_locks, held_elsewhere, lose, unavailable
from scripts.lib.waiting import wait_until
from tests.support.locks import get_queue_length, hold_in_thread
from tests.testapp.models import Item


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lock": "order:{oder_id}"}, "is not an argument of .*which has: order_id"),
        ({"lock": 7}, "must be a template or a callable"),
        ({"lock_on_busy": "retry"}, "must be 'defer' or 'skip' or 'raise'"),
        ({"lock_unique": True}, "must be 'until_started' or 'until_finished'"),
        ({"lock_unique_ttl": 0}, "lock_unique_ttl must be from"),
        ({"lock_max_defer": "1h"}, "lock_max_defer must be a number"),
        ({"lock_options": ["wait"]}, "lock_options must be a dict"),
        ({"lock_options": {"leese": 1}}, "Did you mean 'lease'"),
        ({"lock_uniqe": "until_started"}, "Did you mean 'lock_unique'"),
        ({"lock_wait": 3}, 'Use lock_options={"wait"'),
    ],
)
def test_invalid_option_raises_at_task_definition(define_task, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define_task(**options)


@pytest.mark.parametrize(
    ("lock", "names"),
    [
        ("order:{order_id}", ["order:7"]),
        ("{self.name}:{order_id}", ["job:7"]),
        (lambda order_id: [f"b{order_id}", "a"], ["a", "b7"]),
        (lambda self, order_id: f"{self.name}/{order_id}", ["job/7"]),
    ],
)
@pytest.mark.parametrize("bind", [False, True])
def test_lock_name_is_built_from_call_arguments(define_task, lock, names, bind):
    def return_order_id(self, order_id):
        return order_id

    task = define_task(return_order_id, bind=True, lock=lock) if bind else define_task(lock=lock)
    with capture_locks() as acquired_names:
        assert task(7) == task(order_id=7) == task.apply((7,)).get() == 7
    assert acquired_names == names * 3


def test_class_based_task_is_locked(local_app):
    class Fulfil(LockedTask):
        def lock(self, order_id):
            return f"order:{order_id}"

        def run(self, order_id):
            return [lock.name for lock in list_locks()]

    assert local_app.register_task(Fulfil())(7) == ["order:7"]


def test_base_class_without_super_call_cannot_bypass_lock(define_task):
    class NoSuperTask(Task):
        def __init__(self):
            self.client = None

        def __call__(self, *args, **kwargs):
            return self.run(*args, **kwargs)

    task = define_task(base=type("Both", (NoSuperTask, LockedTask), {}), lock="x")
    with held_elsewhere("x"), pytest.raises(LockBusy):
        task(7)


def test_apply_async_accepts_celery_positional_arguments(define_task):
    task = define_task(lock_unique="until_started")
    assert task.apply_async((7,), {}, "my-id", None, None, None, "shadow").id == "my-id"


def test_task_annotations_set_options(local_app, define_task):
    local_app.conf.task_annotations = {"job": {"lock": "x", "lock_on_busy": "skip"}}
    with held_elsewhere("x"):
        assert define_task()(7) is None


def test_direct_call_waits_for_busy_lock(define_task, in_thread):
    with hold_in_thread("x"):
        call = in_thread(define_task(lock="x"), 7)
        wait_until(lambda: get_queue_length("x"))
    assert call.result(30) == 7


@pytest.mark.parametrize(
    ("fault", "error"), [(held_elsewhere("x"), LockBusy), (unavailable(), LockUnavailable)]
)
def test_eager_task_raises_if_acquisition_fails(local_app, define_task, fault, error):
    local_app.conf.task_always_eager = True
    with fault, pytest.raises(error):
        define_task(lock="x").delay(7).get()


def test_eager_retries_acquire_lock_and_no_claim(local_app, define_task):
    local_app.conf.task_always_eager = True

    def lose_lock_twice(self):
        assert list_claims() == []
        if self.request.retries < 2:
            lose("x")
        return self.request.retries

    task = define_task(
        lose_lock_twice, bind=True, lock="x", lock_unique="until_finished", autoretry_for=[LockLost]
    )
    with capture_locks() as acquired_names:
        assert task.delay().get() == 2
    assert acquired_names == ["x"] * 3


@pytest.mark.django_db(transaction=True)
def test_atomic_rolls_back_failed_run(define_task):
    def write_and_raise():
        Item.objects.create()
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        define_task(write_and_raise, lock_options={"atomic": True})()
    assert not Item.objects.exists()


@pytest.mark.django_db(transaction=True)
def test_delay_on_commit_acquires_claim_only_after_commit(define_task):
    task = define_task(lock_unique="until_started")
    with transaction.atomic():
        task.delay_on_commit(7)
        assert list_claims() == []
    assert len(list_claims()) == 1
