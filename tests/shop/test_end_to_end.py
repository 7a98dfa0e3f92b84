from playwright.sync_api import expect

from scripts.sale import seed, site
from shop.models import Parcel
from tests.shop.helpers import create_reserved_order, get_balance


def test_order_is_placed_paid_and_fulfilled_in_browser(alice, bob, site_env, page, tmp_path):
    """Run against gunicorn and Celery. Screenshots are saved to `tmp_path`."""
    padlock = seed.create_sale_product(stock=3)
    seed.create_other_products(stock=5)
    requests, failures = [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("response", lambda response: response.status < 400 or failures.append(response.url))
    page.on("pageerror", lambda error: failures.append(error))

    def expect_text(text, name):
        expect(page.get_by_text(text).first).to_be_visible(timeout=30_000)
        page.screenshot(path=tmp_path / f"{name}.png")

    def click_control(name):
        page.get_by_role("button", name=name).or_(page.get_by_role("link", name=name)).first.click()

    with site.run_site(site_env) as shop:
        page.goto(shop.url)
        expect_text("3 in stock", "products")
        click_control("Brass padlock")
        click_control("Sign in to buy")
        page.get_by_label("Username").fill("alice")
        page.get_by_label("Password").fill("secret")
        page.keyboard.press("Enter")

        # Another customer's purchase updates the stock without a reload, and preserves the input.
        page.get_by_label("Quantity").fill("2")
        create_reserved_order(bob, padlock)
        expect_text("2 in stock", "product")
        click_control("Buy now")
        expect_text("Reserved for you", "reserved")
        click_control("Pay $49.80")
        expect_text("Fulfilled", "fulfilled")
        expect(page.get_by_text(str(Parcel.objects.get()))).to_be_visible()

        click_control("Products")
        click_control("Door bolt")
        click_control("Add to cart")
        expect_text("Nothing is reserved", "cart")
        click_control("Remove")
        expect_text("Your cart is empty", "empty-cart")
        click_control("Wallet")
        expect_text("$50.20", "wallet")
        page.close()

    assert get_balance(alice) == "50.20"
    assert failures == []
    assert all(request.startswith(shop.url) for request in requests)
