"""Tests for each system check ID."""

import io

import pytest
from django.conf import settings as django_settings
from django.core.checks import run_checks
from django.core.management import call_command
from django.core.management.base import SystemCheckError
from django.db import connections
from redis import Redis

from distlock._inspection.eviction import get_eviction_policy
from scripts.lib.ports import HOST, find_free_port
from scripts.lib.servers import RedisServer

DJANGO_REDIS = "django_redis.cache.RedisCache"
BUILT_IN = "django.core.cache.backends.redis.RedisCache"
LOCAL = {"BACKEND": "django.core.cache.backends.locmem.LocMemCache"}


def run_lock_checks(deploy=False):
    check_messages = run_checks(tags=["distlock"], include_deployment_checks=deploy)
    assert all(message.hint for message in check_messages)
    assert "hunter2" not in "".join(map(str, check_messages))
    return check_messages


def get_check_ids(deploy=False):
    return [message.id for message in run_lock_checks(deploy)]


def build_cache_config(location, backend=DJANGO_REDIS, **options):
    return {"BACKEND": backend, "LOCATION": location, "OPTIONS": options}


def build_sentinel_config(location, port=26379):
    factory = "django_redis.pool.SentinelConnectionFactory"
    return build_cache_config(location, CONNECTION_FACTORY=factory, SENTINELS=[(HOST, port)])


def test_valid_settings_pass_all_checks():
    assert get_check_ids(deploy=True) == []


@pytest.mark.parametrize("source", ["URL", "CACHE_ALIAS", "CLIENT"])
def test_non_deploy_checks_do_not_connect(source, settings, proxy):
    def create_connected_client():
        client = Redis.from_url(proxy.get_url(db=1))
        client.ping()
        return client

    settings.CACHES = {
        "default": build_cache_config(proxy.get_url(db=0)),
        "locks": build_cache_config(proxy.get_url(db=1)),
    }
    targets = {
        "URL": proxy.get_url(db=2),
        "CACHE_ALIAS": "locks",
        "CLIENT": create_connected_client,
    }
    settings.DISTLOCK = {source: targets[source]}
    assert get_check_ids() == []
    assert proxy.connections == 0


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ({}, 'DISTLOCK = {"URL"'),
        ("redis://:hunter2@localhost/2", "must be a dict"),
        ({"url": "redis://:hunter2@localhost/2"}, "Did you mean 'URL'"),
        ({"URL": "localhost:6379"}, "must look like redis://"),
        ({"URL": "redis://:hunter2/x@localhost/2"}, "percent-encoded"),
        ({"URL": "memory://", "CACHE_ALIAS": "default"}, "only once"),
        ({"URL": "memory://", "LEASE": "30"}, "LEASE"),
        ({"URL": "memory://", "PREFIX": "{a}"}, "PREFIX"),
        ({"CACHE_ALIAS": "locks"}, "not in CACHES"),
        ({"CLIENT": "redis://:hunter2@localhost/2"}, "dotted path"),
        ({"CLIENT": "nowhere.make_redis"}, "cannot be imported"),
    ],
)
def test_e001_reports_invalid_setting_once(value, cause, settings):
    settings.DISTLOCK = value
    [message] = run_lock_checks(deploy=True)
    assert message.id == "distlock.E001"
    assert cause in message.msg


def test_e001_reports_invalid_client_type(settings):
    settings.DISTLOCK = {"CLIENT": dict}
    assert get_check_ids(deploy=True) == ["distlock.E001"]


@pytest.mark.parametrize("backend", [DJANGO_REDIS, BUILT_IN])
@pytest.mark.parametrize(
    ("locks", "location", "shared"),
    [
        ("redis://:hunter2@localhost:6379/2", "redis://:hunter2@localhost:6379/2", True),
        ("redis://localhost", "redis://127.0.0.1:6379/0", True),
        ("redis://[::1]/", "redis://LOCALHOST", True),
        ("redis://cache.example./3", "rediss://user:hunter2@Cache.example:6379?db=3", True),
        ("unix:///run/redis.sock?db=1", "unix:///run/../run/redis.sock?db=1", True),
        ("redis://a.example/1", ["redis://a.example/1", "redis://b.example/1"], True),
        ("redis://a.example/1", "redis://a.example/1,redis://b.example/1", True),
        ("redis://localhost/2", "redis://localhost/1", False),
        ("redis://localhost/2", "redis://localhost:6380/2", False),
        ("redis://a.example/2", "redis://b.example/2", False),
        ("redis://localhost", "unix:///run/redis.sock", False),
        ("redis://localhost", "not a URL", False),
        ("memory://", "redis://localhost", False),
    ],
)
def test_e002_detects_equivalent_urls(locks, location, shared, backend, settings):
    settings.CACHES = {"default": LOCAL, "pages": build_cache_config(location, backend)}
    settings.DISTLOCK = {"URL": locks}
    assert get_check_ids() == ["distlock.E002"] * shared


@pytest.mark.parametrize(
    "entry",
    [
        build_cache_config("redis://localhost", BUILT_IN, db="2"),
        build_cache_config("redis://localhost", CONNECTION_POOL_KWARGS={"db": 2}),
        build_cache_config(["redis://localhost/1", "redis://localhost/2"]),
    ],
    ids=["OPTIONS", "pool", "shard"],
)
def test_e002_detects_database_in_options_or_shard(entry, settings):
    settings.CACHES = {"default": entry}
    settings.DISTLOCK = {"URL": "redis://localhost/2"}
    assert get_check_ids() == ["distlock.E002"]


@pytest.mark.parametrize(
    ("alias", "overrides", "shared"),
    [
        ("locks", {}, False),
        ("default", {}, True),
        ("locks", {"CACHE_MIDDLEWARE_ALIAS": "locks"}, True),
        ("locks", {"SESSION_CACHE_ALIAS": "locks"}, False),
        (
            "locks",
            {
                "SESSION_CACHE_ALIAS": "locks",
                "SESSION_ENGINE": "django.contrib.sessions.backends.cached_db",
            },
            True,
        ),
    ],
)
def test_e002_detects_lock_alias_used_as_cache(alias, overrides, shared, settings):
    settings.CACHES = {
        "default": build_cache_config("redis://localhost/1"),
        "locks": build_cache_config("redis://localhost"),
    }
    settings.DISTLOCK = {"CACHE_ALIAS": alias}
    for name, value in overrides.items():
        setattr(settings, name, value)
    assert get_check_ids() == ["distlock.E002"] * shared


@pytest.mark.parametrize(
    ("default", "shared"),
    [
        (build_sentinel_config("redis://main/2"), True),
        (build_sentinel_config("redis://main/1"), False),
        (build_sentinel_config("redis://other/2"), False),
        (build_sentinel_config("redis://main/2", port=26380), False),
    ],
)
def test_e002_detects_shared_sentinel_database(default, shared, settings):
    settings.CACHES = {"default": default, "locks": build_sentinel_config("redis://main/2")}
    settings.DISTLOCK = {"CACHE_ALIAS": "locks"}
    assert get_check_ids() == ["distlock.E002"] * shared


def test_e002_checks_client_callable_on_deploy(settings):
    with Redis.from_url(django_settings.CACHES["default"]["LOCATION"]) as client:
        settings.DISTLOCK = {"CLIENT": lambda: client}
        assert get_check_ids(deploy=True) == ["distlock.E002"]


def test_e002_fails_commands_until_silenced(settings):
    settings.DISTLOCK = {"CACHE_ALIAS": "default"}
    with pytest.raises(SystemCheckError, match=r'"distlock\.E002" to SILENCED_SYSTEM_CHECKS'):
        call_command("check", tag=["distlock"])
    settings.SILENCED_SYSTEM_CHECKS = ["distlock.E002"]
    call_command("check", tag=["distlock"], stdout=(output := io.StringIO()))
    assert "1 silenced" in output.getvalue()


class SingleAliasRouter:
    def __init__(self, alias):
        self.alias = alias

    def allow_migrate(self, db, app_label, **hints):
        return db == self.alias


class SqliteWriteRouter:
    def db_for_write(self, model, **hints):
        return "sqlite" if model._meta.app_label == "testapp" else None


def test_w004_reports_database_excluded_by_router(settings):
    settings.DATABASE_ROUTERS = [SqliteWriteRouter(), SingleAliasRouter("default")]
    [warning] = run_lock_checks()
    assert (warning.id, "'sqlite'" in warning.msg) == ("distlock.W004", True)


@pytest.mark.django_db(transaction=True, databases="__all__")
def test_w004_reports_unmigrated_database(settings, in_thread, tmp_path):
    def run_database_checks(**changes):
        connections["sqlite"].settings_dict = {**connections["sqlite"].settings_dict, **changes}
        return [
            message.id for message in run_checks(tags=["database"], databases=["default", "sqlite"])
        ]

    settings.DATABASE_ROUTERS = [SqliteWriteRouter()]
    assert in_thread(run_database_checks).result() == []
    assert in_thread(run_database_checks, NAME=str(tmp_path / "empty")).result() == [
        "distlock.W004"
    ]


@pytest.mark.parametrize(("alias", "expected"), [("default", []), ("sqlite", ["distlock.E003"])])
def test_e003_reports_router_that_excludes_fence_table(alias, expected, settings):
    settings.DATABASE_ROUTERS = [SingleAliasRouter(alias)]
    assert get_check_ids() == expected


def test_e005_reports_unsupported_vendor(monkeypatch):
    monkeypatch.setattr(connections["sqlite"], "vendor", "oracle")
    assert get_check_ids() == []  # no model is written to "sqlite"
    monkeypatch.setattr(connections["default"], "vendor", "oracle")
    [error] = run_lock_checks()
    assert (error.id, error.is_serious(), "'default'" in error.msg) == ("distlock.E005", True, True)


def test_e004_reports_memory_backend_on_deploy(settings):
    settings.DISTLOCK = {"URL": "memory://"}
    assert (get_check_ids(), get_check_ids(deploy=True)) == ([], ["distlock.E004"])


@pytest.mark.parametrize(
    ("blocked", "policy", "expected"),
    [
        (["CONFIG"], "volatile-lru", ["distlock.W001"]),
        (["INFO"], "allkeys-lfu", ["distlock.W001"]),
        (["INFO"], "noeviction", []),
        (["CONFIG", "INFO"], "volatile-lru", ["distlock.W002"]),
    ],
)
def test_w001_and_w002_report_policy_with_blocked_commands(blocked, policy, expected, settings):
    config = "\n".join(f'rename-command {command} ""' for command in blocked)
    with RedisServer("--maxmemory-policy", policy, config=config) as server:
        settings.DISTLOCK = {"URL": server.get_url()}
        assert (get_check_ids(), get_check_ids(deploy=True)) == ([], expected)
        assert get_eviction_policy() == (policy if expected == ["distlock.W001"] else None)


def test_w003_reports_unreachable_redis(settings):
    settings.DISTLOCK = {"URL": f"redis://:hunter2@{HOST}:{find_free_port()}/1"}
    assert (get_check_ids(), get_check_ids(deploy=True)) == ([], ["distlock.W003"])


def test_w003_reports_authentication_failure(settings, redis_server):
    settings.DISTLOCK = {"URL": f"redis://nobody:hunter2@{HOST}:{redis_server.port}/1"}
    assert get_check_ids(deploy=True) == ["distlock.W003"]
