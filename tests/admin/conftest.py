from contextlib import suppress

import pytest
from django.test import Client

from distlock import Lock, LockLost
from tests.admin.browser_helpers import admin_page  # noqa: F401


@pytest.fixture(autouse=True)
def _set_admin_urlconf(settings):
    settings.ROOT_URLCONF = "tests.admin.urls"


@pytest.fixture
def create_staff_client(django_user_model):
    """A factory: `create_staff_client(*codenames)` logs in staff with only those permissions."""

    def create_client(*codenames, **options):
        user = django_user_model.objects.create_user("-".join(["staff", *codenames]), is_staff=True)
        permissions = user.user_permissions
        permissions.set(permissions.model.objects.filter(codename__in=codenames))
        client = Client(**options)
        client.force_login(user)
        return client

    return create_client


@pytest.fixture
def acquire_lock():
    """A factory: `acquire_lock(*names, **options)` holds with `using=None` until teardown."""
    holds = []

    def acquire_lock(*names, **options):
        holds.append(Lock(*names, using=None, **options).acquire())
        return holds[-1]

    yield acquire_lock
    for hold in reversed(holds):
        with suppress(LockLost):
            hold.release()
