import math
import pickle
from datetime import timedelta

import pytest
from django.core.exceptions import BadRequest

from distlock import Lock, LockBusy, LockError, LockLost, LockUnavailable, list_locks
from tests.testapp.models import Item


@pytest.mark.parametrize(
    ("names", "error", "expected_message"),
    [
        ((), ValueError, "at least one name"),
        (("",), ValueError, "cannot be empty"),
        (("a", ""), ValueError, "cannot be empty"),
        ((None,), TypeError, "not NoneType"),
        ((7,), TypeError, "not int"),
        ((b"a",), TypeError, "not bytes"),
        ((["a", "b"],), TypeError, "not list"),
        ((Item(),), ValueError, "Item must be saved"),
        (("x" * 4097,), BadRequest, "4,096 characters"),
        (tuple(map(str, range(1001))), BadRequest, "1,000 names"),
    ],
)
def test_invalid_name_is_rejected_by_constructor(names, error, expected_message):
    with pytest.raises(error, match=expected_message):
        Lock(*names)


@pytest.mark.parametrize(
    ("options", "error", "expected_message"),
    [
        ({"lease": 0}, ValueError, "lease must be from"),
        ({"lease": -1}, ValueError, "lease must be from"),
        ({"lease": math.nan}, ValueError, "lease must be from"),
        ({"lease": math.inf}, ValueError, "lease must be from"),
        ({"lease": timedelta()}, ValueError, "lease must be from"),
        ({"lease": None}, TypeError, "lease must be a number"),
        ({"lease": "30"}, TypeError, "lease must be a number"),
        ({"lease": [30]}, TypeError, "lease must be a number"),
        ({"wait": -1}, ValueError, "wait must be from"),
        ({"wait": False}, TypeError, "wait must be a number"),
        ({"max_hold": 0}, ValueError, "max_hold must be from"),
        ({"max_waiters": -1}, ValueError, "max_waiters must be at least 0"),
        ({"limit": 0}, ValueError, "limit must be at least 1"),
        ({"limit": 2.5}, TypeError, "limit must be an integer"),
        ({"shared": "no"}, TypeError, "shared must be True or False"),
        ({"shared": True, "limit": 2}, ValueError, "cannot have a limit"),
        ({"min_hold": 9, "max_hold": 1}, ValueError, "min_hold cannot be longer"),
        ({"atomic": True, "using": None}, ValueError, "needs a database"),
        ({"atomic": True, "limit": 2}, ValueError, "needs a database"),
        ({"leese": 3}, TypeError, "Did you mean 'lease'"),
        ({"timeout": 3}, TypeError, "no option 'timeout'"),
    ],
)
def test_invalid_option_is_rejected_by_constructor(options, error, expected_message):
    with pytest.raises(error, match=expected_message):
        Lock("a", **options)


def test_unknown_database_is_rejected_before_acquisition():
    with pytest.raises(ValueError, match="'nowhere' is not an alias"):
        Lock("a", using="nowhere").acquire()
    assert list_locks() == []


def test_boundary_values_are_accepted():
    with Lock(*map(str, range(999)), "x" * 4096, lease=timedelta(days=3650)) as hold:
        assert len(hold.fences) == 1000


@pytest.mark.parametrize("error_class", [LockBusy, LockLost, LockUnavailable])
def test_errors_are_picklable(error_class):
    error = error_class("a", "the detail")
    unpickled = pickle.loads(pickle.dumps(error))
    assert isinstance(unpickled, LockError)
    assert (type(unpickled), unpickled.name, str(unpickled)) == (error_class, "a", str(error))
    assert "the detail" in str(unpickled)
