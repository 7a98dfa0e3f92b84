"""`lock_unique`: the lifecycle of a claim, from the send to the end of the run."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from distlock._conf.process import get_process
from distlock._holds.state import HoldState
from distlock._logging import logger
from distlock._redis.clock import monotonic
from distlock.exceptions import LockUnavailable

from .claims import QUEUED, RUNNING, Claim, ExistingClaim
from .policy import Policy

type Headers = dict[str, Any]

#: The header with the value "<token> <claim name>", so the worker never recomputes the name.
CLAIM_HEADER = "distlock_claim"
#: The header that numbers a message copy, which is sent if the original message may be lost.
COPY_HEADER = "distlock_copy"
#: Seconds to wait for another caller to publish its message, before sending a copy.
SEND_TIMEOUT = 1.0


class ClaimRequest(NamedTuple):
    """The claim to acquire when a message is published. The outbox stores these fields."""

    name: str
    task_name: str
    #: Seconds until the message is due (`due_in`), and until its claim expires (`lifetime`).
    due_in: float
    lifetime: float
    even_if_duplicate: bool

    def publish_message(
        self,
        publish: Callable[[str, Headers], str | None],
        task_id: str,
        previous_token: str = "",
        is_pending: Callable[[ExistingClaim], bool] | None = None,
    ) -> str | None:
        """Acquire the claim, replacing `previous_token`, and call `publish(task_id, headers)`.

        For a duplicate, publish nothing and return the id of the task that has the claim.

        If the broker assigns ids, `task_id` is empty and `publish` returns the id. Such a message
        cannot be copied, so a claim for which `is_pending` returns `False` is replaced.
        """
        claim = Claim.create(self.name)
        # The TTL is short until `confirm()`, so a sender that dies here does not block the task.
        ttl = min(self.lifetime, get_process().settings.lease)
        acquire = partial(claim.acquire, task_id, self.task_name, QUEUED, ttl, previous_token)
        headers: Headers = {}
        should_confirm, copy_number = False, 0
        with suppress_outage():
            if self.even_if_duplicate:
                existing = acquire()
            elif is_pending:
                existing = _acquire_or_replace(acquire, is_pending)
            else:
                existing, copy_number = _acquire_or_copy(acquire)
            should_confirm = copy_number > 0 or not existing
            if existing and copy_number:
                claim, task_id, headers[COPY_HEADER] = existing.claim, existing.task_id, copy_number
            elif existing and not self.even_if_duplicate:
                return existing.task_id
        # Set the header even after an outage: Redis may have stored the claim without replying.
        headers[CLAIM_HEADER] = f"{claim.token} {claim.name}"
        try:
            assigned_id = publish(task_id, headers)
        except BaseException:
            if not copy_number:
                clear_message_claim(headers)
            raise
        if should_confirm:
            with suppress_outage():
                claim.confirm(self.due_in, self.lifetime, assigned_id)
        return None


def _acquire_or_copy(
    acquire: Callable[[], ExistingClaim | None],
) -> tuple[ExistingClaim | None, int]:
    """Call `acquire`. Return the existing claim, and a copy number (0 if no copy is needed)."""
    deadline = monotonic() + SEND_TIMEOUT
    while (existing := acquire()) and existing.status != "trusted":
        if existing.status == "sending" and monotonic() < deadline:
            time.sleep(0.005)
        elif copy_number := existing.claim.allocate_copy():
            return existing, copy_number
    return existing, 0


def _acquire_or_replace(
    acquire: Callable[[], ExistingClaim | None], is_pending: Callable[[ExistingClaim], bool]
) -> ExistingClaim | None:
    """Call `acquire`. Return the existing claim if `is_pending`, or else replace that claim."""
    deadline = monotonic() + SEND_TIMEOUT
    while existing := acquire():
        if not existing.task_id and monotonic() < deadline:
            time.sleep(0.005)
        elif existing.task_id and is_pending(existing):
            break
        else:
            existing.claim.clear()
    return existing


def parse_claim(headers: Headers | None) -> Claim | None:
    if not (headers and CLAIM_HEADER in headers):
        return None
    token, _, name = headers[CLAIM_HEADER].partition(" ")
    return Claim(name, token)


def mark_received(policy: Policy, headers: Headers | None, has_dependents: bool) -> bool:
    """Record delivery for the claim in `headers`. Return `False` if another copy arrived first."""
    if headers and (claim := parse_claim(headers)):
        with suppress_outage():
            is_first = claim.mark_received(headers.get(COPY_HEADER, 0), policy.unique_ttl)
            if not (is_first or has_dependents):
                del headers[CLAIM_HEADER]  # the earlier copy clears the claim
                return False
    return True


def mark_started(
    policy: Policy, headers: Headers | None, task_id: str | None, hold: HoldState
) -> AbstractContextManager[None]:
    """Update the claim in `headers` once `hold` is granted. Return the body's context manager."""
    if not (headers and (claim := parse_claim(headers))):
        return nullcontext()
    if policy.unique != "until_finished":
        claim.clear()
        del headers[CLAIM_HEADER]  # a retry counts as started, so it acquires no claim
        return nullcontext()
    lease = hold.options.first_lease
    claim.acquire(str(task_id), policy.name, RUNNING, lease)
    return claim.keep_alive(lease, lambda: not hold.is_open or bool(hold.losses))


def clear_message_claim(headers: Headers | None) -> None:
    """Clear the claim in `headers`, unless a retry or a deferral has replaced its token."""
    if headers and (claim := parse_claim(headers)):
        del headers[CLAIM_HEADER]
        with suppress_outage():
            claim.clear()


@contextmanager
def suppress_outage() -> Iterator[None]:
    """Log and suppress `LockUnavailable`, so that a failed claim update loses no task or result."""
    try:
        yield
    except LockUnavailable as error:
        logger.warning("A unique task's claim could not be updated. %s", error)
