import traceback

import pytest
from django.apps import apps
from django.core.cache import cache, caches
from django.core.exceptions import ImproperlyConfigured
from django.views.debug import ExceptionReporter

from distlock import Lock, LockBusy, LockUnavailable, list_locks
from scripts.lib.servers import RedisServer
from tests.support.locks import hold_in_thread, is_held

URL = {"URL": "redis://127.0.0.1:1/0"}  # validation fails before any connection is opened
DJANGO_REDIS = "django_redis.cache.RedisCache"


@pytest.mark.parametrize(
    ("config", "expected_message"),
    [
        ({}, 'Add to your settings: DISTLOCK = {"URL"'),
        ("redis://", "must be a dict"),
        ({**URL, "CACHE_ALIAS": "default"}, "only once"),
        ({"url": "redis://"}, "Did you mean 'URL'"),
        ({**URL, "LEASE": 0}, 'DISTLOCK."LEASE". must be from'),
        ({**URL, "WAIT": "5"}, 'DISTLOCK."WAIT". must be a number'),
        ({**URL, "REPLICAS": -1}, "at least 0"),
        ({**URL, "PREFIX": "a*"}, "PREFIX"),
        ({**URL, "PREFIX": "a:lock"}, "PREFIX"),
        ({**URL, "KEY_FUNCTION": "no.such.function"}, "cannot be imported"),
        ({"CACHE_ALIAS": "locks"}, "not in CACHES"),
        ({"CLIENT": dict}, "must return a redis.Redis"),
        ({"URL": "localhost:6379"}, "must look like"),
    ],
)
def test_invalid_setting_error_names_cause(settings, config, expected_message):
    settings.DISTLOCK = config
    with pytest.raises(ImproperlyConfigured, match=expected_message):
        Lock("a").acquire()


@pytest.mark.parametrize("key", ["URL", "CLIENT"])
def test_malformed_url_error_omits_password(settings, key):
    settings.DISTLOCK = {key: "redis://:hunter2/oops@127.0.0.1:1/0"}
    with pytest.raises(ImproperlyConfigured) as raised:
        Lock("a").acquire()
    assert "hunter2" not in "".join(traceback.format_exception(raised.value))


def test_cache_alias_on_separate_database_is_unaffected_by_cache_clear(settings, redis_server):
    locks = {"BACKEND": DJANGO_REDIS, "LOCATION": redis_server.get_url(3)}
    settings.CACHES = {**settings.CACHES, "locks": locks}
    settings.DISTLOCK = {"CACHE_ALIAS": "locks"}
    with Lock("a"), redis_server.create_client(3) as client:
        cache.clear()
        assert client.keys("*:lock:*") == [b"distlock:lock:a"]
        assert is_held("a")


def test_cache_alias_supports_django_redis_cache_backend(settings):
    with RedisServer("--requirepass", "correct") as server:
        settings.CACHES = {
            **settings.CACHES,
            "locks": {
                "BACKEND": "django.core.cache.backends.redis.RedisCache",
                "LOCATION": f"redis://127.0.0.1:{server.port};redis://replica.invalid",
                "OPTIONS": {
                    "db": 3,
                    "password": "correct",
                    "pool_class": "redis.BlockingConnectionPool",
                    "serializer": "django.core.cache.backends.redis.RedisSerializer",
                },
            },
        }
        settings.DISTLOCK = {"CACHE_ALIAS": "locks"}
        with Lock("a"), server.create_client(3, password="correct") as client:
            assert client.keys("*:lock:*") == [b"distlock:lock:a"]


def test_cache_alias_uses_own_options_and_does_not_ignore_exceptions(settings):
    with RedisServer("--requirepass", "correct") as server:
        entry = {"BACKEND": DJANGO_REDIS, "LOCATION": server.get_url()}
        settings.CACHES = {
            "default": {**entry, "OPTIONS": {"PASSWORD": "hunter2", "IGNORE_EXCEPTIONS": True}},
            "locks": {**entry, "OPTIONS": {"PASSWORD": "correct"}},
        }
        assert caches["default"].get("puts its pool in the registry") is None
        settings.DISTLOCK = {"CACHE_ALIAS": "locks"}
        with Lock("a"):
            pass
        settings.DISTLOCK = {"CACHE_ALIAS": "default"}
        with pytest.raises(LockUnavailable) as raised:
            Lock("a", wait=None).acquire()
        assert "hunter2" not in "".join(traceback.format_exception(raised.value))


@pytest.mark.parametrize("protocol", [2, 3])
def test_client_supports_decode_responses_and_either_protocol(settings, redis_server, protocol):
    def create_client():
        return redis_server.create_client(
            1, decode_responses=True, protocol=protocol, max_connections=1
        )

    settings.DISTLOCK = {"CLIENT": create_client}
    with hold_in_thread("é"), pytest.raises(LockBusy, match="pid"):
        Lock("é", wait=0.01).acquire()


def test_key_function_isolates_tenants(settings):
    tenant = "one"
    settings.DISTLOCK = {**settings.DISTLOCK, "KEY_FUNCTION": lambda name: f"{tenant}/{name}"}
    with Lock("a"):
        assert [lock.name for lock in list_locks()] == ["one/a"]
        assert is_held("a")
        tenant = "two"
        assert not is_held("a")


def test_lock_defaults_come_from_settings(settings, lock_redis):
    settings.DISTLOCK = {**settings.DISTLOCK, "PREFIX": "custom", "LEASE": 1000, "WAIT": 0}
    with hold_in_thread("a"), pytest.raises(LockBusy):
        assert lock_redis.ttl("custom:lock:a") > 900
        Lock("a").acquire()


def test_hold_remains_valid_after_settings_change(settings, redis_server, lock_redis):
    with Lock("a") as hold:
        settings.DISTLOCK = {"URL": redis_server.get_url(3)}
        with Lock("a") as other_hold:
            assert other_hold.fence != hold.fence


@pytest.mark.parametrize("report_method", ["get_traceback_html", "get_traceback_text"])
def test_error_reports_omit_url_password(settings, report_method):
    settings.DISTLOCK = {"URL": "redis://:hunter2@127.0.0.1:1/0"}
    apps.get_app_config("distlock").ready()
    page = getattr(ExceptionReporter(None, ValueError, ValueError(), None), report_method)()
    assert "DISTLOCK" in page
    assert "hunter2" not in page
