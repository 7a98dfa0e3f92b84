"""Run records and the outbox, in Chromium."""

import pytest
from django.db import transaction
from django.test import Client
from django.utils import timezone
from playwright.sync_api import expect

from distlock import run_once
from distlock.models import OutboxMessage, RunRecord
from tests.admin.browser_helpers import (
    MESSAGES,
    assert_tables_fit,
    double_click,
    focus_with_tab_key,
)

pytestmark = pytest.mark.django_db(transaction=True, databases="__all__")

RECORDS = "/admin/distlock/runrecord/"
KEY = "0b6d1f0e-6f0c-4c8e-9a53-7f2f5b1c9d44"


@run_once("webhook:{event_id}")
def handle_webhook(event_id):
    transaction.on_commit(lambda: 1 / 0)


def test_payment_is_found_by_username_and_forgotten_once(
    admin_page, live_server, django_user_model
):
    page, client = admin_page, Client()
    for username in ("alice", "bob"):
        client.force_login(django_user_model.objects.create_user(username))
        client.post(f"/pay/{username[-1]}{KEY}/")

    page.goto(f"{live_server.url}{RECORDS}")
    page.fill("#searchbar", "alice pay_order")
    with page.expect_navigation():
        page.press("#searchbar", "Enter")
    expect(page.locator(".field-user")).to_contain_text(["(alice)"])
    expect(page.locator("#result_list .field-work")).to_contain_text("tests.admin.urls.pay_order")
    assert_tables_fit(page)
    assert "card-secret" not in page.content()

    page.get_by_role("link", name=KEY).click()
    assert page.locator(".field-name .readonly").bounding_box()["width"] > 250
    page.get_by_role("button", name="Delete").click()
    expect(page.get_by_text("The work can then run again.")).to_be_visible()
    assert_tables_fit(page)
    assert len(double_click(page.get_by_role("button", name="Yes, forget"))) == 1
    expect(page.locator(MESSAGES)).to_contain_text(["are forgotten"])
    assert "(bob)" in RunRecord.objects.get().ran_by

    page.get_by_role("link", name="History").click()
    history = page.locator("#distlock-history tbody tr")
    expect(history).to_contain_text(["Forgot the record"])
    expect(history).to_contain_text(["(alice)"])
    assert_tables_fit(page)


def test_failure_mark_is_cleared_by_keyboard_on_mobile(admin_page, live_server):
    page = admin_page
    with pytest.raises(ZeroDivisionError):
        handle_webhook(KEY)
    page.goto(f"{live_server.url}{RECORDS}?outcome=failed")
    expect(page.locator(".distlock-badge")).to_have_text("on_commit failed")
    assert_tables_fit(page)

    for control, key in [
        (page.locator(".action-select"), "Space"),
        (page.locator("select[name=action]"), "C"),
        (page.get_by_role("button", name="Run"), "Enter"),
        (page.get_by_role("button", name="Yes, clear the mark"), "Enter"),
    ]:
        control.wait_for()
        focus_with_tab_key(control)
        page.keyboard.press(key)

    expect(page.locator(MESSAGES)).to_contain_text(["no failure mark"])
    assert handle_webhook(KEY) is None
    page.get_by_role("link", name="History").click()
    expect(page.locator("#distlock-history")).to_contain_text("Cleared the on_commit failure mark")


def test_outbox_fits_narrow_viewport(admin_page, live_server):
    OutboxMessage.objects.create(
        id="1",
        destination="celery:warehouse.notifications",
        task_name="warehouse.notifications.tasks.send_order_confirmation",
        task_id=KEY,
        created_at=timezone.now(),
        due_at=0,
        attempts=12,
        last_error="OperationalError: Error 111 connecting to broker:6379. Connection refused.",
    )
    admin_page.goto(f"{live_server.url}/admin/distlock/outboxmessage/")
    assert_tables_fit(admin_page)
    expect(admin_page.locator(".field-error")).to_contain_text("Connection refused")
