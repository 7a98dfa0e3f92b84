import pytest
from django.db import connections

from scripts.lib import programs
from tests.support.programs import find_or_skip

OFFLINE_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


def launch_chromium(playwright):
    path = find_or_skip(programs.find_chromium, "The browser")
    return playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)


@pytest.fixture
def browser(request, monkeypatch):
    """Headless Chromium. Function-scoped, because Playwright runs an event loop in this thread."""
    from playwright.sync_api import sync_playwright

    # Django uses separate connections while a thread's event loop is running. So set up the
    # database before the loop starts, and close the loop's connections before it stops.
    if {"live_server", "transactional_db"} & set(request.fixturenames):
        request.getfixturevalue("transactional_db")
    monkeypatch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "true")
    with sync_playwright() as playwright, launch_chromium(playwright) as browser:
        yield browser
        connections.close_all()


@pytest.fixture
def page(browser):
    return browser.new_page()
