"""Calls with different field values never share a run record, even if their names are equal."""

from datetime import UTC, datetime, timedelta
from itertools import product
from zoneinfo import ZoneInfo

import pytest
import time_machine

from distlock import distributed_lock, forget, run_once
from distlock._once.runs import get_record_key
from distlock.models import RunRecord
from tests.testapp.models import Item

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")


def create_job(template, **options):
    return run_once(template, **options)(lambda a, b=None, result=None: result or [a, b])


@pytest.mark.parametrize("template", ["job:{a}:{b}", "{a}{b}", "{a}x{b}", "{a}::{b}"])
def test_distinct_field_values_get_separate_records(template):
    job = create_job(template)
    calls = [list(pair) for pair in product([":", "::", "x", "x:", "xx"], repeat=2)]
    assert [job(*call) for call in calls] == calls
    assert [job(*call, result="ran again") for call in calls] == calls


def test_separator_in_value_does_not_collide_with_other_template():
    create_job("order:{a}:refund")(7)
    assert create_job("order:{a}")("7:refund") == ["7:refund", None]


def test_equal_names_from_templates_and_callables_share_record():
    item = Item.objects.create()
    first = create_job("testapp.item:{a}:paid")(item.pk)
    name = f"{item.lock_name}:paid"
    assert create_job("{a}:paid")(item) == create_job("{a}:{b}:paid")("testapp.item", item.pk)
    assert create_job("{a}:paid")(item) == create_job("{a}")(name) == first
    assert create_job(lambda a: a)(name) == first


def test_first_record_uses_legacy_key():
    job = create_job("job:{a}:{b}")
    job("a", "b:c")
    # Version 0.2.0 writes the same record key with an empty `fingerprint`.
    assert RunRecord.objects.filter(pk=get_record_key(["job:a:b:c"])).update(fingerprint="") == 1
    assert job("a", "b:c", result="ran again") == ["a", "b:c"]


def test_forget_deletes_all_records_for_name(using):
    job = create_job("job:{a}:{b}", using=using)
    job("a", "b:c"), job("a:b", "c"), job("a", "other")
    assert forget("job:a:b:c")
    assert RunRecord.objects.using(using).get().name == "job:a:other"


def test_colliding_record_persists_after_first_record_expires():
    create_job("job:{a}:{b}", keep=60)("a", "b:c")
    job = create_job("job:{a}:{b}")
    job("a:b", "c")
    with time_machine.travel(timedelta(minutes=2)):
        assert job("a", "b:c", result="expired") == "expired"
        assert job("a:b", "c", result="ran again") == ["a:b", "c"]


@pytest.mark.parametrize("decorator", [distributed_lock, run_once])
@pytest.mark.parametrize("value", ["", " \t", "\N{NO-BREAK SPACE}", b""])
def test_blank_template_field_raises_value_error(decorator, value):
    with pytest.raises(ValueError, match=r"\{event\[id\]\} .* is blank"):
        decorator("event:{event[id]}")(
            lambda event: pytest.fail("The function must not be called.")
        )({"id": value})


@pytest.mark.parametrize("utc_hour", [0, 1])
def test_datetime_in_ambiguous_dst_hour_round_trips(utc_hour):
    instant = datetime(2026, 10, 25, utc_hour, 30, tzinfo=UTC)
    job = create_job("job:{a}")
    job(1, result={"at": [instant.astimezone(ZoneInfo("Europe/Berlin"))]})
    assert job(1) == {"at": [instant]}
