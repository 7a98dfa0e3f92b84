"""Browser tests: double clicks, back navigation, stale tabs, narrow viewports, Redis outages."""

from contextlib import contextmanager
from decimal import Decimal
from uuid import uuid4

import pytest
from django.contrib.sessions.models import Session
from playwright.sync_api import expect

from scripts.lib.waiting import wait_until
from shop import stock, wallets
from shop.models import Order, Product
from tests.shop.helpers import (
    add_to_cart,
    create_paid_order,
    create_reserved_order,
    get_balance,
    get_url,
    reload_instance,
)
from tests.support.locks import get_queue_length, hold_in_thread


def find_control(page, name):
    return page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name)).last


def activate_control(page, name):
    with page.expect_event("load"):
        find_control(page, name).press("Enter")


def submit_inputs(page, button_name, inputs):
    """Fill `inputs`, which maps labels to text, and activate `button_name`."""
    for label, text in inputs.items():
        page.get_by_label(label).fill(text)
    activate_control(page, button_name)


def expect_text(page, text):
    expect(page.get_by_text(text).first).to_be_visible(timeout=20_000)


def click_across_navigation(page, name):
    """Click the control, then the same coordinates on the next page. Return what that hit."""
    find_control(page, name).hover()
    with page.expect_event("load"):
        page.mouse.down()
        page.mouse.up()
    # Record the second click's target, and cancel its action so that no navigation is pending.
    page.evaluate(RECORD_CLICK_SCRIPT)
    page.mouse.down()
    page.mouse.up()
    return page.evaluate("window.activatedControl")


RECORD_CLICK_SCRIPT = """addEventListener("click", (event) => {
    const control = event.target.closest("a, button");
    if (!event.defaultPrevented) window.activatedControl = control?.innerText;
    event.preventDefault();
})"""


@pytest.mark.parametrize("width", [1280, pytest.param(360, marks=pytest.mark.slow)])
def test_next_page_has_no_control_under_submit_button(page, alice, padlock, bolt, width):
    """The layout alone stops the second click: clicks.js permits a click count of 1."""
    page.set_viewport_size({"width": width, "height": 740})
    for product in (padlock, bolt, Product.objects.create(name="Chain", price=1, stock=1)):
        add_to_cart(alice, product)
    page.goto(get_url("cart"))
    for name in ("Remove Padlock", "Remove Bolt", "Check out", "Pay"):
        assert click_across_navigation(page, name) is None, name
        page.reload()
    assert get_balance(alice) == "99.00"
    page.goto(padlock.get_absolute_url())
    assert click_across_navigation(page, "Buy now") is None


def test_only_second_click_of_double_click_is_ignored_after_load(page, padlock):
    page.goto(padlock.get_absolute_url())
    page.evaluate(RECORD_CLICK_SCRIPT)
    box = find_control(page, "Buy now").bounding_box()
    page.evaluate("document.getAnimations().forEach(a => { a.currentTime = 0; a.pause() })")
    page.mouse.move(box["x"] + 10, box["y"] + 10)
    for click_count, expected_control in [(2, None), (1, "Buy now")]:
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        assert page.evaluate("window.activatedControl") == expected_control


def test_refund_and_cancel_require_confirmation(page, alice, padlock):
    for order, button_name, expected_status in [
        (create_paid_order(alice, padlock), "Refund", "refunded"),
        (create_reserved_order(alice, padlock), "Cancel order", "cancelled"),
    ]:
        page.goto(order.get_absolute_url())
        activate_control(page, button_name)
        assert reload_instance(order).status == order.status
        activate_control(page, "Yes")
        assert reload_instance(order).status == expected_status
    assert (get_balance(alice), reload_instance(padlock).stock) == ("100.00", 5)


def test_key_is_restored_after_cache_entry_is_replaced(page, alice):
    page.goto(get_url("top_up"))
    submit_inputs(page, "Top up", {"Amount": "5"})
    page.context.new_page().goto(get_url("top_up"))
    page.go_back()
    submit_inputs(page, "Top up", {"Amount": "5"})
    expect_text(page, "already sent")
    assert get_balance(alice) == "105.00"


def test_live_page_explains_expired_session(page, alice, padlock):
    page.goto(create_reserved_order(alice, padlock).get_absolute_url())
    Session.objects.all().delete()
    expect_text(page, "Your session has ended")


def test_forbidden_admin_url_renders_admin_page(page, alice):
    alice.is_superuser = False
    alice.save()
    assert page.goto("/admin/shop/product/").status == 403
    expect_text(page, "Django administration")
    expect_text(page, "do not have permission to open")
    expect(page.get_by_text("See the products")).to_have_count(0)


@pytest.mark.parametrize("has_javascript", [False])  # distlock's script ignores a second click
def test_double_click_on_admin_save_adds_stock_once(page, padlock):
    """The held product lock delays the first response until after the second click."""
    page.goto(f"/admin/shop/product/{padlock.pk}/change/")
    page.get_by_label("Add stock").fill("100")
    page.get_by_role("button", name="Save", exact=True).hover()
    with page.expect_event("load"), hold_in_thread(padlock):
        for _ in range(2):
            page.mouse.down()
            page.mouse.up()
            wait_until(lambda: get_queue_length(padlock.lock_name))
    expect_text(page, "successfully")
    assert reload_instance(padlock).stock == 105


@pytest.mark.postgres
def test_purchase_requires_displayed_price_and_cart_lines(page, alice, padlock, bolt):
    page.goto(padlock.get_absolute_url())
    Product.objects.filter(pk=padlock.pk).update(price=20)
    activate_control(page, "Buy now")
    expect_text(page, "changed from $10.10 to $20.00")

    add_to_cart(alice, padlock)
    page.goto(get_url("cart"))
    page.get_by_label("Quantity of Padlock").fill("2")
    page.keyboard.press("Enter")
    expect_text(page, "$40.00")
    add_to_cart(alice, bolt)
    activate_control(page, "Check out")
    expect_text(page, "Your cart has changed")
    assert not Order.objects.exists()

    page.get_by_label("Quantity of Padlock").fill("3")
    activate_control(page, "Update")
    activate_control(page, "Check out")
    activate_control(page, "Pay $60.20")
    assert (Order.objects.get().status, get_balance(alice)) == ("paid", "39.80")


def test_live_updates_preserve_focus_and_are_announced(page, alice, bob, padlock):
    page.goto(padlock.get_absolute_url())
    find_control(page, "Buy now").focus()
    create_reserved_order(bob, padlock, 5)
    expect(page.get_by_role("status")).to_have_text("Padlock: Sold out.", timeout=20_000)
    expect(page.locator("main button:enabled")).to_have_count(0)
    expect(page.locator("#buttons")).to_be_focused()

    stock.add_stock(padlock, 1)
    order = create_paid_order(alice, padlock)
    page.goto(order.get_absolute_url())
    find_control(page, "Refund").focus()
    Order.objects.filter(pk=order.pk).update(status="fulfilled")
    expect(page.get_by_role("status")).to_have_text(f"{order}: Fulfilled.", timeout=20_000)
    expect(find_control(page, "Refund")).to_be_focused()


def test_pages_do_not_overflow_mobile_viewport(page, alice, create_customer, tmp_path):
    """Screenshots are saved to `tmp_path`."""
    alice.username = "alexandra.wolfeschlegelsteinhausenbergerdorff" * 3
    alice.save()
    product = Product.objects.create(name="Safe" * 10, price=Decimal("123456.78"), stock=200)
    order = create_reserved_order(alice, product, 99)
    add_to_cart(alice, product, 99)
    wallets.top_up_wallet(alice, Decimal(10_000), uuid4())
    wallets.transfer_funds(alice, create_customer("b" * 150), Decimal("1302.40"), uuid4())
    pages = {view: get_url(view) for view in ("products", "cart", "orders", "wallet")}
    pages |= {"order": get_url("order", order.pk), "product": get_url("product", product.pk)}
    page.set_viewport_size({"width": 360, "height": 740})
    for name, page_url in pages.items():
        page.goto(page_url)
        page.screenshot(path=tmp_path / f"{name}.png", full_page=True, animations="disabled")
        assert page.evaluate(FIND_OVERFLOW_SCRIPT) == [], name


FIND_OVERFLOW_SCRIPT = """[...document.querySelectorAll("header *, main *:not(thead, thead *)")]
    .filter(element => element.getBoundingClientRect().right > innerWidth
        || element.matches(".card, .money") && element.scrollWidth > element.clientWidth)
    .map(element => element.outerHTML.slice(0, 80))"""


def test_stale_csrf_token_renders_error_page(page, alice):
    page.goto(get_url("top_up"))
    other_tab = page.context.new_page()
    other_tab.goto(get_url("sign_in"))
    other_tab.get_by_label("Username").fill("alice")
    other_tab.get_by_label("Password").fill("secret")
    activate_control(other_tab, "Sign in")
    page.get_by_label("Amount").fill("5")
    activate_control(page, "Top up")
    expect_text(page, "out of date")
    activate_control(page, "Return to the page")
    expect(page.get_by_label("Amount")).to_be_visible()
    assert get_balance(alice) == "100.00"


@contextmanager
def simulate_outage(redis):
    """Stop `redis` for the duration of the block, and restart it with its data restored."""
    with redis.create_client() as client:
        client.save()
    redis.stop()
    try:
        yield
    finally:
        redis.start()


def test_purchase_can_be_retried_after_redis_outage(page, redis, padlock):
    with simulate_outage(redis):
        page.goto(padlock.get_absolute_url())
        page.get_by_label("Quantity").fill("2")
        activate_control(page, "Buy now")
        expect_text(page, "The shop is unavailable")

    def retry_purchase():
        activate_control(page, "Try again")
        return "/orders/" in page.url

    wait_until(retry_purchase)
    assert reload_instance(padlock).stock == 3


def test_logout_during_redis_outage_invalidates_session(page, redis):
    page.goto(get_url("wallet"))
    session_cookies = page.context.cookies()
    with simulate_outage(redis):
        activate_control(page, "Sign out")
    page.context.add_cookies(session_cookies)
    page.goto(get_url("wallet"))
    assert get_url("sign_in") in page.url
