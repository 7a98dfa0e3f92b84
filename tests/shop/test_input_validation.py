import pytest

from shop.models import Order, Product
from tests.shop.helpers import add_to_cart, get_balance, get_url, reload_instance, submit_form


@pytest.mark.parametrize(
    "raw_value",
    [" 12.5 ", "+12.50", "$12.50", "$ 12.5", "12.50$", "١٢.٥", "＄１２.５０"],  # noqa: RUF001
)
def test_valid_amount_formats_are_accepted(client, alice, raw_value):
    submit_form(client, "top_up", amount=raw_value)
    assert get_balance(alice) == "112.50"


def test_thousands_separators_are_accepted(client, alice):
    submit_form(client, "top_up", amount="1,000")
    assert "$3,100.50" in submit_form(client, "top_up", amount="$2,000.50").text


def test_invalid_amounts_are_rejected_with_reason(client, alice):
    for raw_value, expected_error in {
        "12,50": "a point for cents",
        "0,500": "a point for cents",
        "1,0000": "a point for cents",
        "1.000,50": "a point for cents",
        "1.000": "2 decimal places",
        "€5": "Enter an amount",
        "$": "required",
        "NaN": "Enter an amount",
        "Infinity": "Enter an amount",
        "0": "greater than or equal to 0.01",
        "-5": "greater than or equal to 0.01",
        "1.005": "2 decimal places",
        "1e3": "Enter an amount",
        "1_0": "Enter an amount",
        "10000.01": "less than or equal to 10000",
        "": "required",
    }.items():
        page = submit_form(client, "top_up", amount=raw_value)
        assert expected_error in page.text
        assert page.context["form"]["amount"].value() == raw_value
    assert get_balance(alice) == "100.00"


def test_quantity_must_be_integer_in_range(client, padlock):
    for raw_value in ["", "0", "-1", "1.5", "two", "1_0", "100", "9" * 5000, "1\0"]:
        for view in ("buy", "add_to_cart"):
            assert (
                "a quantity from 1 to 99"
                in submit_form(client, view, padlock.pk, quantity=raw_value).text
            )
    for raw_value in [" 1 ", "1.0", "٢"]:
        submit_form(client, "buy", padlock.pk, quantity=raw_value)
    assert reload_instance(padlock).stock == 1


def test_invalid_hidden_fields_report_stale_form(client, padlock):
    assert "out of date" in submit_form(client, "buy", padlock.pk, quantity=1, key="x").text
    for price in ["", "x", "NaN"]:
        assert "out of date" in submit_form(client, "buy", padlock.pk, quantity=1, price=price).text
    assert not Order.objects.exists()


def test_recipient_username_is_normalized(client, bob):
    for raw_value in ["bob", " Bob ", "ｂｏｂ"]:  # noqa: RUF001
        submit_form(client, "transfer", recipient=raw_value, amount="1")
    assert get_balance(bob) == "103.00"


def test_invalid_recipients_are_rejected_with_reason(client, alice, create_customer):
    create_customer("Sam"), create_customer("SAM")
    for raw_value, expected_error in {
        "nobody": "No customer is called",
        "sam": "No customer is called exactly",
        "<b>": "“&lt;b&gt;”",
        "a\0": "Null characters",
        "ALICE": "to yourself",
    }.items():
        assert (
            expected_error in submit_form(client, "transfer", recipient=raw_value, amount="1").text
        )
    assert get_balance(alice) == "100.00"


def test_nonexistent_product_is_rejected(client):
    for pk in (404, 10**30):
        assert client.get(get_url("product", pk)).status_code == 404
        assert submit_form(client, "buy", pk, quantity=1, price=1).status_code == 404
        assert submit_form(client, "add_to_cart", pk, quantity=1).status_code == 404
        assert "out of date" in submit_form(client, "update_cart", **{f"{pk}-product": pk}).text


def test_invalid_removed_parameter_is_ignored(client, alice, padlock):
    add_to_cart(alice, padlock)
    for raw_value in ["x", "", "404", "9" * 30, "\0", padlock.pk]:
        assert len(client.get(get_url("cart"), {"removed": raw_value}).context["rows"]) == 1


def test_product_name_and_description_are_html_escaped(client):
    product = Product.objects.create(name="<i>", description="<i>", price=1, stock=1)
    pages = [submit_form(client, "buy", product.pk, quantity=1) for _ in range(2)]
    for page in [*pages, client.get(get_url("products")), client.get(get_url("orders"))]:
        assert "&lt;i&gt;" in page.text
        assert "<i>" not in page.text
