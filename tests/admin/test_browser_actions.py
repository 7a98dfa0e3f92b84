"""Double clicks and Redis outages, in Chromium."""

import re

from django.contrib.admin.models import LogEntry
from playwright.sync_api import expect

from scripts.lib.servers import RedisServer
from tests.admin.browser_helpers import MESSAGES, double_click, refresh_until, refresh_until_visible
from tests.admin.pages import LIST
from tests.admin.urls import ItemAdmin, save_and_lock
from tests.support.locks import find_lock
from tests.testapp.models import Item, Specimen


def test_double_click_submits_release_once(admin_page, live_server, acquire_lock, in_thread):
    page = admin_page
    held = acquire_lock("a")
    successor = in_thread(acquire_lock, "a", wait=60)
    page.goto(f"{live_server.url}{LIST}a/release/{held.fence}/")

    posts = double_click(page.get_by_role("button", name="Yes, release it"))

    expect(page.locator(MESSAGES)).to_contain_text([f"Released the hold with fence {held.fence}"])
    assert len(posts) == page.locator(MESSAGES).count() == LogEntry.objects.count() == 1
    assert find_lock("a").holders[0].fence == successor.result(30).fence


def test_double_click_on_save_or_delete_shows_one_success_message(admin_page, live_server):
    page = admin_page
    page.goto(f"{live_server.url}/ops/testapp/item/add/")
    assert len(double_click(page.get_by_role("button", name="Save", exact=True))) == 1
    expect(page.locator(MESSAGES)).to_contain_text(["was added successfully"])

    page.fill("#id_form-0-stock", "5")
    assert len(double_click(page.get_by_role("button", name="Save", exact=True))) == 1
    expect(page.locator(MESSAGES)).to_contain_text(["was changed successfully"])

    page.goto(f"{live_server.url}/ops/testapp/item/{Item.objects.get(stock=5).pk}/delete/")
    assert len(double_click(page.get_by_role("button", name="Yes, I"))) == 1
    expect(page.locator(MESSAGES)).to_contain_text(["was deleted successfully"])
    assert (page.locator(MESSAGES).count(), Item.objects.count()) == (1, 0)


def test_stale_form_is_saved_by_keyboard_on_mobile(admin_page, live_server):
    page, specimen = admin_page, Specimen.objects.create()
    page.set_viewport_size({"width": 390, "height": 844})
    page.goto(f"{live_server.url}/ops/testapp/specimen/{specimen.pk}/change/")
    Specimen.objects.update(text="x" * 300)
    page.fill("#id_text", "edited")
    page.press("#id_slug", "Enter")

    expect(page.locator("#id_text")).to_have_accessible_description(re.compile("has changed to"))
    error_box = page.locator(".field-text .errorlist li")
    assert error_box.evaluate("error => error.scrollWidth <= error.clientWidth")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    page.press("#id_slug", "Enter")
    expect(page.locator(MESSAGES)).to_contain_text(["was changed successfully"])
    assert Specimen.objects.get().text == "edited"


def test_back_and_save_again_shows_one_success_message(admin_page, live_server):
    page, specimen = admin_page, Specimen.objects.create()
    page.goto(f"{live_server.url}/ops/testapp/specimen/{specimen.pk}/change/")
    token = page.input_value("[name=shown-integer]")
    for value in (5, 6):
        # Chromium refetches a `no-store` page, so restore the token as a cached page has it.
        page.locator("[name=shown-integer]").evaluate(
            "(input, token) => input.value = token", token
        )
        page.fill("#id_integer", str(value))
        page.press("#id_integer", "Enter")
        expect(page.locator(MESSAGES)).to_contain_text(["was changed successfully"])
        assert Specimen.objects.get().integer == value
        page.go_back()


def test_release_page_reloads_after_outage(admin_page, live_server, acquire_lock, proxy):
    page = admin_page
    held = acquire_lock("a", lease=600)

    with proxy.drop_traffic():
        page.goto(f"{live_server.url}{LIST}a/release/{held.fence}/")
    expect(page.get_by_text("Redis is unavailable")).to_be_visible()

    refresh_until_visible(page.get_by_role("button", name="Yes, release it"))
    assert find_lock("a")


def test_pages_report_outage_and_recover_after_restart(
    admin_page, live_server, settings, monkeypatch
):
    page, refreshes = admin_page, []
    page.on("response", lambda r: "distlock-refresh" in r.request.headers and refreshes.append(r))
    monkeypatch.setattr(ItemAdmin, "save_model", save_and_lock)
    with RedisServer() as redis:
        settings.DISTLOCK = {"URL": redis.get_url(), "WAIT": 0}
        redis.stop()

        page.goto(f"{live_server.url}/ops/testapp/item/add/")
        page.fill("#id_stock", "77")
        page.get_by_role("button", name="Save", exact=True).click()
        expect(page.locator(".errorlist")).to_contain_text("the lock is unavailable")
        assert page.input_value("#id_stock") == "77"
        assert not Item.objects.exists()

        page.goto(f"{live_server.url}{LIST}a/release/1/")
        refresh_until(page, lambda: refreshes)
        expect(page.get_by_text("Redis is unavailable")).to_be_visible()
        redis.start()  # without persistence, so the hold no longer exists

        refresh_until_visible(page.get_by_text("Nobody holds this lock."))
        expect(page.locator(MESSAGES)).to_have_text(
            ["That hold has already ended. Nothing was released."]
        )
