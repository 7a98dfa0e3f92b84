"""A run that loses its lock is deferred if it is safe to repeat."""

import pytest

from distlock import Lock
from distlock._tasks.claims import list_claims
from distlock._tasks.runs import MAX_LOSSES
from distlock.testing import lose
from scripts.lib.waiting import wait_until
from tests.celery.conftest import deliver_message
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

ATOMIC = {"lock_options": {"atomic": True}}


@pytest.mark.parametrize(
    ("options", "first_alias", "expected_row_count"),
    [
        pytest.param({"acks_late": True}, "default", 3, id="acks_late"),
        pytest.param(ATOMIC, "default", 2, id="rolled back"),
        pytest.param({**ATOMIC, "lock_unique": "until_finished"}, "default", 2, id="unique"),
        pytest.param(ATOMIC, "sqlite", None, id="committed elsewhere"),
        pytest.param({}, "default", None, id="autocommit"),
    ],
)
def test_repeatable_run_is_deferred_with_original_arguments(
    define_task, drain_queue, options, first_alias, expected_row_count
):
    losses = [1]

    def create_items(aliases):
        Item.objects.using(aliases.pop(0)).create()
        if losses and losses.pop():
            lose("x")
        Item.objects.using(aliases.pop(0)).create()

    task = define_task(create_items, lock="x", **options)
    result = task.delay([first_alias, "default"])
    if expected_row_count is None:
        assert (deliver_message(task, *drain_queue()), drain_queue()) == ("FAILURE", [])
        return
    assert deliver_message(task, *drain_queue()) == "IGNORED"
    [deferred] = drain_queue()
    assert (deferred.headers["id"], deferred.headers["retries"]) == (result.id, 0)
    assert len(list_claims()) == ("lock_unique" in options)
    assert (deliver_message(task, deferred), Item.objects.count(), list_claims()) == (
        "SUCCESS",
        expected_row_count,
        [],
    )


def test_task_fails_after_max_losses(define_task, drain_queue):
    def lose_lock():
        lose("x")

    task = define_task(lose_lock, lock="x", acks_late=True)
    task.delay()
    states = [deliver_message(task, *drain_queue()) for _ in range(MAX_LOSSES + 1)]
    assert states == ["IGNORED"] * MAX_LOSSES + ["FAILURE"]


def exceed_max_hold():
    wait_until(lambda: not Lock("x").is_held())


def lose_inner_lock():
    with Lock("inner"):
        lose("inner")


@pytest.mark.parametrize(
    ("task_body", "max_hold"), [(exceed_max_hold, 0.2), (lose_inner_lock, None)]
)
def test_max_hold_and_inner_lock_losses_fail_task(define_task, drain_queue, task_body, max_hold):
    task = define_task(task_body, lock="x", acks_late=True, lock_options={"max_hold": max_hold})
    task.delay()
    assert (deliver_message(task, *drain_queue()), drain_queue()) == ("FAILURE", [])
