"""TLS, ACL users and Unix sockets."""

import asyncio
import logging
import re
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote

import pytest
import uvloop
from django.core.exceptions import ImproperlyConfigured
from django.views.debug import ExceptionReporter
from redis import RedisCluster, Sentinel

from distlock import Lock, LockUnavailable, force_release, list_locks
from distlock._activity.recorder import flush
from distlock._activity.report import read_report
from distlock._conf.process import get_process
from distlock._redis.pipeline import Pipeline
from scripts.lib.cluster import Cluster
from scripts.lib.ports import HOST, find_free_port
from scripts.lib.servers import RedisServer, create_tls_config, make_certificate
from scripts.lib.topologies import send_command
from scripts.lib.waiting import wait_until
from tests.support.locks import (
    acquire_once,
    create_deadlock,
    find_lock,
    get_queue_length,
    hold_in_thread,
)
from tests.support.threads import start_thread

PASSWORD = "hunter2/@#?:%é"
PACKAGE = Path(__file__).parents[2] / "distlock"
DEPLOYMENT_DOC = PACKAGE.with_name("docs") / "deployment.md"


def read_documented_rules():
    [rules] = re.findall(
        r"ACL SETUSER locks on '?>\S+ (.*?)\n```", DEPLOYMENT_DOC.read_text(), re.DOTALL
    )
    return rules.split()


def exercise_all_features():
    with hold_in_thread("report"):
        waiter = start_thread(acquire_once, "report", wait=30)
        wait_until(lambda: get_queue_length("report") == 1)
    assert waiter.result(30)
    assert create_deadlock("a", "b") == 1

    def is_renewed():
        [holder] = find_lock("renewed").holders
        return holder.held_for + holder.lease_left > 2.5

    with Lock("renewed", lease=2, using=None):
        wait_until(is_renewed)

    with Lock("kept", min_hold=60, using=None) as hold:
        pass
    assert force_release("kept", hold.fence)
    assert list_locks() == []
    wait_until(lambda: flush() or read_report(3600).incidents)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return make_certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def tls_server(certificate):
    port = find_free_port()
    with RedisServer(config=create_tls_config(port, certificate)) as server:
        server.tls_port = port
        yield server


@pytest.fixture
def tls_url(tls_server, certificate):
    return f"rediss://{HOST}:{tls_server.tls_port}/2?ssl_certfile={certificate}"


def test_all_features_support_tls_with_client_certificate(tls_url, certificate, settings):
    settings.DISTLOCK = {"URL": f"{tls_url}&ssl_ca_certs={certificate}"}
    exercise_all_features()


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_async_locks_use_tls_on_calling_event_loop(tls_server, tls_url, certificate, settings, run):
    settings.DISTLOCK = {"URL": f"{tls_url}&ssl_ca_certs={certificate}", "ACTIVITY": False}

    async def acquire_repeatedly(name):
        for _ in range(3):
            async with Lock(name, using=None, wait=30) as hold:
                pass
        return hold.fence

    async def main():
        await acquire_repeatedly("warm")
        # 1,000 names of 4,000 bytes exceed the socket's send buffer.
        fences = await asyncio.gather(*(acquire_repeatedly(f"{n:04000}") for n in range(1000)))
        tls_server.pause()
        try:
            with pytest.raises(LockUnavailable):
                await Lock("silent", using=None, wait=0).aacquire()
        finally:
            tls_server.resume()
        return fences

    with patch.object(
        Pipeline, "send_request", autospec=True, side_effect=Pipeline.send_request
    ) as request_spy:
        assert all(run(main())) and request_spy.call_count > 1000
    assert acquire_once("warm") and not find_lock("warm")


def test_tls_read_does_not_block_event_loop(tls_url, certificate, settings):
    settings.DISTLOCK = {"URL": f"{tls_url}&ssl_ca_certs={certificate}"}
    [server] = get_process().runtime.get_primaries()
    with closing(server.open_connection()) as connection:
        connection.set_timeout(3600)
        connection.join_event_loop()
        assert connection.read_available() is None


def test_tls_rejects_untrusted_server(tls_url, settings):
    settings.DISTLOCK = {"URL": tls_url}
    with pytest.raises(LockUnavailable, match="certificate verify failed"):
        Lock("report", wait=2).acquire()


def test_all_features_support_unix_socket(settings):
    server = RedisServer()
    server.command += ["--unixsocket", path := server.directory / "redis.sock"]
    with server:
        wait_until(path.exists)
        settings.DISTLOCK = {"URL": f"unix://{path}?db=2"}
        exercise_all_features()
        assert b"db2:" in send_command(server, "INFO", "keyspace")


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


def add_user(server, *rules):
    send_command(server, "ACL", "SETUSER", "locks", "on", f">{PASSWORD}", "resetchannels", *rules)


def build_url(server, password=PASSWORD):
    return f"redis://locks:{quote(password, safe='')}@{HOST}:{server.port}/2"


def get_denied_objects(server):
    entries = (
        dict(zip(entry[::2], entry[1::2], strict=True))
        for entry in send_command(server, "ACL", "LOG")
    )
    # redis-py sends CLIENT SETINFO on connect, and ignores a permission error.
    return {entry[b"object"] for entry in entries if not entry[b"object"].startswith(b"client")}


def test_documented_acl_is_sufficient(server, settings):
    add_user(server, *read_documented_rules())
    settings.DISTLOCK = {"URL": build_url(server)}
    exercise_all_features()
    assert get_denied_objects(server) == set()


def test_documented_acl_lists_every_command_in_source():
    source = "".join(
        file.read_text() for file in PACKAGE.rglob("*") if file.suffix in {".py", ".lua"}
    )
    sent_commands = re.findall(r"""(?:ask|call|plain|_command)\(+\s*["']([A-Z]+)["']""", source)
    allowed = {rule[1:].split("|")[0].upper() for rule in read_documented_rules()}
    # CONFIG is sent only if INFO is denied.
    assert set(sent_commands) - allowed == {"ASKING", "CLUSTER", "CONFIG"}


def test_documented_acl_is_sufficient_on_cluster(settings):
    [cluster_rules] = re.findall(r"On a Cluster, add `(.*?)`", DEPLOYMENT_DOC.read_text())
    with Cluster() as cluster:
        for node in cluster.nodes:
            add_user(node, *read_documented_rules(), *cluster_rules.split())
        connect = partial(RedisCluster, HOST, cluster.port, username="locks", password=PASSWORD)
        settings.DISTLOCK = {"CLIENT": connect}
        cluster.begin_migration(b"distlock:lock:report")
        exercise_all_features()
        assert set().union(*map(get_denied_objects, cluster.nodes)) == set()


@pytest.mark.parametrize("denial", [["resetchannels"], ["-@pubsub"]], ids=" ".join)
def test_user_without_pubsub_acquires_locks_and_logs_warning(denial, server, settings, caplog):
    add_user(server, *read_documented_rules(), *denial)
    settings.DISTLOCK = {"URL": build_url(server)}
    exercise_all_features()
    wait_until(lambda: "Locks change hands slowly" in caplog.text)


@contextmanager
def assert_raises_without_password(error_class, expected_message, caplog):
    with (
        caplog.at_level(logging.DEBUG, "distlock"),
        pytest.raises(error_class, match=expected_message) as raised,
    ):
        yield
    frames = ExceptionReporter(None, *raised._excinfo, is_email=True).get_traceback_frames()
    frame_texts = [
        f"{frame['exc_cause']} {frame.get('vars')}"
        for frame in frames
        if frame.get("filename") != __file__
    ]
    assert "hunter2" not in f"{raised.value!r} {raised.value} {frame_texts} {caplog.text}"


def test_wrong_password_fails_immediately_and_is_redacted(server, settings, caplog):
    add_user(server, *read_documented_rules())
    settings.DISTLOCK = {"URL": build_url(server, "hunter2")}
    with assert_raises_without_password(LockUnavailable, "invalid username-password", caplog):
        Lock("report", wait=None).acquire()


def test_missing_key_permission_error_names_cause(server, settings, caplog):
    add_user(server, *read_documented_rules(), "resetkeys")
    settings.DISTLOCK = {"URL": build_url(server)}
    with assert_raises_without_password(LockUnavailable, "(?i)no permissions", caplog):
        Lock("report", wait=None).acquire()


def test_unreachable_sentinel_error_names_address_and_omits_password(settings, caplog):
    port = find_free_port()
    sentinels = Sentinel([(HOST, port)], sentinel_kwargs={"password": PASSWORD}, password=PASSWORD)
    settings.DISTLOCK = {"CLIENT": lambda: sentinels.master_for("locks")}
    with assert_raises_without_password(LockUnavailable, f"No master.*{HOST}:{port}", caplog):
        Lock("report", wait=2).acquire()


@pytest.mark.parametrize(
    "malformed_url",
    [
        "redis://:hunter2/x@127.0.0.1/2",
        "redis://:1/hunter2@127.0.0.1/2",
        "redis://:1#hunter2@127.0.0.1/2",
        "redis://:hunter2@127.0.0.1/two",
        "redis://127.0.0.1/2?pasword=hunter2",
    ],
)
def test_malformed_url_error_omits_password(malformed_url, settings, caplog):
    settings.DISTLOCK = {"URL": malformed_url}
    with assert_raises_without_password(ImproperlyConfigured, "must look like", caplog):
        Lock("report").acquire()
