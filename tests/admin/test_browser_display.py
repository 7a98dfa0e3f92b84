"""Search, responsive layout and pausing of the refresh, in Chromium."""

import os
import socket

from playwright.sync_api import expect

from distlock._holds.work_units import labels
from distlock.admin import _log
from scripts.lib.waiting import wait_until
from tests.admin.browser_helpers import assert_tables_fit, log_in, refresh_until_visible
from tests.admin.pages import LIST
from tests.support.locks import get_queue_length
from tests.testapp.models import Item

LONG_NAME = "report:" + "x" * 1200 + ":tail"
PROCESS = f"pid {os.getpid()} on {socket.gethostname()}"


def submit_search(page, query):
    page.fill("#searchbar", query)
    with page.expect_navigation():
        page.press("#searchbar", "Enter")


def test_cells_do_not_overflow_narrow_viewport(
    admin_page, live_server, acquire_lock, in_thread, admin_user
):
    page, name = admin_page, "shop.product:" + "7" * 80
    with labels.set(("", "warehouse.reconciliation.views.SynchronizeView")):
        held = acquire_lock(name)
    waiter = in_thread(acquire_lock, name, wait=60)
    wait_until(lambda: get_queue_length(name))
    _log.record_action(admin_user, name, "Released the hold with fence 1.")

    for path in ["", f"{name}/change/", f"{name}/release/{held.fence}/", "history/"]:
        page.goto(f"{live_server.url}{LIST}{path}")
        assert_tables_fit(page)

    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(f"{live_server.url}{LIST}")
    for cell in ("time_held", "queue"):
        expect(page.locator(f".field-{cell}")).to_be_in_viewport(ratio=1)
    page.get_by_role("link", name=name).click()
    expect(page.get_by_role("link", name="Release")).to_be_in_viewport(ratio=1)
    held.release()
    waiter.result(30)


def test_search_finds_holders_and_log_entries(
    admin_page, live_server, acquire_lock, admin_user, create_staff_client
):
    page, item = admin_page, Item.objects.create()
    acquire_lock(item)
    for fence in range(12):
        _log.record_action(admin_user, LONG_NAME, f"Released the hold with fence {fence}.")
    _log.record_action(admin_user, "another", "Released the hold with fence 99.")
    history = page.locator("#distlock-history tbody tr")

    page.goto(f"{live_server.url}{LIST}")
    submit_search(page, page.locator(".field-holder").inner_text())
    expect(page.locator(".field-name")).to_have_text([item.lock_name])

    submit_search(page, ":TAIL")
    page.get_by_role("link", name="Look for past releases").click()
    expect(history).to_have_count(12)
    history.first.get_by_role("link").click()
    expect(page.locator("#content h1")).to_have_text(LONG_NAME)
    expect(history).to_have_count(10)
    page.get_by_role("link", name="All 12 entries").click()
    expect(history).to_have_count(12)
    page.get_by_role("link", name="Show every lock").click()
    expect(history).to_have_count(13)

    for permissions, expected in [([], "Locked"), (["release_lock"], PROCESS)]:
        log_in(page, live_server, create_staff_client("view_item", *permissions))
        page.goto(f"{live_server.url}/ops/testapp/item/")
        expect(page.locator(".field-locked_by")).to_have_text(expected)
        expect(page.locator(".field-locked_by a")).to_have_count(len(permissions))


def test_paused_refresh_shows_status_and_persists_after_sorting(
    admin_page, live_server, acquire_lock
):
    page, refreshes = admin_page, []
    acquire_lock("b")
    acquire_lock("A")
    page.goto(f"{live_server.url}{LIST}")
    status, checkbox = page.locator("#distlock-refresh [role=status]"), page.get_by_role("checkbox")

    page.locator(".field-holder").first.select_text()
    expect(status).to_have_text("Paused where text is selected.")
    page.evaluate("getSelection().removeAllRanges()")
    expect(status).to_be_empty()

    checkbox.uncheck()
    expect(status).to_contain_text("Paused, and")
    with page.expect_navigation():
        page.locator(".column-name a").click()
    expect(page.locator(".field-name")).to_have_text(["A", "b"])
    expect(checkbox).not_to_be_checked()
    expect(status).to_contain_text("Paused, and")

    page.on("request", lambda r: "distlock-refresh" in r.headers and refreshes.append(r))
    page.clock.fast_forward(30_000)
    page.evaluate("fetch(location.href).then(() => {})")  # flushes any pending refresh request
    assert refreshes == []
    acquire_lock("zebra")
    checkbox.check()
    refresh_until_visible(page.get_by_role("link", name="zebra"))
    expect(status).to_be_empty()
