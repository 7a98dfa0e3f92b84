"""Form submission in each browser, with and without JavaScript."""

import pytest
from django.contrib.sessions.models import Session

from shop import orders
from shop.models import Order
from tests.shop.browser.drivers import ChromiumDriver, run_firefox
from tests.shop.helpers import (
    add_to_cart,
    create_paid_order,
    create_reserved_order,
    get_balance,
    get_cart_contents,
    get_url,
    reload_instance,
)

pytestmark = pytest.mark.parametrize(
    ("browser_name", "has_javascript"),
    [
        pytest.param("chromium", False, id="chromium-noscript"),
        pytest.param("chromium", True, id="chromium-script", marks=pytest.mark.slow),
        pytest.param("firefox", False, id="firefox-noscript", marks=pytest.mark.slow),
        pytest.param("firefox", True, id="firefox-script", marks=pytest.mark.slow),
    ],
    scope="module",
)


@pytest.fixture(scope="module")
def firefox(servers, has_javascript, tmp_path_factory):
    profile_directory = tmp_path_factory.mktemp("firefox")
    with run_firefox(profile_directory, servers[0], has_javascript=has_javascript) as firefox:
        yield firefox


@pytest.fixture
def driver(request, cookies, browser, browser_name, has_javascript):
    if browser_name == "chromium":
        return ChromiumDriver(request.getfixturevalue("page"))
    firefox = request.getfixturevalue("firefox")
    firefox.goto(get_url("sign_in"))
    for name, value in cookies.items():
        firefox.send_command("AddCookie", cookie={"name": name, "value": value})
    return firefox


def resubmit_form(driver, path, button_name, inputs):
    driver.go_back_to(path)
    driver.submit_form(button_name, inputs)


def test_javascript_runs_only_if_enabled(driver, has_javascript):
    driver.goto("data:text/html,<p>off</p><script>document.body.innerText = 'on'</script>")
    assert (driver.get_text() == "on") == has_javascript


def test_purchase_after_back_is_new_only_if_changed_or_cancelled(driver, padlock):
    driver.goto(path := padlock.get_absolute_url())
    for quantity, expected_count in [("1", 1), ("1", 1), ("2", 2), ("2", 2)]:
        resubmit_form(driver, path, "Buy now", {"quantity": quantity})
        assert Order.objects.count() == expected_count
    assert "already placed" in driver.get_text()

    orders.cancel_order(Order.objects.latest("pk"))
    for _ in range(2):
        resubmit_form(driver, path, "Buy now", {"quantity": "2"})
        assert (Order.objects.count(), reload_instance(padlock).stock) == (3, 2)


def test_cart_addition_after_back_is_new_only_if_line_was_edited(driver, alice, padlock):
    driver.goto(path := padlock.get_absolute_url())
    for button_name, inputs, expected_quantity in [
        ("Remove Padlock", {}, 2),
        ("Update", {f"{padlock.pk}-quantity": "1"}, 2),
        ("Remove Padlock", {}, 3),
    ]:
        for _ in range(2):
            resubmit_form(driver, path, "Add to cart", {"quantity": "2"})
            assert get_cart_contents(alice) == {"Padlock": expected_quantity}
        driver.submit_form(button_name, inputs)


@pytest.mark.parametrize(
    ("view", "button_name", "inputs", "sign"),
    [
        ("top_up", "Top up", {}, 1),
        pytest.param("transfer", "Send money", {"recipient": "bob"}, -1, marks=pytest.mark.slow),
    ],
    ids=["top_up", "transfer"],
)
def test_wallet_form_resubmission_is_deduplicated_unless_values_change(
    driver, alice, bob, view, button_name, inputs, sign
):
    driver.goto(path := get_url(view))
    for amount, expected_total in [("5", 5), ("5", 5), ("6", 11), ("6", 11)]:
        resubmit_form(driver, path, button_name, inputs | {"amount": amount})
        assert get_balance(alice) == f"{100 + sign * expected_total}.00"

    # A new navigation renders a new `key`, so the same values take effect.
    driver.goto(path)
    driver.submit_form(button_name, inputs | {"amount": "5"})
    assert get_balance(alice) == f"{100 + sign * 16}.00"


@pytest.mark.slow
def test_admin_form_after_back_adds_stock_once(driver, padlock):
    driver.goto(path := f"/admin/shop/product/{padlock.pk}/change/")
    for _ in range(2):
        resubmit_form(driver, path, "Save and add another", {"add_stock": "100"})
    assert "already sent" in driver.get_text()
    assert reload_instance(padlock).stock == 105


def test_checkout_reserves_only_displayed_total(driver, alice, padlock):
    add_to_cart(alice, padlock)
    driver.goto(get_url("cart"))
    name = f"{padlock.pk}-quantity"
    driver.submit_form("Wallet", {name: "4"})
    driver.go_back_to(get_url("cart"))
    assert driver.evaluate("document.querySelector('[type=number]').value") == "1"

    driver.submit_form("Check out", {name: "4"})
    assert "Your cart has changed" in driver.get_text()
    assert "$40.40" in driver.get_text()
    assert not Order.objects.exists()
    driver.submit_form("Check out")
    assert "Pay $40.40" in driver.get_text()


def test_confirmation_page_requires_eligible_status(driver, alice, padlock):
    for view, order, expected_message in [
        ("confirm_cancel", create_paid_order(alice, padlock), "cannot be cancelled"),
        ("confirm_refund", create_reserved_order(alice, padlock), "cannot be refunded"),
    ]:
        driver.goto(get_url(view, order.pk))
        assert expected_message in driver.get_text()
        assert "Yes," not in driver.get_text()


def test_expired_session_is_explained_and_returns_to_form(driver, padlock):
    driver.goto(padlock.get_absolute_url())
    Session.objects.all().delete()
    driver.submit_form("Buy now")
    assert "Your session has ended, so nothing was done" in driver.get_text()
    driver.submit_form("Sign in", {"username": "alice", "password": "secret"})
    assert "Buy now" in driver.get_text()
    assert not Order.objects.exists()


def test_remove_ignores_invalid_rows(driver, alice, padlock, bolt):
    for product in (padlock, bolt):
        add_to_cart(alice, product)
    driver.goto(get_url("cart"))
    driver.submit_form("Remove Bolt", {f"{padlock.pk}-quantity": "500"})
    assert get_cart_contents(alice) == {"Padlock": 1}


def test_python_number_literals_are_rejected(driver, alice):
    driver.goto(get_url("top_up"))
    for amount in ("1e3", "1_0"):
        driver.submit_form("Top up", {"amount": amount})
        assert get_balance(alice) == "100.00"
        assert "Enter an amount like" in driver.get_text()


@pytest.mark.slow
def test_form_that_displayed_a_message_acts_once_after_back(driver, padlock):
    driver.goto(padlock.get_absolute_url())
    driver.submit_form("Buy now", {"quantity": "6"})
    assert "only 5 left" in driver.get_text()
    path = driver.evaluate("location.pathname + location.search")
    for _ in range(2):
        resubmit_form(driver, path, "Buy now", {"quantity": "1"})
    assert Order.objects.count() == 1
