"""Locks must work when a project's tests freeze or shift the clock."""

from datetime import timedelta

import pytest
import time_machine
from freezegun import freeze_time

from distlock import Lock, LockBusy
from distlock._redis.clock import monotonic
from scripts.lib.waiting import wait_until
from tests.support.locks import acquire_once, acquire_once_in_task, hold_in_thread, is_held
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.fixture(autouse=True, params=["redis", "memory"])
def backend(request, settings):
    if request.param == "memory":
        settings.DISTLOCK = {"URL": "memory://"}


@pytest.fixture(params=["freezegun", "time-machine"])
def freeze_clock(request):
    if request.param == "freezegun":
        return freeze_time
    return lambda frozen_date: time_machine.travel(frozen_date, tick=False)


@pytest.mark.parametrize("frozen_date", ["2001-01-01", "2090-01-01"])
def test_lease_is_renewed_while_clock_is_frozen_or_shifted(freeze_clock, frozen_date):
    with (
        Lock("before", atomic=True),
        freeze_clock(frozen_date) as clock,
        Lock("job", lease=0.6) as hold,
    ):
        (getattr(clock, "tick", None) or clock.shift)(timedelta(hours=1))
        deadline = monotonic() + 0.8
        wait_until(lambda: monotonic() > deadline)
        hold.check()
        assert is_held("job") and is_held("before")
        Item.objects.create()
    assert Item.objects.count() == 1


@pytest.mark.parametrize("acquire", [acquire_once, acquire_once_in_task])
def test_wait_times_out_while_clock_is_frozen(freeze_clock, acquire):
    with hold_in_thread("job"), freeze_clock("2020-01-01"), pytest.raises(LockBusy):
        acquire("job", wait=0.1)
