"""Metrics are written in the background, exactly once, in bounded memory, and never fail a lock."""

import os
import subprocess
import sys

import pytest
from celery.signals import worker_process_shutdown
from django.core.exceptions import ImproperlyConfigured

from distlock import list_locks
from distlock._activity import recorder, store
from distlock._activity.metrics import ACQUIRED
from distlock._activity.report import read_report
from distlock._activity.store import DAY, HOUR, WEEK
from distlock._conf.process import get_process
from distlock._core.journal import CAPACITY
from distlock.testing import unavailable
from scripts.lib.cluster import Cluster
from scripts.lib.ports import HOST
from scripts.lib.servers import RedisServer
from scripts.lib.topologies import send_command
from scripts.lib.waiting import wait_until
from tests.activity.records import (
    fill_all_intervals,
    flush_counters,
    get_patterns,
    get_report,
    record_calls,
)
from tests.support.locks import acquire_once, count_script_calls

PROGRAM_TEMPLATE = """
{setup}
import os, threading, django, redis
from django.conf import settings
settings.configure(INSTALLED_APPS=["distlock"], DISTLOCK={distlock})
django.setup()
from distlock import Lock
{body}
"""


def run_and_exit(distlock, body, setup=""):
    program = PROGRAM_TEMPLATE.format(distlock=distlock, body=body, setup=setup)
    env = {k: v for k, v in os.environ.items() if k != "DJANGO_SETTINGS_MODULE"}
    process = subprocess.run(
        [sys.executable, "-c", program], env=env, capture_output=True, timeout=60
    )
    assert (process.returncode, process.stderr) == (0, b"")


def get_counts(seconds=HOUR):
    return {name: pattern.total[ACQUIRED] for name, pattern in get_patterns(seconds).items()}


def test_metrics_are_written_periodically_and_expire(monkeypatch, lock_redis):
    assert recorder.READ_INTERVAL + recorder.WRITE_INTERVAL < 10
    monkeypatch.setattr(recorder, "WRITE_INTERVAL", 0)
    acquire_once("job")
    wait_until(lambda: read_report(WEEK).patterns)
    ttls = sorted(map(lock_redis.ttl, lock_redis.keys("*{activity}*")))
    for ttl, (period, step) in zip(ttls, store.STEPS.items(), strict=True):
        assert period - 60 < ttl <= period + step
    assert list_locks() == []


def test_acquisition_sends_no_metrics_request(warm_proxy, proxy, monkeypatch):
    monkeypatch.setattr(recorder, "WRITE_INTERVAL", 3600)
    for _ in range(20):
        acquire_once("job")
    assert count_script_calls(proxy, store._ADD) == 0
    assert get_counts()["job"] == 20


@pytest.mark.parametrize("setup", ["", "from gevent import monkey; monkey.patch_all()"])
def test_parent_and_forked_child_each_flush_at_exit(setup, settings):
    body = """
with Lock("parent"): pass
if child := os.fork():
    os.waitpid(child, 0)
else:
    with Lock("child"): pass
"""
    ignore_warnings = "import warnings; warnings.simplefilter('ignore')\n"
    run_and_exit({"URL": str(settings.DISTLOCK["URL"])}, body, ignore_warnings + setup)
    assert get_counts() == {"parent": 1, "child": 1}


def test_exit_flush_supports_cluster_without_new_threads(settings):
    body = """
with Lock("job"): pass
def reject_start(thread): raise RuntimeError("can't create new thread at interpreter shutdown")
threading.Thread.start = reject_start
"""
    with Cluster() as cluster:
        client = f"lambda: redis.RedisCluster({HOST!r}, {cluster.port})"
        run_and_exit(f'{{"CLIENT": {client}}}', body)
        assert sorted(send_command(node, "DBSIZE") for node in cluster.nodes) == [0, 1, 3]
        settings.DISTLOCK = cluster.get_settings()
        acquire_once("job")
        assert get_counts() == get_counts(WEEK) == {"job": 2}


def test_celery_pool_process_flushes_at_shutdown(monkeypatch):
    monkeypatch.setattr(recorder, "WRITE_INTERVAL", 3600)
    recorder.install()  # a worker imports Celery before `django.setup()`
    acquire_once("job")
    worker_process_shutdown.send(sender=None, pid=os.getpid(), exitcode=0)
    wait_until(lambda: read_report(HOUR).patterns)


def test_metrics_support_memory_backend(settings):
    settings.DISTLOCK = {"URL": "memory://", "PREFIX": "activity-test"}
    for batch_index in range(3):  # exceeds the section's budget, so that rows are trimmed
        record_calls((f"{batch_index}-{n:0150}", "name", "", 0.5, 1) for n in range(100))
    record_calls([("job", "job", "", 0.9, 1)])
    acquire_once("job")
    assert get_counts()["job"] == 2


def test_write_with_a_lost_reply_is_counted_once(warm_proxy, proxy):
    flush_counters()
    acquire_once("job")
    proxy.requests.clear()
    proxy.drop_next_reply(lambda request: store._ADD.sha in request)
    assert get_counts()["job"] == 1
    assert count_script_calls(proxy, store._ADD) > len(store.STEPS)


def test_metrics_are_buffered_up_to_a_limit_during_an_outage(monkeypatch):
    monkeypatch.setattr(recorder, "WRITE_INTERVAL", 3600)
    acquire_once("job")
    with unavailable():
        recorder.flush()
    assert get_counts() == {"job": 1}

    journal = get_process().runtime.journal
    with unavailable():
        for _ in range(recorder.MAX_UNSENT_COMMANDS):
            journal.holds.append((None, "job", b"", 1, False))
            journal.write()
        assert len(journal._unsent) == recorder.MAX_UNSENT_COMMANDS
    assert journal.holds.maxlen == journal.events.maxlen == CAPACITY


def test_acquisition_succeeds_if_redis_rejects_metrics(settings, caplog):
    with RedisServer() as server:
        send_command(server, "ACL", "SETUSER", "default", "resetkeys", "~distlock:lock:*")
        settings.DISTLOCK = {"URL": f"redis://{HOST}:{server.port}/1"}
        for _ in range(2):
            assert acquire_once("job")
            flush_counters()
        wait_until(lambda: caplog.messages)
    [warning] = caplog.messages
    assert warning.startswith("Activity is not being recorded, because Redis refuses it")


def test_activity_setting_disables_recording(settings):
    original_settings = settings.DISTLOCK
    settings.DISTLOCK = {**original_settings, "ACTIVITY": False}
    acquire_once("off")
    recorder.flush()
    settings.DISTLOCK = original_settings
    acquire_once("on")
    assert get_counts() == {"on": 1}

    settings.DISTLOCK = {**original_settings, "ACTIVITY": "no"}
    with pytest.raises(ImproperlyConfigured, match=r'"ACTIVITY"\] must be True or False, not str'):
        acquire_once("job")


def test_report_includes_only_the_requested_period():
    for name, ago in [("now", 0), ("last night", 10 * HOUR), ("monday", 5 * DAY), ("old", 9 * DAY)]:
        record_calls([(name, name, "", 2, 1)], ago)
    assert get_counts(HOUR).keys() == get_counts(8 * HOUR).keys() == {"now"}
    assert get_counts(DAY).keys() == {"now", "last night"}
    assert [incident.name for incident in get_report(WEEK).incidents] == [
        "now",
        "last night",
        "monday",
    ]


def test_high_cardinality_stays_under_10_mb_and_retains_top_rows(lock_redis):
    record_calls([("hot:{pk}", "hot:1", "checkout", 5000, 5000)])
    fill_all_intervals(lock_redis, names=20_000)
    assert sum(lock_redis.memory_usage(key, samples=0) for key in lock_redis.keys("*")) < 10e6
    result = get_report(WEEK)
    hot = result.patterns[0]
    assert (hot.pattern, [*hot.names], [*hot.labels]) == ("hot:{pk}", ["hot:1"], ["checkout"])
    assert {incident.kind for incident in result.incidents} == {"slow", "lost"}


def test_long_keys_stay_within_the_memory_budget(lock_redis):
    for batch_index in range(8):
        texts = (f"{batch_index}-{n}" + "𝄞" * 4000 for n in range(100))
        record_calls((text, text, text, 2, 1) for text in texts)
    interval_count = sum(period // step + 1 for period, step in store.STEPS.items())
    assert (
        max(lock_redis.memory_usage(k, samples=0) for k in lock_redis.keys("*")) * interval_count
        < 10e6
    )


def test_trimming_retains_names_of_low_volume_patterns():
    record_calls([("quiet", "quiet:1", "", 0.1, 1)])
    for batch_index in range(5):
        record_calls(("loud", f"loud:{batch_index}-{n}", "", 0.5, 1) for n in range(100))
    result = get_patterns()
    assert list(result["quiet"].names) == ["quiet:1"]
    assert len(result["loud"].names) < 200
