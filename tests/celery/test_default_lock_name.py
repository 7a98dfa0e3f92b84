"""In a task's default lock name, an id equals its `str()`."""

from uuid import UUID

import pytest

from distlock import LockBusy, run_once
from distlock.testing import capture_locks, held_elsewhere

pytestmark = pytest.mark.django_db(transaction=True)

#: The names that 0.2.0 gives to job(7) and job("7").
INTEGER_NAME = "job:a20f4e86950ff475c3a3a0199b3f1094"
TEXT_NAME = "job:e9b9689f81fc0c09e60cc2bb596838da"


def get_lock_names(task, *args):
    with capture_locks() as names:
        task(*args)
    return set(names)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (7, "7"),
        (-7, "-7"),
        (0, "0"),
        (UUID(int=7), str(UUID(int=7))),
        ([7, {"id": 8}], ["7", {"id": "8"}]),
        ({7, "a"}, {"7", "a"}),
    ],
)
def test_id_and_its_string_share_lock(define_task, value, text):
    task = define_task()
    assert get_lock_names(task, value) & get_lock_names(task, text)


def test_default_value_and_its_string_share_lock(define_task):
    def list_orders(page=1): ...

    task = define_task(list_orders)
    assert get_lock_names(task) & get_lock_names(task, "1") == {"job"}


@pytest.mark.parametrize("text", ["07", "+7", "7 ", "7\n", "7.0", "\N{ARABIC-INDIC DIGIT SEVEN}"])
def test_non_canonical_string_is_distinct_argument(define_task, text):
    task = define_task(lock_once=True)
    assert [task(7), task(text)] == [7, text]


@pytest.mark.parametrize(("value", "name"), [(7, INTEGER_NAME), ("7", TEXT_NAME)])
def test_lock_name_of_previous_release_blocks_run(define_task, value, name):
    with held_elsewhere(name), pytest.raises(LockBusy):
        define_task(lock_on_busy="raise")(value)


@pytest.mark.parametrize("values", [[7, "7"], ["7", 7]])
def test_lock_once_deduplicates_id_and_its_string(define_task, values):
    task = define_task(lock_once=True)
    assert [task(value) for value in values] == [values[0]] * 2


def test_records_of_previous_release_keep_separate_results(define_task):
    run_once(INTEGER_NAME)(lambda: "integer")()
    run_once(TEXT_NAME)(lambda: "text")()
    task = define_task(lock_once=True)
    assert [task(7), task("7")] == ["integer", "text"]


def test_record_is_stored_under_name_of_previous_release(define_task):
    define_task(lock_once=True)("7")
    assert run_once(TEXT_NAME)(lambda: "ran again")() == "7"
