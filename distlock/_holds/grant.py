"""One lock name, as granted to its owner. Re-entrant holds share a single grant."""

import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING
from weakref import ref

from distlock._core.attempts import EXCLUSIVE, NEVER, SHARED, Attempt, GrantOptions
from distlock._core.runtime import Runtime
from distlock._events import Event, Source, emit
from distlock._redis.clock import monotonic
from distlock._redis.commands import decode, encode
from distlock.exceptions import LockBusy, LockError, LockLost

if TYPE_CHECKING:
    from distlock._db.backends.base import TransactionId

    from .state import HoldState

#: A weak reference to a thread or an asyncio task.
type Owner = ref[object]
type Identity = tuple[Runtime, Owner, str]

owned_grants: dict[Identity, Grant] = {}


class Grant(Attempt, Source):
    owner: Owner

    #: The number of `holds` whose response is waiting for its client.
    _idle_hold_count = 0
    is_loss_reported = False
    #: Called once `stall_deadline` has passed.
    on_stall: Callable[[], None] | None = None
    #: The ids of the database sessions that have written this grant's fence.
    sessions: tuple[int, ...] = ()

    def __init__(
        self, identity: Identity, options: GrantOptions, template: str | None, label: bytes
    ) -> None:
        self.runtime, self.owner, name = self.identity = identity
        Attempt.__init__(self, name, self.runtime.key_prefix + encode(name), options, label)
        self.template, self.given_name = template, name
        #: Weak references, so that the lease is not renewed for an unreferenced hold.
        self.holds: list[ref[HoldState]] = []
        #: The fence that each alias has accepted, even in a rolled-back transaction.
        self.accepted_fences: dict[str, int] = {}
        #: The aliases in which the accepted fence has been committed.
        self.committed_aliases: set[str] = set()
        #: The vendor and id of each open transaction that has written the fence row.
        self.fence_writers: dict[object, tuple[str, TransactionId]] = {}
        #: Serializes the access of the holder's threads to the fence row.
        self.mutex = threading.RLock()

    def reenter(self, options: GrantOptions) -> None:
        self.check()
        held_limit, new_limit = self.options.limit, options.limit
        is_other_mode = new_limit == EXCLUSIVE or (new_limit == SHARED) != (held_limit == SHARED)
        if held_limit != EXCLUSIVE and is_other_mode:
            kind = "shared" if held_limit == SHARED else "counted"
            raise LockError(
                f"Lock {self.name!r} is already held here as a {kind} lock, and cannot be "
                "upgraded: two holders doing so would deadlock. Acquire the exclusive lock first. "
                "A lock whose block ends inside a transaction is held until that transaction ends."
            )
        self.idle_deadline = NEVER

    def count_idle_holds(self, increment: int) -> None:
        """Add `increment` to the idle count, and set `idle_deadline` if all holds are idle."""
        self._idle_hold_count += increment
        is_idle = self._idle_hold_count >= len(self.holds)
        self.idle_deadline = monotonic() + self.options.lease if is_idle else NEVER

    def is_referenced(self) -> bool:
        for reference in self.holds:  # noqa: SIM110 (a generator's end can swallow an interrupt)
            if (hold := reference()) and hold.is_retained():
                return True
        return False

    def remove_hold(self, hold: ref[HoldState]) -> bool:
        """Remove `hold`. Return `True` if no hold remains, so the caller must release the grant."""
        if hold in self.holds:
            self.holds.remove(hold)
        if self.holds:
            self.count_idle_holds(0)
            return False
        return self.remove_from_owner()

    def remove_from_owner(self) -> bool:
        """Remove the grant from `owned_grants` to prevent re-entry. Return `False` if absent."""
        is_owned = owned_grants.get(self.identity) is self
        return is_owned and bool(owned_grants.pop(self.identity, None))

    def release_if_unreferenced(self) -> None:
        """Release in the background unless a hold is retained. Idempotent, and finaliser-safe."""
        if not self.is_referenced():
            self.remove_from_owner()
            self.runtime.renewer.release_in_background(self)

    def discard_after_fork(self) -> None:
        super().discard_after_fork()
        self.remove_from_owner()
        for reference in self.holds:
            if hold := reference():
                hold.mark_released()

    def check(self) -> None:
        if self.is_lost():
            raise LockLost(self.name, self.loss or "")

    def emit_attempt(self, started_at: float, error: LockBusy | None = None) -> None:
        """Emit the outcome of the acquisition that began at `started_at`."""
        event = Event("acquired", self, self.fence, monotonic() - started_at)
        if self.was_queued:
            self.has_waited = True
            event.holder = self.runtime.holder_history.get_longest_holder(self.key, started_at)
        if error:
            event.kind, event.error, event.ended_at = "busy", error, time.time()
            event.holder = event.holder or error.holder
        elif self.was_queued:
            emit(Event("dequeued", self, waited=event.waited, holder=event.holder))
        emit(event)

    def emit_database_wait(
        self, where: str, waited: float, error: LockBusy | None, holder: str
    ) -> None:
        self.has_waited = True
        event = Event("busy" if error else "waited", self, waited=waited, holder=holder)
        event.where, event.error, event.ended_at = where, error, time.time()
        emit(event)

    def emit_loss(self) -> None:
        emit(Event("lost", self, self.fence, reason=self.loss or ""))

    def report_loss(self) -> None:
        if not self.is_loss_reported:
            self.is_loss_reported = True
            self.emit_loss()

    def report_takeover(self, holder: str) -> None:
        emit(Event("takeover", self, holder=holder))

    def report_stall(self) -> None:
        if callback := self.on_stall:
            callback()

    def report_ended_session(self, using: str, session: int) -> None:
        event = Event("session_ended", self, self.fence, using=using, session=session)
        self.runtime.renewer.report(lambda: emit(event))

    def report_long_hold(self) -> None:
        holder = decode(self.label) or repr(self.owner())
        emit(Event("long_hold", self, held_for=monotonic() - self.granted_at, holder=holder))
