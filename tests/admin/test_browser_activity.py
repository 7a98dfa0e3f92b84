"""The Activity pages in Chromium, under a strict Content-Security-Policy."""

import re

from django.core.management import call_command
from playwright.sync_api import expect

from distlock import distributed_lock
from distlock.testing import unavailable
from tests.activity.records import flush_counters, record_calls, reset_activity
from tests.admin.browser_helpers import refresh_until_visible
from tests.admin.test_activity import ACTIVITY, XSS_NAME, record_sample_activity
from tests.testapp.models import Item


def compute_luminance(colour):
    channels = [int(part) / 255 for part in re.findall(r"\d+", colour)[:3]]
    return sum(weight * c**2.2 for weight, c in zip((0.21, 0.72, 0.07), channels, strict=True))


def compute_contrast(page, selector):
    fill = page.locator(selector).first.evaluate("shape => getComputedStyle(shape).fill")
    background = page.evaluate("getComputedStyle(document.body).backgroundColor")
    darker, lighter = sorted(map(compute_luminance, (fill, background)))
    return (lighter + 0.05) / (darker + 0.05)


def assert_readable_on_mobile(page):
    page.set_viewport_size({"width": 390, "height": 800})
    elements = page.locator(".distlock-activity :is(td, text, svg)")
    assert (
        elements.evaluate_all("all => all.filter(e => e.getBoundingClientRect().right > 390)") == []
    )
    assert page.locator(".distlock-graph text").first.bounding_box()["height"] >= 12
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        assert compute_contrast(page, ".distlock-graph path.distlock-strong") > 3
        assert compute_contrast(page, ".distlock-graph text") > 4.5


def test_activity_shows_most_contended_pattern_on_mobile(admin_page, live_server, lock_redis):
    page = admin_page
    reset_activity(lock_redis)
    record_sample_activity()
    record_calls([(XSS_NAME * 5, XSS_NAME * 5, "x" * 200, 1.5, 1)])

    page.goto(f"{live_server.url}/admin/")
    page.get_by_role("link", name="Locks", exact=True).click()
    page.get_by_role("link", name="Activity").click()
    top_row = page.locator("#distlock-patterns tbody tr").first
    expect(top_row).to_contain_text("shop.checkout waited 5.7 s")
    expect(page.locator("#distlock-incidents")).to_contain_text("Held by shop.export")
    expect(page.locator("#content img")).to_have_count(0)
    assert top_row.locator("path").bounding_box()["height"] > 15
    assert_readable_on_mobile(page)

    top_row.get_by_role("link", name="shop.product:{pk}").click()
    page.get_by_role("link", name="Last week").click()
    page.wait_for_url("**/?period=week&pattern=*")
    expect(page.get_by_role("img", name="Each wait, at most 5.7 s")).to_be_visible()
    expect(page.locator("#distlock-labels tbody tr").first).to_contain_text("shop.restock")
    assert_readable_on_mobile(page)


@distributed_lock(lambda pk: f"testapp.item:{pk}", using=None)
def restock_item(pk):
    pass


def test_command_and_callable_are_listed_under_the_model_pattern(
    admin_page, live_server, lock_redis
):
    page, item = admin_page, Item.objects.create()
    reset_activity(lock_redis)
    with item.locked():
        pass
    restock_item(item.pk)
    call_command("distlock", "run", item.lock_name, "--", "sleep", "0.5")
    flush_counters()

    page.goto(f"{live_server.url}{ACTIVITY}")
    expect(page.locator("#distlock-patterns tbody tr")).to_have_count(1, timeout=1000)
    page.get_by_role("link", name="testapp.item:{pk}").click()
    holders = page.locator("#distlock-labels tbody tr")
    expect(holders.first).to_contain_text("distlock run: sleep")
    expect(holders.filter(has_text="restock_item")).to_have_count(1)


def test_activity_recovers_after_outage(admin_page, live_server, lock_redis):
    page = admin_page
    reset_activity(lock_redis)
    record_sample_activity()
    with unavailable():
        page.goto(f"{live_server.url}{ACTIVITY}")
    expect(page.get_by_text("Activity cannot be shown")).to_be_visible()

    refresh_until_visible(page.locator("#distlock-patterns"))
