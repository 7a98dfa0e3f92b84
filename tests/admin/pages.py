"""Extracts text, table rows and links from admin responses."""

import re
from html import unescape

from django.utils.html import strip_tags

LIST = "/admin/distlock/lock/"
HISTORY = f"{LIST}history/"


def get_text(html):
    html = html if isinstance(html, str) else html.text
    return " ".join(
        unescape(strip_tags(re.sub(r"<(?=td|span class=\"distlock-n)", " <", html))).split()
    )


def get_messages(response):
    """Return the `django.contrib.messages` of `response`, as one string."""
    return " ".join(map(str, response.context["messages"]))


def get_rows(response, table="result_list"):
    """Return the inner HTML of each body row of `table`."""
    match = re.search(rf'id="{table}".*?<tbody>(.*?)</tbody>', response.text, re.DOTALL)
    return re.findall(r"<tr>(.*?)</tr>", match[1], re.DOTALL) if match else []


def get_links(html):
    """Return a mapping from link text to URL."""
    html = html if isinstance(html, str) else html.text
    anchors = re.findall(r'<a [^>]*?href="([^"]*)"[^>]*>(.*?)</a>', html, re.DOTALL)
    return {get_text(label): unescape(url) for url, label in anchors}


def get_listed_names(client, **query):
    return [next(iter(get_links(row))) for row in get_rows(client.get(LIST, query))]


def open_first_row(client, url=LIST, **query):
    page = client.get(url, query)
    assert get_rows(page), get_text(page)
    [link_url] = get_links(get_rows(page)[0]).values()
    return client.get(link_url)
