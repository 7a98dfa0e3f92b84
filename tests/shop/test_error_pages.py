from unittest.mock import Mock

import pytest
from django.db import OperationalError
from django.test import Client

from tests.shop.helpers import get_url

BROWSER_HEADERS = {"Accept": "text/html,*/*;q=0.8"}


@pytest.mark.parametrize(
    ("path", "status"), [("/nowhere/", 404), ("/orders/404/", 404), ("/cart/check-out/", 405)]
)
def test_html_request_gets_error_page_with_navigation(client, path, status):
    page = client.get(path, headers=BROWSER_HEADERS)
    assert page.status_code == status
    assert "See the products" in page.text
    assert "See the products" not in client.get(path).text


def test_error_page_links_only_to_same_host_referer(client):
    for referer, is_linked in {"http://testserver/cart/": True, "javascript:x()": False}.items():
        page = client.get("/nowhere/", headers=BROWSER_HEADERS | {"Referer": referer})
        assert (referer in page.text) == is_linked


@pytest.mark.parametrize("debug", [False, True])
def test_server_error_page_needs_no_database_and_keeps_debug_traceback(
    monkeypatch, settings, debug
):
    settings.DEBUG = debug
    failing_query = Mock(side_effect=OperationalError)
    monkeypatch.setattr("shop.catalogue.list_products", failing_query)
    if not debug:
        monkeypatch.setattr("django.contrib.auth.get_user", failing_query)
    page = Client(raise_request_exception=False).get(get_url("products"), headers=BROWSER_HEADERS)
    assert page.status_code == 500
    assert ("Traceback" if debug else "See the products") in page.text
