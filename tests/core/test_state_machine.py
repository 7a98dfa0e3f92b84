"""The real scripts in a real Redis, against a model. Only their clock is replaced."""

import itertools
import time

import pytest
from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from distlock._core import scripts
from distlock._redis.commands import Script
from tests.core.model import SECOND, Attempt, Model

KEY, COPY_KEY = "model:lock:name", "model:lock:twin"
CLOCK = "local clock = call('TIME')"
FAKE_CLOCK = "local clock = table.remove(ARGV); clock = {clock:sub(1, -7), clock:sub(-6) + 0}"
#: How long Redis must recognize a request that arrives after its attempt has ended.
TOMBSTONE_TTL = 10 * SECOND
SUBSCRIBED = ("a", "b")
#: Only "dead" had a subscription that this server verified.
UNSUBSCRIBED = ("dead", "unsubscribed", "restarted")
#: The maximum age of the last holder check when an acquire request is not granted.
HOLDER_CHECK_INTERVAL = SECOND // 4

indexes = st.integers(0, 1000)
max_queues = st.sampled_from([-1, -1, -1, 0, 2])


def inject_fake_clock(script):
    source = script.source.decode()
    assert source.count(CLOCK) == source.count("'TIME'") == 1
    return source.replace(CLOCK, FAKE_CLOCK)


class LockStateMachine(RuleBasedStateMachine):
    def __init__(self, redis, messages):
        super().__init__()
        self.redis, self.messages = redis, messages
        self.scripts = {
            name: redis.register_script(inject_fake_clock(getattr(scripts, name.upper())))
            for name in ("acquire", "renew", "release", "force_release")
        }
        self.without_fast_path = {
            name: redis.register_script(
                inject_fake_clock(
                    Script(scripts.read_core_lua("prelude", "presence", "state", name))
                )
            )
            for name in ("acquire", "release")
        }
        redis.delete(KEY)
        self.read_messages()
        # A day ahead, so that the key expires only through `advance_clock`.
        self.model = Model(now=int(time.time() + 86400) * SECOND)
        self.serials = itertools.count(1)
        self.open, self.finished, self.free_ids = [], [], []
        self.highest_fence = 0
        self.model.dead_processes = {"dead"}
        server = redis.info("server")["run_id"][:12]
        self.servers = {"a": server, "b": server, "dead": server, "restarted": "0" * 12}

    def send_request(self, script, *args):
        self.model.now += 100
        self.redis.pipeline().delete(COPY_KEY).copy(KEY, COPY_KEY).execute()
        reply, self.unread, _ = outcome = self.run_script(self.scripts[script], KEY, args)
        if slow_script := self.without_fast_path.get(script):
            assert outcome == self.run_script(slow_script, COPY_KEY, args)
        # Derive the time of the last sweep from the state's `sweep_at` field.
        state = self.redis.hget(KEY, "state")
        swept_at = int(state.split()[7]) - TOMBSTONE_TTL if state else 0
        if script == "acquire" and type(reply) is not int:
            assert self.model.now - swept_at < HOLDER_CHECK_INTERVAL or not self.model.holders
        self.has_dead_holder = self.model.refresh_state(checks_holders=swept_at == self.model.now)
        self.assert_waiters_notified()
        return (
            self.send_request(script, *args) if reply == b"1 host " else reply
        )  # resend after a takeover

    def run_script(self, script, key, args):
        return script([key], [*args, self.model.now]), self.read_messages(), self.redis.hgetall(key)

    def read_messages(self):
        self.messages.ping()
        found = []
        while (message := self.messages.get_message(timeout=30))["type"] != "pong":
            if message["type"] == "pmessage":
                process = message["channel"].decode().removeprefix("model:wake:")
                found.append((process, *map(int, message["data"].split())))
        return found

    def assert_waiters_notified(self):
        """Assert that each admitted waiter gets one message, in arrival order."""
        model = self.model
        while model.admitted:
            waiter = model.admitted.pop(0)
            assert self.unread, f"{waiter} received no message"
            process, serial, requested_at, fence = self.unread.pop(0)
            assert (process, serial, requested_at) == (
                waiter.process,
                waiter.serial,
                waiter.requested_at,
            )
            if fence:
                assert process in SUBSCRIBED
                assert model.now - requested_at < waiter.grant_window
                self.record_grant(waiter, fence)

    def record_grant(self, attempt, fence):
        assert fence > self.highest_fence
        self.highest_fence = fence
        self.model.grant_lease(attempt, fence)

    def finish_step(self, attempt=None):
        self.assert_waiters_notified()
        assert not self.unread
        if attempt in self.open and attempt.ended:
            self.open.remove(attempt)
            self.finished.append(attempt)
            self.free_ids.append(attempt.id)

    def get_server_id(self, attempt):
        return self.servers.get(attempt.process, "-")

    def send_acquire(self, attempt, max_queue):
        spec = f"{attempt.limit} {attempt.lease} {attempt.min_hold} {attempt.grant_window} 1 host "
        is_first = not self.redis.exists(KEY)
        reply = self.send_request(
            "acquire", attempt.id, attempt.serial, spec, max_queue, self.get_server_id(attempt)
        )
        expected = self.model.acquire(attempt, max_queue)
        if expected == "busy":
            assert reply[0] == self.has_dead_holder and isinstance(reply[1], bytes)
        elif expected != "granted":
            has_dead_holder, requested_at, next_expiry, position, newly_queued, *_holder = reply
            assert has_dead_holder == self.has_dead_holder
            assert self.redis.hget(KEY, f"q{position}").decode() == attempt.id
            assert (requested_at, newly_queued) == (self.model.now, expected == "queued")
            assert 0 < next_expiry <= min(h.expires for h in self.model.holders) - requested_at
        elif attempt.fence:
            assert reply == self.model.renew(attempt)
        else:
            assert (reply < 0) == is_first
            self.record_grant(attempt, abs(reply))
        self.finish_step(attempt)

    @rule(
        process=st.sampled_from([*SUBSCRIBED, *UNSUBSCRIBED, "dead"]),
        limit=st.sampled_from([1, 1, 1, 0, 0, 2, 3]),
        lease=st.sampled_from([2 * SECOND, 30 * SECOND, 300 * SECOND]),
        min_hold=st.sampled_from([0, 0, 0, 5 * SECOND, 100 * SECOND]),
        max_queue=max_queues,
    )
    def start_attempt(self, process, limit, lease, min_hold, max_queue):
        serial = next(self.serials)
        attempt_id = f"{process}:{serial}"
        if free := [
            attempt_id for attempt_id in self.free_ids if attempt_id.startswith(f"{process}:")
        ]:
            self.free_ids.remove(attempt_id := free[-1])
        grant_window = 0 if min_hold else lease // 10
        self.open.append(Attempt(process, attempt_id, serial, limit, lease, min_hold, grant_window))
        self.send_acquire(self.open[-1], max_queue)

    @rule(
        process=st.sampled_from([*SUBSCRIBED, "dead"]),
        limits=st.sampled_from([(1, 1, 1), (0, 1, 0, 0), (2, 2, 2), (3, 1, 3)]),
    )
    def start_several_attempts(self, process, limits):
        for limit in limits:
            self.start_attempt(process, limit, 30 * SECOND, 0, -1)

    @precondition(lambda self: self.open)
    @rule(index=indexes, max_queue=max_queues)
    def resend_acquire(self, index, max_queue):
        self.send_acquire(select_item(self.open, index), max_queue)

    @precondition(lambda self: self.open)
    @rule(index=indexes)
    def renew_attempt(self, index):
        self.send_renewal(select_item(self.open, index))

    def send_renewal(self, attempt):
        reply = self.send_request(
            "renew", attempt.id, attempt.serial, attempt.lease, 0, self.get_server_id(attempt)
        )
        assert max(reply, 0) == self.model.renew(attempt)  # -1 follows a forced release
        self.finish_step()

    @precondition(lambda self: self.open)
    @rule(index=indexes, used=st.booleans(), twice=st.booleans())
    def release_attempt(self, index, used, twice):
        attempt = select_item(self.open, index)
        keep = used and attempt.min_hold > 0
        for _ in range(1 + twice):
            reply = self.send_request("release", attempt.id, attempt.serial, int(keep))
            assert max(reply, 0) == self.model.release(attempt, keep)
            self.finish_step(attempt)

    @rule()
    def release_all(self):
        while self.open:
            self.release_attempt(0, used=False, twice=False)
        self.deliver_stale_requests()

    @precondition(lambda self: self.model.queue)
    @rule()
    def cancel_first_waiter(self):
        self.send_acquire(self.model.queue[0], max_queue=0)

    @rule(process=st.sampled_from(SUBSCRIBED), seconds=st.sampled_from([0, 1, 3]))
    def acquire_and_release(self, process, seconds):
        self.start_attempt(process, 1, 2 * SECOND, 0, -1)
        self.deliver_stale_requests()
        self.advance_clock(seconds)
        self.release_attempt(-1, used=True, twice=True)

    def get_recognizable_attempts(self):
        """Return the finished attempts whose id still has a tombstone or a later entry."""
        model, soon = self.model, self.model.now + 1000
        at_risk = model.dropped.copy()
        for holder in model.holders:
            if holder.expires <= soon:
                at_risk += [holder, *model.queue]
        at_risk += [waiter for waiter in model.queue if waiter.process in model.dead_processes]
        forgotten = {attempt.id for attempt in at_risk}
        return [
            a for a in self.finished if soon - a.ended < TOMBSTONE_TTL and a.id not in forgotten
        ]

    @precondition(lambda self: self.finished)
    @rule()
    def deliver_stale_requests(self):
        for attempt in self.get_recognizable_attempts()[-2:]:
            self.send_acquire(attempt, -1)
            self.send_renewal(attempt)
            self.send_request("release", attempt.id, attempt.serial, int(attempt.min_hold > 0))
            self.finish_step()

    @precondition(lambda self: self.model.holders)
    @rule(index=indexes, twice=st.booleans())
    def force_release(self, index, twice):
        fence = select_item(self.model.holders, index).fence or 1
        request = f"operator:{next(self.serials)}"
        reply = self.send_request("force_release", request, fence)
        ended = [holder for holder in self.model.holders if holder.fence == fence]
        assert reply == len(ended)
        for holder in ended:
            process, serial = self.unread.pop(0)
            assert serial == holder.serial
            assert process == holder.process or holder.id == "kept"
        self.model.drop_attempts(ended)
        self.finish_step()
        if twice:
            assert self.send_request("force_release", request, fence) == reply
            self.finish_step()

    @rule(seconds=st.sampled_from([0.1, 0.3, 0.9, 1, 2, 6, 11, 31, 400]))
    def advance_clock(self, seconds):
        self.model.now += int(seconds * SECOND)
        if 0 < self.get_key_expiry() <= self.model.now:
            assert all(holder.expires <= self.model.now for holder in self.model.holders)
            self.redis.delete(KEY)
            self.model.drop_attempts(self.model.holders + self.model.queue)

    def get_key_expiry(self):
        """Return the key's expiry time, or 0 if the key does not exist."""
        (seconds, micros), ttl = self.redis.pipeline().time().pttl(KEY).execute()
        assert ttl != -1, "the key would never expire"
        return seconds * SECOND + micros + ttl * 1000 if ttl > 0 else 0

    @invariant()
    def assert_redis_matches_model(self):
        entries = {
            field.decode(): value.decode().split()
            for field, value in self.redis.hgetall(KEY).items()
            if b":" in field
        }
        waiting = sorted((int(e[4]), int(e[1])) for e in entries.values() if e[0] == "W")
        assert [serial for _, serial in waiting] == [w.serial for w in self.model.queue]
        holding = {(int(e[1]), int(e[3]), int(e[4])) for e in entries.values() if e[0] in "HRK"}
        assert holding == {(h.serial, h.expires, h.fence) for h in self.model.holders}

    @invariant()
    def assert_holders_are_compatible(self):
        limits = [holder.limit for holder in self.model.holders]
        if len(limits) > 1 and any(limits):
            assert min(limits) > 1
            assert len(limits) <= max(limits)

    @invariant()
    def assert_key_expires_after_holders(self):
        expiry = self.get_key_expiry()
        assert all(holder.expires < expiry for holder in self.model.holders)
        if not self.model.holders:
            assert expiry <= self.model.now + 61 * SECOND


def select_item(items, index):
    return items[index % len(items)]


@pytest.fixture
def servers(redis_server):
    with redis_server.create_client(db=1) as redis, redis.pubsub() as messages:
        # A pattern sees every message without counting in PUBSUB NUMSUB.
        messages.psubscribe("model:wake:*")
        messages.subscribe(*(f"model:wake:{process}" for process in SUBSCRIBED))
        messages.subscribe(*(f"model:alive:{process}" for process in SUBSCRIBED))
        yield redis, messages


def test_scripts_match_reference_model(servers):
    run_state_machine_as_test(
        seed(6)(lambda: LockStateMachine(*servers)),
        settings=settings(
            max_examples=40,
            stateful_step_count=40,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.parametrize(
    ("process", "lease", "seconds", "granted"),
    [
        pytest.param("b", 30, 0, True, id="fresh"),
        pytest.param("unsubscribed", 30, 0, False, id="not subscribed"),
        pytest.param("b", 30, 0.3, False, id="no recent activity"),
        pytest.param("b", 1, 0.2, False, id="request older than grant_window"),
        pytest.param("b", 30, -5, True, id="clock stepped back"),
    ],
)
def test_only_responsive_waiter_is_granted_lease_by_message(
    servers, process, lease, seconds, granted
):
    lock = LockStateMachine(*servers)
    lock.start_attempt("a", 1, 30 * SECOND, 0, -1)
    lock.start_attempt(process, 1, lease * SECOND, 0, -1)
    lock.advance_clock(seconds)
    lock.release_attempt(0, used=True, twice=False)
    assert [bool(holder.fence) for holder in lock.model.holders] == [granted]


@pytest.mark.parametrize("seconds", [-5, 11], ids=["clock stepped back", "sweep due"])
def test_free_lock_gets_higher_fence_and_deletes_old_tombstones(servers, seconds):
    lock = LockStateMachine(*servers)
    lock.acquire_and_release("a", 0)
    lock.start_attempt("b", 1, 30 * SECOND, 0, -1)
    lock.advance_clock(seconds)
    lock.release_attempt(0, used=True, twice=False)
    lock.start_attempt("b", 1, 30 * SECOND, 0, -1)
    assert lock.model.holders[0].fence == lock.highest_fence
    assert lock.redis.hexists(KEY, "a:1") == (seconds < 0)


@pytest.mark.parametrize(
    ("process", "min_hold", "renews", "expected_ttl"),
    [
        pytest.param("dead", 0, False, 2, id="dead"),
        pytest.param("dead", 5, False, 4, id="dead, with min_hold"),
        pytest.param("dead", 0, True, 30, id="renewed after shortening"),
        pytest.param("a", 0, False, 29, id="subscribed"),
        pytest.param("unsubscribed", 0, False, 29, id="never verified"),
        pytest.param("restarted", 0, False, 29, id="verified by another server"),
    ],
)
def test_only_dead_process_lease_is_shortened(servers, process, min_hold, renews, expected_ttl):
    lock = LockStateMachine(*servers)
    lock.start_attempt(process, 1, 30 * SECOND, min_hold * SECOND, -1)
    lock.advance_clock(1)
    lock.start_attempt("b", 1, 30 * SECOND, 0, -1)
    if renews:
        lock.renew_attempt(0)
    lock.assert_redis_matches_model()
    assert round((lock.model.holders[0].expires - lock.model.now) / SECOND) == expected_ttl
