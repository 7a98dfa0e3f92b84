"""`distlock._patches.models`: the signatures of its targets, and its cost for a plain model."""

import inspect
import sys
from pathlib import Path

import pytest
from django.db.models import F, Model, QuerySet
from django.db.models.query import ModelIterable
from django.db.models.query_utils import DeferredAttribute

from tests.testapp.models import Item, Sale


@pytest.mark.parametrize(
    "method",
    [
        ModelIterable.__iter__,
        Model.refresh_from_db,
        DeferredAttribute.fetch_many,
        QuerySet.bulk_create,
        QuerySet.bulk_update,
    ],
)
def test_wrapper_accepts_parameters_of_target(method):
    def get_parameters(follow_wrapped):
        signature = inspect.signature(method, follow_wrapped=follow_wrapped)
        return [(name, value.default) for name, value in signature.parameters.items()][1:]

    assert Path(method.__code__.co_filename).match("_patches/models.py")
    assert get_parameters(follow_wrapped=False) == get_parameters(follow_wrapped=True)


def test_related_manager_wraps_add_only_for_tracked_model():
    assert hasattr(Item.coupons.related_manager_cls.add, "__wrapped__")
    assert not hasattr(Item.sales.related_manager_cls.add, "__wrapped__")


@pytest.mark.parametrize(
    ("operation", "expected_call_count"),
    [
        (lambda sale: Item.objects.filter(pk=0).first(), 1),
        (lambda sale: list(Sale.objects.annotate(name=F("buyer"))), 1),
        (lambda sale: sale.refresh_from_db(), 2),  # the method, and its query
        (lambda sale: Sale.objects.bulk_create([Sale(item_id=sale.item_id)]), 1),
        (lambda sale: Sale.objects.bulk_update([sale], ["buyer"]), 1),
    ],
)
def test_untracked_operation_calls_only_wrapper(db, operation, expected_call_count):
    sale, paths = Sale.objects.create(item=Item.objects.create()), []

    def record_call(frame, event, argument):
        if event == "call":
            paths.append(Path(frame.f_code.co_filename))

    operation(sale)  # Django inspects the signature of `from_db()` on first use
    sys.setprofile(record_call)
    try:
        operation(sale)
    finally:
        sys.setprofile(None)
    assert [path for path in paths if path.match("distlock/_instances/*")] == []
    assert sum(path.match("_patches/models.py") for path in paths) == expected_call_count
