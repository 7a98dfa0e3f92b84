"""pytest imports this module before `django.setup()`, so fixtures import models locally."""

from datetime import timedelta
from decimal import Decimal
from unittest.mock import Mock

import pytest


@pytest.fixture(autouse=True)
def _apply_shop_settings(settings, transactional_db):
    settings.SHOP_PAY_WITHIN = timedelta(minutes=30)
    settings.LOGIN_URL = "shop:sign_in"
    settings.MIDDLEWARE = [
        *settings.MIDDLEWARE,
        "shop.middleware.ErrorPageMiddleware",
        "distlock.middleware.LockErrorMiddleware",
    ]


@pytest.fixture
def enqueue_mock(monkeypatch):
    """A mock that replaces `fulfil.delay_on_commit` in this process."""
    monkeypatch.setattr("shop.tasks.fulfil", task := Mock())
    return task.delay_on_commit


@pytest.fixture
def create_customer(django_user_model):
    """A factory: `create_customer(name)` returns a new user with a $100 balance."""
    from scripts.sale import seed

    def create_customer(name):
        user = django_user_model.objects.create_user(name, password="secret")
        seed.fund_wallets([user], Decimal(100))
        return user

    return create_customer


@pytest.fixture
def alice(create_customer):
    return create_customer("alice")


@pytest.fixture
def bob(create_customer):
    return create_customer("bob")


@pytest.fixture
def client(client, alice, enqueue_mock):
    """A test client that is logged in as `alice`."""
    client.force_login(alice)
    return client


@pytest.fixture
def padlock():
    from shop.models import Product

    return Product.objects.create(name="Padlock", price=Decimal("10.10"), stock=5)


@pytest.fixture
def bolt():
    from shop.models import Product

    return Product.objects.create(name="Bolt", price=Decimal("0.20"), stock=5)


@pytest.fixture
def site_env(settings, redis_server):
    """Environment variables that point shop subprocesses at this test's Redis and database."""
    settings.DISTLOCK = {"URL": redis_server.get_url(2)}
    return {
        "DJANGO_SETTINGS_MODULE": "tests.shop.settings",
        "REDIS_URL": redis_server.get_url(),
        "SECRET_KEY": settings.SECRET_KEY,
    }
