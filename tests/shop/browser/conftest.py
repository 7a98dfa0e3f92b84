import pytest
from django.db import connections
from playwright.sync_api import sync_playwright

from scripts.lib.ports import HOST, find_free_port
from scripts.lib.servers import RedisServer
from scripts.sale import site
from tests.support.browser import launch_chromium


@pytest.fixture(scope="package")
def servers(django_db_setup):
    """Gunicorn with the shop's settings, and a dedicated Redis server that a test may stop."""
    port = find_free_port()
    with RedisServer() as redis:
        env = {
            "DJANGO_SETTINGS_MODULE": "tests.shop.settings",
            "REDIS_URL": redis.get_url(),
            "SECRET_KEY": "only-for-tests",
        }
        with site.create_gunicorn(port, env) as web:
            web.wait_for_output("Booting worker")
            yield f"http://{HOST}:{port}", redis
            web.kill()


@pytest.fixture(scope="module")
def browser(django_db_setup):
    """A module-scoped override of the `browser` fixture in `tests.support.browser`."""
    with (
        pytest.MonkeyPatch.context() as patch,
        sync_playwright() as playwright,
        launch_chromium(playwright) as browser,
    ):
        patch.setenv("DJANGO_ALLOW_ASYNC_UNSAFE", "true")
        yield browser
        connections.close_all()


@pytest.fixture
def redis(servers):
    return servers[1]


@pytest.fixture
def cookies(redis, settings, alice, client):
    """The cookies of a session of `alice`, who is also a superuser."""
    settings.DISTLOCK = {"URL": redis.get_url(2)}
    with redis.create_client(1) as shop_cache:
        shop_cache.flushdb()
    alice.is_staff = alice.is_superuser = True
    alice.save()
    return {"sessionid": client.cookies["sessionid"].value, "csrftoken": "x" * 32}


@pytest.fixture
def has_javascript():
    return True


@pytest.fixture
def page(servers, browser, cookies, has_javascript):
    url = servers[0]
    with browser.new_context(base_url=url, java_script_enabled=has_javascript) as context:
        context.add_cookies(
            [{"name": name, "value": cookies[name], "url": url} for name in cookies]
        )
        yield context.new_page()
