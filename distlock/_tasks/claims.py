"""Claims: Redis records that indicate that a unique task is already queued or running.

A claim belongs to one message, identified by a random token. The task id is not sufficient, since
a retry reuses the id of the current run, and is sent before that run ends.

A queued claim is "trusted" from the publication of its message until `TRUST_PERIOD` after the ETA.
Otherwise a caller sends a copy of the message, and the first copy that a worker receives runs.

Claims only deduplicate. Locks provide mutual exclusion, so a lost claim causes one extra run.
"""

import math
import secrets
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any, NamedTuple, Self

from distlock._conf.process import get_process
from distlock._conf.text import normalize_text
from distlock._core.presence import GRACE_PERIOD
from distlock._core.scripts import read_core_lua
from distlock._inspection.locks import scan_keys
from distlock._redis.clock import monotonic
from distlock._redis.commands import Command, Script, create_command, decode, encode, read_lua
from distlock._redis.server import Request

QUEUED, RUNNING = "queued", "running"
#: Seconds after its ETA at which a message that has not started is assumed to be lost.
TRUST_PERIOD = 100
#: Seconds for which Redis stores a revoked task id.
REVOCATION_TTL = 24 * 3600

_read_lua = partial(read_lua, __package__)
_ACQUIRE = Script(read_core_lua("presence") + _read_lua("claim_read", "claim_acquire"))
_EXTEND = Script(_read_lua("claim_read", "claim_extend"))
_COPY = Script(_read_lua("claim_read", "claim_copy"))
_RECEIVE = Script(_read_lua("claim_read", "claim_receive"))
_FIRST_COPY = Script(_read_lua("first_copy"))
_CLEAR = Script(_read_lua("claim_clear"))
_DESCRIBE = Script(_read_lua("claim_describe"))


@dataclass(frozen=True)
class ClaimInfo:
    name: str
    task_id: str
    task_name: str
    #: "queued" or "running".
    state: str
    since: datetime
    expires_at: datetime


class ExistingClaim(NamedTuple):
    """A claim that belongs to another message."""

    claim: Claim
    task_id: str
    #: The delivery status of the claim's message: "trusted", "sending" or "overdue".
    status: str


@dataclass(frozen=True)
class Claim:
    """The claim of the message `token`. `KEY_FUNCTION` is already applied to `name`."""

    name: str
    token: str

    @classmethod
    def create(cls, name: str) -> Self:
        return cls(name, secrets.token_hex(8))

    def acquire(
        self, task_id: str, task_name: str, state: str, ttl: float, previous_token: str = ""
    ) -> ExistingClaim | None:
        """Acquire the claim and return `None`, or return the claim of another message."""
        listeners = get_process().runtime.listeners
        server = listeners.get_presence(get_key("claim", self.name)).server
        fields = encode(task_id), encode(task_name), state, _to_ms(ttl)
        reply = self._run_script(_ACQUIRE, previous_token, *fields, listeners.alive_channel, server)
        token, owner_id, owner_state, status = map(decode, reply)
        if token == self.token:
            return None
        if owner_state == QUEUED and _send_command(_create_revocation_query(owner_id), self.name):
            return self.acquire(task_id, task_name, state, ttl, previous_token=token)
        return ExistingClaim(Claim(self.name, token), owner_id, status)

    def confirm(self, due_in: float, ttl: float, task_id: str | None = None) -> None:
        """Record that the message is published, and extend the claim to `ttl` seconds."""
        new_id = [encode(task_id)] if task_id else []
        self._run_script(_EXTEND, QUEUED, _to_ms(ttl), _to_ms(due_in + TRUST_PERIOD), "", *new_id)

    def allocate_copy(self) -> int:
        """Return the next copy number, or 0 if the message no longer needs a copy."""
        return int(self._run_script(_COPY))

    def mark_received(self, copy_number: int, ttl: float) -> bool:
        """Return whether `copy_number` (0 for the original) is the first copy to reach a worker."""
        copy_count = self._run_script(_RECEIVE, _to_ms(TRUST_PERIOD))
        if copy_count == copy_number == 0:
            return True
        has_copies = int(copy_number > 0 or copy_count > 0)
        command = _FIRST_COPY(get_key("copies", self.token), copy_number, _to_ms(ttl), has_copies)
        return int(_send_command(command, self.name)) == copy_number

    def clear(self) -> None:
        _send_command(_CLEAR(get_key("claim", self.name), "token", self.token), self.name)

    @contextmanager
    def keep_alive(self, lease: float, is_finished: Callable[[], bool]) -> Iterator[None]:
        """Renew a running claim for `lease` seconds at a time, until `is_finished()` is true."""
        runtime, key = get_process().runtime, get_key("claim", self.name)
        interval = min(lease, GRACE_PERIOD) / 4

        def renew_claim() -> None:
            if is_finished():
                runtime.renewer.repeating.pop(renew_claim, None)
                return
            server = runtime.listeners.get_presence(key).server
            renewal = _EXTEND(key, self.token, RUNNING, _to_ms(lease), _to_ms(GRACE_PERIOD), server)
            runtime.router.submit(Request(renewal, monotonic() + interval, lambda reply: None))

        runtime.renewer.schedule_periodic(renew_claim, interval)
        try:
            yield
        finally:
            runtime.renewer.repeating.pop(renew_claim, None)

    def _run_script(self, script: Script, *args: object) -> Any:
        return _send_command(script(get_key("claim", self.name), self.token, *args), self.name)


def list_claims(search: str = "") -> list[ClaimInfo]:
    """Return the claims whose name or task id contains `search`, sorted by name."""
    runtime, query = get_process().runtime, normalize_text(search.strip())
    claims = {
        claim.name: claim
        for server in runtime.get_primaries()
        for keys in scan_keys(runtime, server, get_key("claim", ""))
        for claim in _describe_claims(list(keys.values()))
        if query in normalize_text(claim.name) or query in normalize_text(claim.task_id)
    }
    return [claims[name] for name in sorted(claims)]


def clear_claim(name: str, task_id: str) -> bool:
    """Clear the claim `name` if `task_id` owns it, and return whether the claim was cleared."""
    return bool(_send_command(_CLEAR(get_key("claim", name), "task_id", encode(task_id)), name))


def mark_revoked(task_ids: Iterable[str]) -> None:
    """Invalidate the queued claims of `task_ids` by id, since no index maps ids to claims."""
    keys = [get_key("revoked", task_id) for task_id in task_ids]
    commands = [create_command("SET", key, "", "EX", REVOCATION_TTL, key=key) for key in keys]
    get_process().runtime.call_all(commands)


def _describe_claims(names: list[str]) -> Iterator[ClaimInfo]:
    runtime = get_process().runtime
    replies = runtime.call_all([_DESCRIBE(get_key("claim", name)) for name in names])
    now, claims = datetime.now(UTC), []
    for name, reply in zip(names, replies, strict=True):
        if reply:
            task_id, task_name, state = map(decode, reply[:3])
            since = datetime.fromtimestamp(int(reply[3]), UTC)
            expires_at = now + timedelta(milliseconds=reply[4])
            claims.append(ClaimInfo(name, task_id, task_name, state, since, expires_at))
    revocations = runtime.call_all([_create_revocation_query(claim.task_id) for claim in claims])
    for claim, is_revoked in zip(claims, revocations, strict=True):
        if not is_revoked or claim.state == RUNNING:
            yield claim


def _create_revocation_query(task_id: str) -> Command:
    key = get_key("revoked", task_id)
    return create_command("EXISTS", key, key=key)


def get_key(kind: str, name: str) -> bytes:
    return get_process().runtime.prefix + encode(f":{kind}:{name}")


def _to_ms(seconds: float) -> int:
    return max(1, math.ceil(seconds * 1000))


def _send_command(command: Command, name: str) -> Any:
    return get_process().runtime.call(command, name)
