"""Claims during Redis and broker failures, and on each type of Redis deployment."""

import time
from datetime import UTC, datetime, timedelta
from unittest.mock import patch

import pytest
from kombu.exceptions import OperationalError

from distlock import LockUnavailable
from distlock._tasks.claims import QUEUED, Claim, clear_claim, list_claims
from distlock.testing import held_elsewhere, unavailable
from scripts.lib.cluster import Cluster
from tests.celery.conftest import deliver_message


def get_claim_ttl():
    [claim] = list_claims()
    return (claim.expires_at - datetime.now(UTC)).total_seconds()


@pytest.fixture(params=["redis", "memory", "cluster"])
def redis_deployment(request, settings):
    if request.param == "cluster":
        with Cluster() as cluster:
            settings.DISTLOCK = cluster.get_settings()
            yield
    else:
        if request.param == "memory":
            settings.DISTLOCK = {"URL": "memory://", "PREFIX": "claim-tests"}
        yield


def test_claim_lifecycle_on_each_redis_type(redis_deployment, local_app, unique_task, drain_queue):
    ids = [unique_task.delay(number).id for number in range(20)]
    assert [unique_task.delay(order_id=number).id for number in range(20)] == ids
    assert {(claim.task_id, claim.task_name, claim.state) for claim in list_claims()} == {
        (task_id, "job", "queued") for task_id in ids
    }
    with held_elsewhere("x"):
        assert [deliver_message(unique_task, message) for message in drain_queue()] == [
            "IGNORED"
        ] * 20
    local_app.control.revoke(ids[:5])
    assert {claim.task_id for claim in list_claims()} == set(ids[5:])
    assert [deliver_message(unique_task, message) for message in drain_queue()] == ["SUCCESS"] * 20
    assert list_claims() == []


def test_claim_and_headers_match_stored_format(unique_task, drain_queue, lock_redis):
    result = unique_task.delay(7)
    [message] = drain_queue()
    token, name = message.headers["distlock_claim"].split(" ")
    stored = lock_redis.hgetall(f"distlock:claim:{name}")
    assert abs(int(stored.pop(b"since")) - time.time()) < 60
    assert abs(int(stored.pop(b"trusted_until")) / 1000 - 100 - time.time()) < 60
    assert {key.decode(): value.decode() for key, value in stored.items()} == {
        "token": token,
        "task_id": result.id,
        "task_name": "job",
        "state": "queued",
        "details_of": token,
    }

    with held_elsewhere("x"):
        deliver_message(unique_task, message)
    [deferred] = drain_queue()
    assert abs(deferred.headers["distlock_deferred"] / 1000 - time.time()) < 60
    result.revoke()
    assert lock_redis.exists(f"distlock:revoked:{result.id}")
    assert -1 not in map(lock_redis.pttl, lock_redis.scan_iter())


def test_list_claims_filters_and_clear_claim_requires_task_id():
    for number in range(1500):  # several pages of SCAN
        Claim.create(f"n{number}").acquire(f"id-{number}", "job", QUEUED, 600)
    Claim.create("Größe *}{").acquire("odd", "job", QUEUED, 600)
    assert len(list_claims()) == 1501
    assert [claim.name for claim in list_claims("ID-1499")] == ["n1499"]
    [special_claim] = list_claims(" größe * ")
    assert [clear_claim(special_claim.name, task_id) for task_id in ("other", "odd", "odd")] == [
        0,
        1,
        0,
    ]
    with unavailable(), pytest.raises(LockUnavailable):
        list_claims()


@pytest.mark.parametrize(
    ("options", "expected_ttl"),
    [
        (dict, 3600),
        (lambda: {"countdown": 5000}, 8600),
        (lambda: {"eta": datetime.now(UTC) + timedelta(seconds=5000)}, 8600),
        (lambda: {"eta": (datetime.now(UTC) - timedelta(days=1)).isoformat()}, 3600),
        (lambda: {"expires": 500}, 500),
        (lambda: {"expires": datetime.now(UTC) + timedelta(seconds=500)}, 500),
    ],
)
def test_queued_claim_ttl_follows_eta_and_expires(unique_task, options, expected_ttl):
    unique_task.apply_async((7,), **options())
    assert get_claim_ttl() == pytest.approx(expected_ttl, abs=60)


def test_key_function_separates_tenants_and_header_stores_claim_name(
    unique_task, drain_queue, settings
):
    for tenant in ("a b", "c", "a b"):
        settings.DISTLOCK = {**settings.DISTLOCK, "KEY_FUNCTION": f"{tenant}:{{}}".format}
        unique_task.delay(7)
    assert [claim.name.split(":")[0] for claim in list_claims()] == ["a b", "c"]
    settings.DISTLOCK = {**settings.DISTLOCK, "KEY_FUNCTION": None}
    assert [deliver_message(unique_task, message) for message in drain_queue()] == ["SUCCESS"] * 2
    assert list_claims() == []


def test_concurrent_callers_send_one_message(unique_task, drain_queue, in_thread):
    callers = [in_thread(lambda: unique_task.delay(7).id) for _ in range(8)]
    assert len({caller.result(30) for caller in callers}) == len(drain_queue()) == 1


def test_dropped_redis_reply_does_not_mark_task_as_duplicate(proxy, unique_task, drain_queue):
    unique_task.delay(1)
    proxy.drop_next_reply()
    unique_task.delay(7)
    assert (len(drain_queue()), bool(proxy.dropped)) == (2, True)


def test_task_is_sent_during_redis_outage(unique_task, drain_queue):
    with unavailable():
        unique_task.delay(7)
    assert [deliver_message(unique_task, message) for message in drain_queue()] == ["SUCCESS"]


def test_failed_send_clears_claim(unique_task):
    with pytest.raises(TypeError, match="required"):
        unique_task.delay()
    broker_down = patch.object(unique_task.app, "send_task", side_effect=OperationalError)
    with broker_down, pytest.raises(OperationalError):
        unique_task.delay(7)
    assert list_claims() == []


def test_claim_ttl_during_send_is_at_most_one_lease(unique_task):
    ttls = []
    with patch.object(
        unique_task.app, "send_task", lambda *args, **_: ttls.append(get_claim_ttl())
    ):
        unique_task.delay(7)
    assert ttls[0] <= 30


def test_forwarded_headers_exclude_distlock_headers(define_task, drain_queue):
    child = define_task(name="child", lock="y")

    def forward_headers(self):
        child.apply_async((7,), headers=self.request.headers)

    parent = define_task(forward_headers, bind=True, lock="x", lock_unique="until_finished")
    parent.apply_async(headers={"tenant": "acme"})
    with held_elsewhere("x"):
        deliver_message(parent, *drain_queue())
    deliver_message(parent, *drain_queue())
    [message] = drain_queue()
    assert message.headers["tenant"] == "acme"
    assert [header for header in message.headers if "distlock" in header] == []
