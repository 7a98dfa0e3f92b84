"""`Fingerprint` gives equal arguments the same name, in the caller and in the worker."""

import enum
import inspect
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from uuid import UUID

import pytest
from kombu.utils import json

from distlock._tasks.fingerprints import Fingerprint
from distlock.celery._policy import convert_celery_value

UNSET = object()
NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)


class Size(enum.IntEnum):
    SMALL = 1


class Colour(enum.StrEnum):
    RED = "red"


@dataclass
class Point:
    x: int


def run_task(a=None, b=2, *rest, c=UNSET, **more):
    pass


def get_call_name(*args, **kwargs):
    return Fingerprint("task", inspect.signature(run_task), convert_celery_value)(args, kwargs)


def test_name_matches_stored_format():
    assert get_call_name() == "task"
    assert get_call_name(7, c={"k": [1.5, "é", None]}) == "task:6878487f5e8f4977b36dff359eabe3b8"


def test_positional_keyword_and_default_arguments_give_same_name():
    assert get_call_name(1) == get_call_name(a=1) == get_call_name(1, 2) == get_call_name(b=2, a=1)
    assert get_call_name(x=1, y=2) == get_call_name(y=2, x=1)


@pytest.mark.parametrize(
    "value",
    [
        (1, (2, 3)),
        {10: "a", 2: "b", None: "c", True: "d", "e": 1.5},
        UUID(int=7),
        Decimal("1.50"),
        NOON,
        NOON.replace(tzinfo=None),
        date(2030, 1, 1),
        b"\xff\x00",
        Size.SMALL,
        Colour.RED,
        "名前 \ud800",
        float("inf"),
    ],
    ids=ascii,
)
def test_serialization_does_not_change_name(value):
    assert get_call_name(value) == get_call_name(json.loads(json.dumps(value)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}),
        (Decimal("1.5"), Decimal("1.500")),
        (1, 1.0),
        (NOON, NOON.astimezone(timezone(timedelta(hours=5)))),
        (UUID(int=7), str(UUID(int=7))),
        ({0, 8}, {8, 0}),
        (Point(1), Point(1)),
    ],
    ids=ascii,
)
def test_equal_values_give_same_name(first, second):
    assert get_call_name(first) == get_call_name(second)


def test_different_arguments_give_different_names():
    values = [0, 1, "1", True, "", [], {}, [1, 2], [2, 1], [[1], 2], ["1,2"], {"1": 2}, Point(3)]
    values += [Decimal(f"1.{'0' * 40}{last_digit}") for last_digit in (1, 2)]
    names = [get_call_name(value) for value in values]
    names += [
        get_call_name(),
        get_call_name(b=1),
        get_call_name(1, 2, 3),
        get_call_name(1, 2, 3, 4),
        get_call_name(1, 2, [3]),
        get_call_name(1, rest=3),
    ]
    assert len(set(names)) == len(names)


def test_name_is_short_and_contains_no_argument():
    assert len(get_call_name("hunter2" * 10_000)) < 40
    assert "hunter2" not in get_call_name("hunter2")


def test_unserializable_argument_raises_type_error():
    with pytest.raises(TypeError, match=r"argument 'b' of task cannot be compared.*object"):
        get_call_name(1, [object()])
