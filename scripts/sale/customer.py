"""An HTTP client that simulates an authenticated customer."""

import re
import secrets
import time
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit
from uuid import uuid4

from django.urls import reverse

from scripts.lib.ports import HOST
from shop.models import Product

MAX_ATTEMPTS = 10


class UnexpectedResponseError(Exception):
    pass


class Customer:
    def __init__(self, port: int, session_key: str) -> None:
        self._port = port
        token = secrets.token_hex(16)
        self._headers = {
            "Content-Type": "application/x-www-form-urlencoded",
            "Cookie": f"sessionid={session_key}; csrftoken={token}",
            "X-CSRFToken": token,
        }

    def buy_product(self, product: Product) -> int | None:
        """Return the new order's ID, or None if `product` is sold out."""
        redirect_path = self.post_form(
            "buy", product.pk, quantity=1, price=product.price, key=uuid4()
        )
        if redirect_path == reverse("shop:product", args=[product.pk]):
            return None
        if match := re.fullmatch(r"/orders/(\d+)/", redirect_path):
            return int(match[1])
        raise UnexpectedResponseError(
            f"The purchase redirected to the unexpected path {redirect_path}"
        )

    def post_form(self, view_name: str, *arguments: int, **fields: object) -> str:
        """POST `fields` to `view_name`, retrying on 409, and return the redirect's path."""
        path = reverse(f"shop:{view_name}", args=arguments)
        for _ in range(MAX_ATTEMPTS):
            with closing(HTTPConnection(HOST, self._port, timeout=60)) as connection:
                connection.request("POST", path, urlencode(fields), self._headers)
                response = connection.getresponse()
                response.read()
            if response.status == HTTPStatus.FOUND:
                return urlsplit(response.headers["Location"]).path
            if response.status != HTTPStatus.CONFLICT:
                break
            time.sleep(int(response.headers["Retry-After"]))
        raise UnexpectedResponseError(f"POST {path} returned status {response.status}")
