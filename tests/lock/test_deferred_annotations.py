"""An annotation may name an import under `TYPE_CHECKING`, so distlock must never evaluate one."""

from typing import TYPE_CHECKING

import pytest
from django.http import JsonResponse

from distlock import Lock, LockBusy, batched, distributed_lock, idempotent, run_once
from tests.support.locks import hold_in_thread

if TYPE_CHECKING:
    from decimal import Decimal

    from django.http import HttpRequest, HttpResponse

pytestmark = pytest.mark.django_db(transaction=True)


@pytest.mark.parametrize("decorator", [distributed_lock, run_once])
def test_function_is_locked(decorator):
    @decorator("invoice:{pk}")
    def charge_invoice(pk: int, amount: Decimal) -> Decimal:
        return Lock("invoice:1").is_held()

    assert charge_invoice(1, 5) is True


def test_batched_function_is_locked():
    @batched("invoice:{pk}")
    def charge_invoice(pk: int, amounts: list[Decimal]) -> list[Decimal]:
        return [Lock("invoice:1").is_held()] * len(amounts)

    assert charge_invoice(1, 5) is True


def test_idempotent_view_is_replayed(client, serve):
    @idempotent()
    def create_order(request: HttpRequest) -> HttpResponse:
        return JsonResponse({})

    serve(create_order)
    responses = [client.post("/", headers={"Idempotency-Key": "a"}) for _ in range(2)]
    assert [response.get("Idempotent-Replayed") for response in responses] == [None, "true"]


def test_return_annotation_distinguishes_a_view_from_a_helper(client, serve):
    @distributed_lock("cart", wait=0)
    def render_cart(request: HttpRequest) -> HttpResponse: ...

    @distributed_lock("cart", wait=0)
    def get_total(request: HttpRequest) -> Decimal: ...

    with hold_in_thread("cart"):
        serve(lambda request: render_cart(request))
        assert client.post("/").status_code == 409
        serve(lambda request: get_total(request))
        with pytest.raises(LockBusy):
            client.post("/")
