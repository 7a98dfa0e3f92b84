import pytest

from tests.admin.pages import get_text
from tests.deployments.admin_operations import (
    ITEMS,
    URLS,
    release_contended_lock,
    run_admin_operations,
)
from tests.support.locks import hold_in_thread
from tests.testapp.models import Item

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.urls(URLS)]


def test_admin_operations_succeed(admin_client, atomic_requests):
    run_admin_operations(admin_client)


def test_names_that_differ_in_case_have_separate_histories(admin_client):
    for name in ("stock", "STOCK"):
        release_contended_lock(admin_client, name)  # asserts exactly one history entry


def test_busy_row_preserves_form_input(admin_client, settings, atomic_requests):
    settings.DISTLOCK = {**settings.DISTLOCK, "WAIT": 0}
    item = Item.objects.create()

    with hold_in_thread(item):
        page = admin_client.post(f"{ITEMS}{item.pk}/change/", {"stock": 77})

    assert "other work has the lock" in get_text(page) and 'value="77"' in page.text
    assert Item.objects.get().stock == 0
