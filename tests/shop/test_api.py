import json
import os
import subprocess
import sys
from decimal import Decimal

import pytest

from distlock.testing import held_elsewhere
from shop import stock
from shop.models import Order, Wallet
from tests.shop.helpers import reload_instance

pytestmark = pytest.mark.urls("shop.config.urls")


def buy_product(client, product, key="k", **fields):
    data = {"quantity": 2, "price": "10.10", **fields}
    url = f"/api/products/{product.pk}/buy/"
    return client.post(url, data, "application/json", headers={"Idempotency-Key": key})


def test_retried_purchase_and_payment_take_effect_once(client, alice, padlock, enqueue_mock):
    first, retry = buy_product(client, padlock), buy_product(client, padlock)
    assert (first.status_code, retry.json()) == (201, first.json())
    assert client.get(f"/api/products/{padlock.pk}/").json()["stock"] == 3
    for _ in range(2):
        assert client.post(f"/api/orders/{first.json()['id']}/pay/").json()["status"] == "paid"
    assert Wallet.objects.get(customer=alice).balance == Decimal("79.80")
    enqueue_mock.assert_called_once()


@pytest.mark.parametrize("fields", [{"quantity": 6}, {"quantity": 0}, {"price": "1.00"}])
def test_rejected_purchase_creates_no_order(client, padlock, fields):
    assert buy_product(client, padlock, **fields).status_code == 400
    assert (Order.objects.count(), reload_instance(padlock).stock) == (0, 5)


def test_busy_lock_returns_json_error(client, padlock):
    order = Order.objects.get(pk=buy_product(client, padlock).json()["id"])
    with held_elsewhere(padlock, order):
        responses = buy_product(client, padlock, "b"), client.post(f"/api/orders/{order.pk}/pay/")
    assert [response.json()["code"] for response in responses] == ["lock_busy"] * 2


def test_customer_cannot_edit_product_or_pay_for_other_customer(client, bob, padlock):
    order_id = buy_product(client, padlock).json()["id"]
    client.force_login(bob)
    assert client.post(f"/api/orders/{order_id}/pay/").status_code == 404
    assert client.patch(f"/api/products/{padlock.pk}/").status_code == 403
    client.logout()
    assert buy_product(client, padlock).status_code == 403


def test_stock_edit_checks_etag_and_updates_sold_out_flag(client, admin_client, padlock):
    url = f"/api/products/{padlock.pk}/"
    outdated = admin_client.get(url)["ETag"]
    buy_product(client, padlock, quantity=5)
    for etag, status in [(outdated, 412), (admin_client.get(url)["ETag"], 200)]:
        assert stock.is_sold_out(padlock.pk)
        response = admin_client.patch(
            url, {"stock": 9}, "application/json", headers={"If-Match": etag}
        )
        assert response.status_code == status
    assert not stock.is_sold_out(padlock.pk)


FETCH_SCHEMA = """
import django, re
django.setup()
from django.contrib.staticfiles import finders
from django.test import Client
client = Client(SERVER_NAME="localhost")
assets = re.findall(r'"/static/([^"]+)"', client.get("/api/").text)
assert assets and all(map(finders.find, assets)), assets
print(client.get("/api/schema/?format=json").text)
"""


def test_schema_is_browsable_and_declares_idempotency_key(site_env):
    result = subprocess.run(
        [sys.executable, "-c", FETCH_SCHEMA],
        env=os.environ | site_env,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0 and "Warning [" not in result.stderr, result.stderr
    operation = json.loads(result.stdout)["paths"]["/api/products/{id}/buy/"]["post"]
    assert {item["name"] for item in operation["parameters"]} == {
        "id",
        "Idempotency-Key",
        "If-Match",
    }
