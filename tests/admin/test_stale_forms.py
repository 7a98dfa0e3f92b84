"""A form rendered before a concurrent update must not overwrite that update."""

from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from html.parser import HTMLParser
from uuid import uuid4

import pytest
from django import forms
from django.contrib import admin

from tests.admin.pages import get_messages, get_text
from tests.admin.urls import ItemAdmin, SpecimenAdmin
from tests.testapp.models import Coupon, Item, Specimen

pytestmark = pytest.mark.django_db


class FormParser(HTMLParser):
    """Collects the data that a browser would post."""

    def __init__(self, response):
        super().__init__()
        self.values, self._select, self._textarea = {}, None, None
        self.feed(response.text)

    def handle_starttag(self, tag, attributes):
        attributes = dict(attributes)
        name, kind = attributes.get("name"), attributes.get("type")
        if tag == "select":
            self._select = name
        elif tag == "textarea":
            self._textarea = name
        elif tag == "option" and "selected" in attributes:
            self.values.setdefault(self._select, []).append(attributes["value"])
        elif tag == "input" and name and kind not in ("submit", "file") and name != "q":
            if kind != "checkbox":
                self.values[name] = attributes.get("value") or ""
            elif "checked" in attributes:
                self.values[name] = "on"

    def handle_data(self, data):
        if name := self._textarea:
            self.values[name], self._textarea = data[1:].replace("\n", "\r\n"), None


def create_values(number):
    return {
        "boolean": bool(number % 2),
        "char": f" name {number} ",
        "datetime": datetime(2027, 1, number, 12, 0, 0, 123, UTC),
        "decimal": Decimal(f"{number}.50"),
        "duration": timedelta(number, 5),
        "file": f"{number}.txt",
        "float": number / 3,
        "integer": number,
        "json": {"b": [number], "a": None},
        "text": f"line\n{number}\n",
        "time": time(number, 0, 0, 123),
        "uuid": uuid4(),
        "coupon_id": Coupon.objects.create().pk,
    }


@pytest.fixture
def specimen():
    specimen = Specimen.objects.create(**create_values(1))
    specimen.coupons.add(Coupon.objects.create(), Coupon.objects.create())
    return specimen


@pytest.fixture
def url(specimen):
    return f"/ops/testapp/specimen/{specimen.pk}/change/"


@pytest.mark.parametrize("has_concurrent_update", [False, True])
def test_unedited_fields_are_not_written(admin_client, specimen, url, has_concurrent_update):
    posted = FormParser(admin_client.get(url)).values
    if has_concurrent_update:
        Specimen.objects.update(**create_values(2))
        specimen.coupons.set([Coupon.objects.create()])
    names = [*create_values(1), "coupons"]
    expected = list(Specimen.objects.values(*names))
    assert admin_client.post(url, posted | {"slug": "edited"}).status_code == 302
    assert list(Specimen.objects.values(*names)) == expected
    assert Specimen.objects.get().slug == "edited"


@pytest.mark.parametrize("submitted", [2, 50])
def test_edited_stale_field_returns_409(admin_client, url, submitted):
    posted = FormParser(admin_client.get(url)).values
    Specimen.objects.update(integer=2, float=7)
    response = admin_client.post(url, posted | {"integer": submitted, "slug": "edited"})
    assert response.status_code == 409
    assert "This has changed to “2” since you opened the page" in get_text(response)
    assert Specimen.objects.values_list("integer", "slug").get() == (2, "")

    assert admin_client.post(url, FormParser(response).values).status_code == 302
    assert Specimen.objects.values_list("integer", "slug", "float").get() == (
        submitted,
        "edited",
        7,
    )


def test_resubmission_is_not_a_conflict(admin_client, url):
    posted = FormParser(admin_client.get(url)).values | {"integer": 50}
    assert [admin_client.post(url, posted).status_code for _ in range(2)] == [302, 302]
    assert get_messages(admin_client.get(url)).count("changed successfully") == 1


def test_page_does_not_conflict_with_its_own_earlier_save(admin_client, url):
    posted = FormParser(admin_client.get(url)).values
    for value in (50, 60, 1):  # 1 is the rendered value
        assert admin_client.post(url, posted | {"integer": value}).status_code == 302
        assert Specimen.objects.get().integer == value
    Specimen.objects.update(integer=2)
    assert admin_client.post(url, posted | {"integer": 70}).status_code == 409


def test_password_is_absent_from_token_and_error_message(admin_client, url, monkeypatch):
    class PasswordForm(forms.ModelForm):
        slug = forms.CharField(widget=forms.PasswordInput)

    monkeypatch.setattr(SpecimenAdmin, "form", PasswordForm)
    Specimen.objects.update(slug="first-secret")
    page = admin_client.get(url)
    Specimen.objects.update(slug="second-secret")
    response = admin_client.post(url, FormParser(page).values | {"slug": "third"})
    assert response.status_code == 409 and "-secret" not in page.text + response.text


def test_list_editable_skips_unedited_row_and_reports_conflict(admin_client, monkeypatch):
    monkeypatch.setattr(Item, "lock_check_stale", True)
    url = "/ops/testapp/item/"
    second, first = Item.objects.create(stock=10), Item.objects.create(stock=10)
    posted = FormParser(admin_client.get(url)).values | {"_save": "Save"}
    Item.objects.filter(pk=second.pk).update(stock=9)
    assert admin_client.post(url, posted | {"form-0-stock": 20}).status_code == 302
    assert dict(Item.objects.values_list("pk", "stock")) == {first.pk: 20, second.pk: 9}

    response = admin_client.post(url, posted | {"form-1-stock": 30})
    assert response.status_code == 409 and "changed to “9”" in get_text(response)
    assert "pid " not in get_text(response)  # the request's own hold
    assert Item.objects.get(pk=second.pk).stock == 9


def test_inline_preserves_unedited_field(admin_client, monkeypatch):
    class CouponInline(admin.TabularInline):
        model, extra = Coupon, 0

    monkeypatch.setattr(ItemAdmin, "inlines", [CouponInline])
    coupon = Coupon.objects.create(item=Item.objects.create(), notes=["old"])
    url = f"/ops/testapp/item/{coupon.item_id}/change/"
    posted = FormParser(admin_client.get(url)).values
    Coupon.objects.update(spent=1)
    assert admin_client.post(url, posted | {"coupons-0-notes": '["new"]'}).status_code == 302
    assert Coupon.objects.values_list("spent", "notes").get() == (1, ["new"])


def test_stale_instance_error_in_save_model_returns_409(admin_client, url, monkeypatch):
    def save_model(self, request, obj, form, change):
        Specimen.objects.update(integer=2)
        obj.save()

    monkeypatch.setattr(SpecimenAdmin, "save_model", save_model)
    response = admin_client.post(url, FormParser(admin_client.get(url)).values | {"integer": 50})
    assert response.status_code == 409 and "Nothing was changed" in get_text(response)
    assert (FormParser(response).values["integer"], Specimen.objects.get().integer) == ("50", 1)
