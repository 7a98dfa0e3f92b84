"""Cost is linear in the row count. It is measured in function calls, because timing is noisy."""

import sys
from contextlib import ExitStack, suppress

import pytest
from django.db import transaction

from distlock import Lock
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def lock_rows_sequentially(rows, using):
    with transaction.atomic(using):
        for row in rows:
            with row.locked():
                row.save()


def lock_rows_and_raise(rows, using):
    with transaction.atomic(using):
        for row in rows:
            with suppress(ValueError), row.locked():
                raise ValueError


def lock_rows_simultaneously(rows, using):
    with transaction.atomic(using), ExitStack() as stack:
        for row in rows:
            stack.enter_context(row.locked()).save()


def relock_rows(rows, using):
    with Lock(*rows):
        for row in rows:
            with Item.get_locked(row.pk, using=using):
                pass


def save_rows_under_one_lock(rows, using):
    with Lock(*rows):
        for row in rows:
            row.save()
            Item.objects.using(using).update_or_create(pk=row.pk)


def count_distlock_calls(function, *args):
    call_count = 0

    def record_call(frame, event, arg):
        nonlocal call_count
        call_count += event == "call" and frame.f_globals.get("__name__", "").startswith(
            "distlock."
        )

    sys.setprofile(record_call)
    try:
        function(*args)
    finally:
        sys.setprofile(None)
    return call_count


@pytest.mark.parametrize(
    "workload",
    [
        lock_rows_sequentially,
        lock_rows_and_raise,
        lock_rows_simultaneously,
        relock_rows,
        save_rows_under_one_lock,
    ],
)
def test_call_count_is_linear_in_row_count(items, using, workload):
    items.bulk_create(Item() for _ in range(80))
    rows = list(items)
    small_count, large_count = (
        count_distlock_calls(workload, rows[:size], using) for size in (8, 80)
    )
    assert large_count < 12 * small_count
