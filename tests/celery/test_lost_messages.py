"""The claim of a lost message must not suppress later sends."""

import threading
from unittest.mock import patch

import pytest
from kombu.exceptions import OperationalError

from distlock._tasks.claims import Claim, list_claims
from distlock.testing import held_elsewhere
from tests.celery.conftest import deliver_message


@pytest.fixture
def age_claims(lock_redis):
    """A function that moves `trusted_until` of every claim back by `seconds`."""

    def age_claims(seconds):
        for key in lock_redis.keys("distlock:claim:*"):
            lock_redis.hincrby(key, "trusted_until", -seconds * 1000)

    return age_claims


@pytest.fixture(params=["until_started", "until_finished"])
def task(request, define_task):
    return define_task(lock="x", lock_unique=request.param)


def test_lost_message_is_resent_within_two_minutes(task, drain_queue, age_claims):
    first = task.delay(7)
    drain_queue()
    age_claims(60)
    assert (task.delay(7).id, drain_queue()) == (first.id, [])
    age_claims(60)
    assert [task.delay(7).id, task.delay(7).id] == [first.id] * 2
    [copy] = drain_queue()
    assert (copy.headers["id"], deliver_message(task, copy), list_claims()) == (
        first.id,
        "SUCCESS",
        [],
    )


def test_no_copy_is_sent_before_eta(task, drain_queue, age_claims):
    task.apply_async((7,), countdown=600)
    age_claims(650)
    task.delay(7)
    assert len(drain_queue()) == 1


@pytest.mark.parametrize("order", [1, -1], ids=["in order", "reversed"])
def test_delayed_message_and_its_copies_run_once(task, drain_queue, age_claims, order):
    for _ in range(3):
        task.delay(7)
        age_claims(120)
    first, *others = drain_queue()[::order]
    assert deliver_message(task, first) == "SUCCESS"
    newer = task.delay(7)
    assert [deliver_message(task, other) for other in others] == ["IGNORED"] * 2
    assert [claim.task_id for claim in list_claims()] == [newer.id]


def test_copy_of_deferred_message_is_ignored_but_redelivery_runs(task, drain_queue, age_claims):
    task.delay(7)
    age_claims(120)
    task.delay(7)
    original, copy = drain_queue()
    with held_elsewhere("x"):
        deliver_message(task, original)
        deliver_message(task, copy)
    [deferred] = drain_queue()
    assert [deliver_message(task, deferred), deliver_message(task, original)] == ["SUCCESS"] * 2


def test_message_with_callback_runs_after_its_copy(task, define_task, drain_queue, age_claims):
    task.apply_async((7,), link=define_task(name="next").s())
    age_claims(120)
    task.delay(7)
    assert [deliver_message(task, message) for message in drain_queue()[::-1]] == ["SUCCESS"] * 2


def test_claim_of_received_but_unstarted_message_is_replaced(task, drain_queue, age_claims):
    first = task.delay(7)
    simulated_kill = patch("distlock._tasks.runs._create_snapshot", side_effect=SystemExit)
    with simulated_kill, patch.object(Claim, "clear"), pytest.raises(SystemExit):
        deliver_message(task, *drain_queue())
    age_claims(120)
    assert task.delay(7).id != first.id
    assert deliver_message(task, *drain_queue()) == "SUCCESS"


@pytest.mark.parametrize("is_broker_down", [True, False], ids=["broker down", "one sender blocked"])
def test_duplicate_caller_sends_copy_while_first_send_is_blocked(
    task, drain_queue, in_thread, is_broker_down
):
    sending, unblocked, send = threading.Event(), threading.Event(), task.app.send_task

    def block_first_send(*args, **kwargs):
        if not sending.is_set():
            sending.set()
            unblocked.wait(30)
        elif not is_broker_down:
            return send(*args, **kwargs)
        raise OperationalError

    with patch.object(task.app, "send_task", block_first_send):
        first = in_thread(task.delay, 7)
        assert sending.wait(30)
        errors = [other.exception(30) for other in [in_thread(task.delay, 7) for _ in range(3)]]
        unblocked.set()
        assert isinstance(first.exception(30), OperationalError)
    assert [isinstance(error, OperationalError) for error in errors] == [is_broker_down] * 3
    states = [deliver_message(task, message) for message in drain_queue()]
    assert states.count("SUCCESS") == (0 if is_broker_down else 1)


def sync_account(account, reason="", **more):
    pass


@pytest.mark.parametrize("unique_on", [["account"], "account", ("account", "region")])
def test_lock_unique_on_selects_arguments_that_identify_duplicate(
    define_task, drain_queue, unique_on
):
    task = define_task(sync_account, lock_unique="until_finished", lock_unique_on=unique_on)
    first = task.delay(1, "edited")
    assert task.delay(account=1, reason="paid", other=object).id == first.id
    assert task.delay(2, "edited").id != first.id
    assert (task.delay(1, region="eu").id != first.id) == ("region" in unique_on)
    [name] = [claim.name for claim in list_claims(first.id)]
    with held_elsewhere(name):  # duplicates also share the default lock name
        assert deliver_message(task, drain_queue()[0]) == "IGNORED"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lock_unique_on": ["order_id"], "lock_unique": None}, "needs lock_unique"),
        ({"lock_unique_on": ["orderid"]}, "'orderid', which is not an argument.*order_id"),
        ({"lock_unique_on": [1]}, "must list arguments"),
        ({"lock_unique_on": True}, "must list arguments"),
    ],
)
def test_invalid_lock_unique_on_raises_at_task_definition(define_task, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define_task(**{"lock_unique": "until_started", **options})
