"""Tasks with deferred annotations, and with `pydantic=True`."""

from typing import TYPE_CHECKING

import pydantic
import pytest

from distlock.testing import capture_locks

if TYPE_CHECKING:
    from decimal import Decimal


class Order(pydantic.BaseModel):
    id: int = pydantic.Field(alias="orderId")
    region: str = "eu"


def get_lock_name(order_id: int, amount: Decimal):
    return f"order:{order_id}"


@pytest.mark.parametrize("lock", ["order:{order_id}", get_lock_name])
def test_deferred_annotation_is_not_evaluated(define_task, lock):
    def refund_order(order_id: int, amount: Decimal):
        return amount

    with capture_locks() as names:
        assert define_task(refund_order, lock=lock).apply((7, 5)).get() == 5
    assert names == ["order:7"]


def ship_order(order: Order):
    return order.id


def ship_order_bound(self, order: Order):
    return order.id


@pytest.mark.parametrize("bind", [False, True])
@pytest.mark.parametrize(
    "lock", ["{order.region}:{order.id}", lambda order: f"{order.region}:{order.id}"]
)
def test_lock_is_named_from_the_validated_model(define_task, lock, bind):
    task = define_task(
        ship_order_bound if bind else ship_order, bind=bind, pydantic=True, lock=lock
    )
    with capture_locks() as names:
        assert task(Order(orderId=7)) == 7
        assert task.apply([{"orderId": "07"}]).get() == 7
        assert task.apply(kwargs={"order": {"orderId": 7}}).get() == 7
    assert names == ["eu:7"] * 3


def test_template_without_attributes_reads_the_message(define_task):
    task = define_task(ship_order, pydantic=True, lock="order:{order[orderId]}")
    with capture_locks() as names:
        assert task.apply([{"orderId": 7}]).get() == 7
    assert names == ["order:7"]
