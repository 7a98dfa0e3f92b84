"""The admin in Chromium, with holders and waiters in subprocesses."""

import pytest
from playwright.sync_api import expect

from distlock import LockLost
from scripts.lib.waiting import wait_until
from tests.admin.browser_helpers import refresh_until_visible
from tests.admin.holders import TIMEOUT, hold_lock, hold_until_lost
from tests.admin.pages import LIST
from tests.support.locks import get_queue_length

NAME = "reports/../<b>nightly</b> *\x1b"


@pytest.mark.timeout(TIMEOUT)
def test_release_and_auto_refresh_update_the_page(admin_page, live_server, spawn, acquire_lock):
    page = admin_page
    holder = spawn(hold_until_lost, NAME)
    holder.receive()
    waiter = spawn(hold_lock, NAME)
    wait_until(lambda: get_queue_length(NAME))
    acquire_lock(*(f"other:{i}" for i in range(30)))

    page.goto(f"{live_server.url}/admin/")
    page.get_by_role("link", name="Locks", exact=True).click()
    page.fill("#searchbar", "NIGHTLY</b>")
    page.press("#searchbar", "Enter")
    page.wait_for_url("**/?q=*")
    expect(page.locator("#result_list tbody tr")).to_have_count(1)
    page.get_by_role("link", name="<b>nightly</b>").click()
    expect(page.locator("#distlock-holders")).to_contain_text(f"pid {holder.pid} ")
    expect(page.locator("#distlock-queue")).to_contain_text(f"pid {waiter.pid} ")
    page.get_by_role("link", name="Release").click()
    page.get_by_role("button", name="Yes, release it").click()

    fence = waiter.receive()
    with pytest.raises(LockLost, match="an operator released it"):
        holder.result()
    refresh_until_visible(page.locator("#distlock-holders", has_text=str(fence)))

    # A refresh preserves the search input, the focus and the scroll position.
    page.goto(f"{live_server.url}{LIST}?o=0")
    page.fill("#searchbar", "half-typed")
    link = page.get_by_role("link", name="other:29")
    link.focus()
    page.evaluate("scrollTo(0, 300)")
    acquire_lock("zebra")
    refresh_until_visible(page.get_by_role("link", name="zebra"))
    expect(link).to_be_focused()
    assert page.input_value("#searchbar") == "half-typed"
    assert page.evaluate("scrollY") == 300

    page.context.clear_cookies()
    refresh_until_visible(page.get_by_text("this page is out of date"))
    expect(link).to_be_visible()
