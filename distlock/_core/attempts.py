"""The client-side state of each attempt to acquire a lock."""

import enum
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import ClassVar

from distlock._redis.clock import monotonic
from distlock._redis.commands import Command, pack_bulk_strings
from distlock._redis.wakeups import Wakeup

from .presence import GRACE_PERIOD, UNKNOWN, Presence
from .scripts import RELEASE, RELEASE_PREFIX, RENEW

SHARED = 0
EXCLUSIVE = 1
NEVER = math.inf
#: Loss reasons, by the return value of state.lua's `get_loss_code()`.
LOSS_REASONS = {0: "Redis no longer has it", -1: "an operator released it"}
TOO_LONG = "it reached max_hold"
#: Messages that make a waiter resend its request. `RESEND` goes to the first waiter for a key, and
#: `REJOIN` to every waiter.
RESEND, REJOIN = (0, 0), (-1, 0)

_THREE_BULK_STRINGS = b"$%d\r\n%b\r\n" * 3


@dataclass(frozen=True, eq=False, slots=True)
class GrantOptions:
    """The options that Redis needs to grant a lock. Durations are seconds."""

    limit: int = EXCLUSIVE
    lease: float = 0
    max_hold: float = math.inf
    min_hold: float = 0
    max_waiters: int = -1
    #: Whether a waiter must confirm a hand-off with a request of its own.
    confirm: bool = False
    first_lease: float = field(init=False)
    packed: bytes = field(init=False)
    packed_max_queue: bytes = field(init=False)

    def __post_init__(self) -> None:
        lease = min(self.lease, self.max_hold)
        # A lease granted by message is measured from the waiter's last request, so Redis grants
        # by message only while that request is less than `grant_window` old.
        grant_window = 0 if self.confirm or self.min_hold else lease / 10
        durations = map(to_microseconds, (lease, self.min_hold, grant_window))
        object.__setattr__(self, "first_lease", lease)
        object.__setattr__(self, "packed", b"%d %d %d %d " % (self.limit, *durations))
        object.__setattr__(self, "packed_max_queue", pack_bulk_strings(b"%d" % self.max_waiters))


def to_microseconds(seconds: float) -> int:
    return math.ceil(seconds * 1e6)


class Phase(enum.Enum):
    ACQUIRING = enum.auto()
    HELD = enum.auto()
    RELEASING = enum.auto()  # by the holder
    RELEASING_IN_BACKGROUND = enum.auto()  # by the renewer thread


ACQUIRING, HELD, RELEASING, RELEASING_IN_BACKGROUND = Phase


class Attempt:
    """One attempt to acquire one lock name. Times are on the monotonic clock."""

    #: Incremented for each loss in this process, so that one comparison checks many attempts.
    losses: ClassVar[int] = 0

    #: The attempt's id in Redis. Consecutive attempts reuse an id, and differ in `serial`.
    id: bytes
    serial = 0
    #: `key`, `id` and `serial` as RESP bulk strings.
    packed: bytes
    #: The owning thread or task, which cannot release its held locks while this attempt waits.
    owner: Hashable = None
    #: When the renewer must next process this attempt.
    due_at = NEVER
    #: Whether guarded code ran. Releasing an unused grant ignores `min_hold`.
    used = False
    #: The subscription whose server id was sent in the attempt's last request.
    presence = UNKNOWN

    # State while waiting.
    wakeup: Wakeup | None = None
    #: A grant as (timestamp of the granted request, fence), or `RESEND` or `REJOIN`.
    message: tuple[int, int] | None = None
    was_queued = is_rejoining = False
    position = 0
    queued_at = NEVER
    #: The deadlock cycle, if this attempt was selected as its victim.
    cycle: tuple[tuple[str, str], ...] = ()
    #: Returns the lock names that the caller will acquire next.
    next_names: Callable[[], Iterable[str]] = tuple

    # State while held.
    fence = 0
    granted_at = 0.0
    #: Whether Redis recorded no other holder in the preceding ten seconds.
    is_first = False
    #: When the last confirmed request was *sent*, which is a lower bound on the lease's start.
    confirmed_at = 0.0
    deadline = NEVER
    #: When the renewer releases the attempt because all of its holds are idle.
    idle_deadline = NEVER

    # State of the renewer.
    is_in_flight = False
    #: Whether `report_long_hold` has been scheduled.
    overdue = False
    release_deadline = NEVER
    last_renewal_at = 0.0
    #: When to call `report_stall`.
    stall_deadline = NEVER

    def __init__(self, name: str, key: bytes, options: GrantOptions, label: bytes) -> None:
        self.name = name
        self.key = key
        self.options = options
        self.label = label
        self.phase = ACQUIRING
        #: Whether Redis may have dropped the hold. If so, the renewer sends a renewal immediately.
        self.needs_recheck = False
        self.loss: str | None = None

    def is_lost(self) -> bool:
        if self.loss is None and (now := monotonic()) >= self.deadline:
            self.expire_lease(now)
        return self.loss is not None

    def get_verification_time(self) -> float:
        """Return the latest time at which the lease is known not to have been shortened."""
        presence, confirmed_at = self.presence, self.confirmed_at
        is_continuous = presence.since <= confirmed_at < presence.verified_at
        return presence.verified_at if is_continuous else confirmed_at

    def get_verified_deadline(self) -> float:
        return min(self.deadline, self.get_verification_time() + GRACE_PERIOD)

    def is_referenced(self) -> bool:
        """Return whether any code can still release this attempt. Renewal stops on `False`."""
        return True

    def discard_after_fork(self) -> None:
        self.mark_lost("it belongs to the parent process")

    def mark_lost(self, reason: str) -> None:
        if self.loss is None:
            self.loss = reason
            Attempt.losses += 1

    def expire_lease(self, now: float) -> None:
        has_reached_max_hold = now >= self.granted_at + self.options.max_hold * 0.99
        self.mark_lost(TOO_LONG if has_reached_max_hold else "its lease ran out")

    def get_next_lease(self, now: float) -> float:
        return min(self.options.lease, self.granted_at + self.options.max_hold - now)

    def confirm_lease(self, sent_at: float, lease: float) -> None:
        self.confirmed_at = sent_at
        self.deadline = sent_at + lease
        self.due_at = sent_at + self.options.first_lease / 3

    def apply_renewal(self, fence: int, sent_at: float, lease: float) -> None:
        if self.phase is not HELD or self.is_lost():
            return
        if fence <= 0:
            self.mark_lost(LOSS_REASONS[fence])
        elif sent_at > self.confirmed_at:
            self.confirm_lease(sent_at, lease)
        self.fence = max(self.fence, fence)

    def create_renew_command(self, lease: float, presence: Presence, min_fence: int = 0) -> Command:
        self.presence = presence
        duration = to_microseconds(lease)
        return RENEW(self.key, self.id, self.serial, duration, min_fence, presence.server)

    def create_release_command(self) -> Command:
        keep = b"$1\r\n1\r\n" if self.options.min_hold and self.used else b"$1\r\n0\r\n"
        return self.key, RELEASE_PREFIX + self.packed + keep, RELEASE

    def notify_waiter(self, message: tuple[int, int]) -> None:
        self.message = message
        if wakeup := self.wakeup:
            wakeup.set()

    def report_loss(self) -> None:
        """Report the loss. This runs on the reporter thread, and may block."""

    def report_takeover(self, holder: str) -> None:
        """Report that the acquire request found `holder`'s lease expired. This must not block."""

    def report_stall(self) -> None:
        """Report that `stall_deadline` passed. This runs on the renewer, and must not block."""

    def report_long_hold(self) -> None:
        """Report a long hold. This runs on the reporter thread, and may block."""


class AttemptTable(dict[int, Attempt]):
    """A process's unfinished attempts, by serial."""

    def __init__(self, process_id: bytes) -> None:
        self._process_id = process_id
        self._serials = itertools.count(1)
        self._free_ids: list[bytes] = []

    def register_attempt(self, attempt: Attempt) -> None:
        attempt.serial = serial = next(self._serials)
        try:
            attempt.id = self._free_ids.pop()
        except IndexError:
            attempt.id = b"%b:%d" % (self._process_id, serial)
        key, id_, number = attempt.key, attempt.id, b"%d" % serial
        attempt.packed = _THREE_BULK_STRINGS % (len(key), key, len(id_), id_, len(number), number)
        self[serial] = attempt

    def remove_attempt(self, attempt: Attempt) -> None:
        """Remove `attempt` and reuse its id. Redis must have no live entry for `attempt`."""
        if self.pop(attempt.serial, None):
            self._free_ids.append(attempt.id)
