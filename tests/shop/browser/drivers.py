"""One interface to Chromium and Firefox, for the tests that run in both.

Playwright cannot drive Firefox ESR, so `FirefoxDriver` uses Firefox's built-in Marionette protocol.
"""

import json
import socket
from contextlib import contextmanager
from urllib.parse import urljoin

from scripts.lib import programs
from scripts.lib.child import Child
from scripts.lib.ports import HOST, find_free_port
from scripts.lib.waiting import wait_until
from tests.support.programs import find_or_skip


class Driver:
    """A subclass provides `goto`, `go_back`, `evaluate`, `fill_element` and `click_element`."""

    def get_text(self):
        return self.evaluate("document.body.innerText")

    def submit_form(self, control_name, inputs=None):
        """Fill `inputs`, which maps field names to text, click a control, and wait for the page."""
        for name, text in (inputs or {}).items():
            self.fill_element(f"//input[@name='{name}']", text)
        has_name = f"@aria-label='{control_name}' or .='{control_name}' or @value='{control_name}'"
        self.click_element(f"(//button | //input | //a)[{has_name}]")

    def go_back_to(self, path):
        for _ in range(5):
            if self.evaluate("location.pathname + location.search") == path:
                return
            self.go_back()
        raise AssertionError(f"{path} is not in the recent history")


class ChromiumDriver(Driver):
    def __init__(self, page):
        self.page = page
        self.goto, self.go_back, self.evaluate = page.goto, page.go_back, page.evaluate

    def fill_element(self, xpath, text):
        self.page.locator(xpath).fill(text)

    def click_element(self, xpath):
        with self.page.expect_event("load"):
            self.page.locator(xpath).last.click()


class FirefoxDriver(Driver):
    def __init__(self, stream, base_url):
        self.stream, self.base_url = stream, base_url
        self._read_message()  # the server's greeting
        self.send_command("NewSession")

    def send_command(self, name, **parameters):
        payload = json.dumps([0, 1, f"WebDriver:{name}", parameters]).encode()
        self.stream.write(b"%d:%s" % (len(payload), payload))
        self.stream.flush()
        _, _, error, result = self._read_message()
        assert error is None, error
        return result

    def goto(self, path):
        self.send_command("Navigate", url=urljoin(self.base_url, path))

    def go_back(self):
        self.send_command("Back")

    def evaluate(self, expression):
        return self.send_command("ExecuteScript", script=f"return {expression}", args=[])["value"]

    def fill_element(self, xpath, text):
        element_id = self._find_element(xpath)
        self.send_command("ElementClear", id=element_id)
        self.send_command("ElementSendKeys", id=element_id, text=text)

    def click_element(self, xpath):
        time_origin = self.evaluate("performance.timeOrigin")
        self.send_command("ElementClick", id=self._find_element(xpath))
        is_loaded = f"performance.timeOrigin != {time_origin} && document.readyState == 'complete'"
        wait_until(lambda: self.evaluate(is_loaded))

    def _find_element(self, xpath):
        [element_id] = self.send_command("FindElements", using="xpath", value=xpath)[-1].values()
        return element_id

    def _read_message(self):
        length = b""
        while (byte := self.stream.read(1)).isdigit():
            length += byte
        return json.loads(self.stream.read(int(length)))


@contextmanager
def run_firefox(profile_directory, base_url, *, has_javascript):
    port = find_free_port()
    preferences = {
        "marionette.port": port,
        "javascript.enabled": has_javascript,
        "network.dns.disabled": True,
    }
    (profile_directory / "user.js").write_text(
        "".join(f'user_pref("{name}", {json.dumps(value)});' for name, value in preferences.items())
    )
    firefox = find_or_skip(programs.find_firefox, "Firefox")
    command = [firefox, "--headless", "--marionette", "--profile", str(profile_directory)]
    with Child(command) as process:
        process.wait_for_output("Listening on port")
        with socket.create_connection((HOST, port), 60) as client, client.makefile("rwb") as stream:
            yield FirefoxDriver(stream, base_url)
        process.kill()
