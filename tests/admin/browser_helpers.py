"""Playwright helpers for an admin site that has a strict Content-Security-Policy."""

import pytest

from scripts.lib.waiting import wait_until

MESSAGES = "#content-start > .messagelist li"
# Click in JavaScript, because Playwright's `click()` waits for the first navigation.
_CLICK_TWICE = "button => { button.click(); setTimeout(() => button.click(), 120); }"
_FIND_OVERFLOWING_CELLS = """cells => {
    const right = element => element.getBoundingClientRect().right;
    const edge = Math.min(innerWidth, right(cells[0].closest(".results, .distlock-table")));
    return cells.filter(cell => right(cell) > edge + 1).map(cell => cell.innerText);
}"""
_FIND_BROKEN_WORDS = """cells => cells.flatMap(cell => {
    const walker = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT), words = [];
    while (walker.nextNode()) {
        const node = walker.currentNode, range = new Range();
        for (const match of node.data.matchAll(/\\b[a-z]{2,16}\\b/gi)) {
            range.setStart(node, match.index);
            range.setEnd(node, match.index + match[0].length);
            if (new Set(Array.from(range.getClientRects(), box => box.top)).size > 1) {
                words.push(match[0]);
            }
        }
    }
    return words;
})"""


@pytest.fixture
def admin_page(page, live_server, admin_client, settings):
    """A logged-in page with a fake clock. Fails on a script error or a cross-origin request."""
    from playwright.sync_api import expect

    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda r: r.url.startswith(live_server.url) or errors.append(r.url))
    page.on("console", lambda line: "Security Policy" in line.text and errors.append(line.text))
    log_in(page, live_server, admin_client)
    page.clock.install()
    expect.set_options(timeout=30_000)
    # Wrap the WSGI application, because the live server loads middleware only once.
    server = live_server.thread.httpd
    application = server.get_app()
    server.set_app(add_csp_header(application))
    yield page
    page.close()
    server.set_app(application)
    assert errors == []


def add_csp_header(application):
    def handle_request(environ, start_response):
        policy = ("Content-Security-Policy", "default-src 'self'")
        return application(
            environ, lambda status, headers: start_response(status, [*headers, policy])
        )

    return handle_request


def log_in(page, live_server, client):
    cookie = {"name": "sessionid", "value": client.cookies["sessionid"].value}
    page.context.add_cookies([{**cookie, "url": live_server.url}])


def refresh_until(page, condition):
    pending_requests = set()
    page.on("request", lambda r: "distlock-refresh" in r.headers and pending_requests.add(r))
    for event in ("requestfinished", "requestfailed"):
        page.on(event, lambda request: pending_requests.discard(request))

    def poll_condition():
        if not pending_requests:  # advancing the clock would time out a pending request
            page.clock.fast_forward(2000)
        page.wait_for_timeout(50)  # Playwright dispatches events only during API calls
        return condition()

    wait_until(poll_condition, timeout=60)


def refresh_until_visible(locator):
    refresh_until(locator.page, locator.is_visible)


def double_click(button):
    """Click twice while the first response is delayed. Return the list of POST requests."""
    page, posts = button.page, []
    page.on("request", lambda request: request.method == "POST" and posts.append(request))
    network = page.context.new_cdp_session(page)
    network.send("Network.enable")
    conditions = {"offline": False, "latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
    network.send("Network.emulateNetworkConditions", conditions | {"latency": 250})
    with page.expect_navigation():
        button.evaluate(_CLICK_TWICE)
    network.send("Network.emulateNetworkConditions", conditions)
    return posts


def assert_tables_fit(page):
    """Assert that no cell overflows, and that no word wraps in its middle, at three widths."""
    for width in (1280, 1024, 390):
        page.set_viewport_size({"width": width, "height": 844})
        cells = page.locator("#content tbody :is(td, th)")
        assert cells.count() >= 4
        assert cells.evaluate_all(_FIND_OVERFLOWING_CELLS) == [], (page.url, width)
        assert cells.evaluate_all(_FIND_BROKEN_WORDS) == [], (page.url, width)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def focus_with_tab_key(locator):
    for _ in range(100):
        locator.page.keyboard.press("Tab")
        if locator.evaluate("element => element === document.activeElement"):
            return
    raise AssertionError(f"The Tab key does not reach {locator}.")
