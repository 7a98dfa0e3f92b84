"""The lifecycle of a hold."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Final, Literal, NamedTuple, Protocol
from weakref import ref

from django.db.models import Model
from django.utils.functional import cached_property

from distlock._async import run_in_thread
from distlock._conf.options import ALL_DATABASES, Options
from distlock._conf.process import detect_fork, get_process
from distlock._conf.settings import apply_defaults
from distlock._core.attempts import EXCLUSIVE, Attempt
from distlock._dispatch import send_pending_signals
from distlock._events import Event, emit
from distlock._redis.clock import monotonic
from distlock._redis.wakeups import Wakeup
from distlock.exceptions import LockLost

from . import scope
from .grant import Grant

if TYPE_CHECKING:
    from distlock._db.transaction import Transaction
    from distlock._db.typed import Connection


class Status(enum.Enum):
    OPEN = enum.auto()
    RETAINED = enum.auto()
    RELEASED = enum.auto()


OPEN, RETAINED, RELEASED = Status

type Retainer = Literal["block", "response"] | Transaction
BLOCK: Final = "block"
RESPONSE: Final = "response"


class Atomic(Protocol):
    """A transaction or savepoint that a hold has opened."""

    connection: Connection
    is_async: bool

    async def end(self, error: BaseException | None) -> None: ...

    def abort(self) -> None: ...


class BlockEntry(NamedTuple):
    """A model instance, with its loaded and its unsaved values at the start of a block."""

    instance: Model
    loaded: dict[str, object]
    unsaved: dict[str, object]


NO_INSTANCES: Mapping[str, list[BlockEntry]] = frozendict()


class _HoldReference(ref["HoldState"]):
    """A grant's weak reference to a hold. The callback runs only if the hold was never released.

    `__del__` would run for every hold, and would swallow an interrupt raised during the call.
    """

    __slots__ = ("grants",)
    grants: list[Grant]

    def release_grants(self) -> None:
        for grant in self.grants:
            grant.remove_hold(self)
            grant.release_if_unreferenced()


class HoldState:
    """One acquisition of a `Lock`. It is released when the last of its `retainers` is removed.

    OPEN      From creation, before `acquire_hold()`, so an interrupt can always call `abort()`.
              The block retains the hold, or later a response that has yet to render or stream.
              The hold guards the queries in its scope.
    RETAINED  After `exit_hold()` or `abort()`, while a transaction that was open at the exit, or
              that ran a guarded query, retains the hold. Each transaction reopens the hold for its
              `on_commit` callbacks, and then removes itself from `retainers`.
    RELEASED  No retainer remains. Each grant that no other hold shares is released in Redis.

    A loss is not a status: it is recorded on a grant, and can be detected in any status.
    """

    status = OPEN
    #: The name of the view or task that acquired the hold. Nested holds inherit the label.
    label = b""

    #: A weak reference to the bound `__exit__` of the hold's `with` statement. See `blocks.py`.
    exit_watcher: object = None
    #: Outside a `with` statement, the `Hold` that the caller must release, and its creation time.
    handle: ref[object] | None = None
    handle_created_at = -math.inf
    #: The task that exited the hold, to detect a thread that outlives the task's cancellation.
    exited_by: ref[object] | None = None

    #: The transaction of `atomic=True`.
    atomic: Atomic | None = None
    #: Every transaction that the hold has opened and not cleanly ended, outermost first.
    open_atomics: tuple[Atomic, ...] = ()
    #: The error message for `exit_hold()`, if `atomic` was rolled back before the block ended.
    abort_reason = ""
    #: Whether the hold's block ends directly after its transaction.
    ends_with_transaction = False
    #: Whether the last guarded transaction or write committed, which makes a later loss harmless.
    has_committed = False
    #: Whether any guarded write has committed, which makes a retry of the block unsafe.
    has_written = False

    #: The model instances that the block has locked, by the lock name of their row.
    instances: Mapping[str, list[BlockEntry]] = NO_INSTANCES
    #: Callbacks that run in order after the release.
    after_release: tuple[Callable[[], object], ...] = ()

    #: The earliest lease deadline of `grants`, valid while `Attempt.losses == _loss_count`.
    safe_until = 0.0
    _loss_count = -1
    #: Monotonic time until which no waiter can have shortened a grant's lease.
    _verified_until = 0.0

    def __init__(self, options: Options) -> None:
        process = get_process()
        self.options = apply_defaults(options, process.settings)
        self.runtime = process.runtime
        self.key_function = process.settings.key_function
        self.owner = scope.get_current_owner()
        self.retainers: set[Retainer] = {BLOCK}
        self.grants: list[Grant] = []
        reference = _HoldReference(self, _HoldReference.release_grants)
        reference.grants = self.grants
        self._references = [reference]

    # Transitions

    def close(self) -> None:
        """Remove the block and the response from `retainers`."""
        if self.status is OPEN:
            self.status = RETAINED
        self.retainers.discard(BLOCK)
        self.retainers.discard(RESPONSE)

    def reopen(self) -> None:
        """Reopen the hold to guard an `on_commit` callback of a transaction that retains it."""
        self.status, self.ends_with_transaction = OPEN, True
        self.retainers.add(BLOCK)

    def mark_released(self) -> None:
        self.status = RELEASED

    def detach_grants(self) -> list[Grant]:
        """Return the grants that no other hold shares, which the caller must now release."""
        self.status = RELEASED
        # `pop()` is atomic, since two threads may end the hold's last transactions concurrently.
        try:
            reference = self._references.pop()
        except IndexError:
            return []
        return [grant for grant in self.grants if grant.remove_hold(reference)]

    def abort(self, *unused: object) -> None:
        """Roll back and close, from any point of an acquisition or exit. Do not wait for Redis."""
        detect_fork()
        self.exit_watcher = None
        try:
            self.abort_atomics()
        finally:
            self.close()
            scope.remove_hold(self)
            if not self.is_retained():
                self.release_in_background()
            for transaction in self.get_transactions():
                transaction.detach_block(self, has_failed=True)

    def abort_atomics(self) -> None:
        self.atomic = None
        while self.open_atomics and self.status is not RELEASED:
            self.open_atomics[-1].abort()
            self.open_atomics = self.open_atomics[:-1]

    def release_in_background(self) -> None:
        """Release the grants regardless of `retainers`, or complete an interrupted release."""
        self.detach_grants()
        for grant in self.grants:
            grant.remove_hold(ref(self))
            grant.release_if_unreferenced()
        if self.after_release:
            self.runtime.renewer.report(partial(run_release_callbacks, [self]))

    def is_retained(self) -> bool:
        if self.status is not RETAINED:
            return self.status is OPEN
        # An interrupt may have prevented a finished transaction from removing itself.
        return any([transaction.is_active() for transaction in self.get_transactions()])  # noqa: C419

    def get_transactions(self) -> list[Transaction]:
        return [retainer for retainer in list(self.retainers) if not isinstance(retainer, str)]

    @property
    def is_open(self) -> bool:
        return self.status is OPEN

    # Grants

    @property
    def name(self) -> str:
        return self.grants[0].name

    @property
    def losses(self) -> set[str]:
        """The loss reason of each lost grant."""
        return {grant.loss or "" for grant in self.grants if grant.is_lost()}

    @cached_property
    def exclusive_grants(self) -> list[Grant]:
        """The grants that can be fenced."""
        return [grant for grant in self.grants if grant.options.limit == EXCLUSIVE]

    @cached_property
    def committed_aliases(self) -> set[str]:
        """The aliases in which the fences of all `exclusive_grants` are known to be committed."""
        return set()

    @cached_property
    def check_sql(self) -> dict[tuple[str, str], str]:
        """Caches the SQL that checks the hold's committed fences, by alias and table."""
        return {}

    def add_grant(self, grant: Grant) -> None:
        self.grants.append(grant)
        grant.holds.extend(self._references)

    def add_instance(self, name: str, entry: BlockEntry) -> None:
        if not isinstance(self.instances, dict):
            self.instances = {}
        self.instances.setdefault(name, []).append(entry)

    def is_first_recent_grant(self) -> bool:
        """Return whether Redis saw no other hold on these names in the previous ten seconds."""
        return all(grant.is_first and len(grant.holds) == 1 for grant in self.grants)

    def is_fence_pending(self, name: str) -> bool:
        """Return whether `name` is held and its fence is not yet written to any database."""
        return any(grant.name == name and not grant.accepted_fences for grant in self.grants)

    def is_opening_transaction(self, connection: Connection) -> bool:
        return bool(self.open_atomics) and self.open_atomics[-1].connection is connection

    def guards_database(self, alias: str) -> bool:
        return self.options.using in (ALL_DATABASES, alias)

    def check(self) -> None:
        """Raise `LockLost` if the hold is lost or released. This usually takes constant time."""
        loss_count = Attempt.losses
        if loss_count != self._loss_count or monotonic() >= self.safe_until:
            for grant in self.grants:
                grant.check()
            self.safe_until = min([grant.deadline for grant in self.grants])
            self._loss_count = loss_count
        if self.status is RELEASED:
            raise LockLost(self.name, "it has been released")

    async def verify_lease(self, wakeup_type: type[Wakeup], deadline: float) -> None:
        """As `check`, but wait for Redis to confirm a lease that a waiter may have shortened."""
        self.check()
        if monotonic() >= self._verified_until:
            for grant in self.grants:
                await grant.runtime.wait_until_verified(grant, wakeup_type, deadline)
            self.check()
            self._verified_until = min([grant.get_verified_deadline() for grant in self.grants])


async def release_holds(holds: Sequence[HoldState], wakeup_type: type[Wakeup]) -> None:
    """Release `holds`, which have no retainers. Then send their signals and run their callbacks."""
    grants = [grant for hold in holds for grant in hold.detach_grants()]
    unreleased = iter(grants)
    try:
        for grant in unreleased:
            if not await grant.runtime.release(grant, wakeup_type):
                break  # another timeout for each name would stall the caller
    finally:
        for grant in unreleased:
            grant.runtime.renewer.release_in_background(grant)
    for grant in grants:
        if not grant.granted_at:  # the acquisition of `grant` was interrupted
            continue
        if grant.loss and wakeup_type.blocking:
            grant.report_loss()
        elif grant.loss:
            grant.runtime.renewer.report(grant.report_loss)
        held_for = monotonic() - grant.granted_at
        emit(Event("released", grant, grant.fence, 0, held_for, bool(grant.loss)))
        if grant.pending_signals:
            await send_pending_signals(grant, wakeup_type)
    for hold in holds:
        if hold.after_release:
            await run_in_thread(wakeup_type, run_release_callbacks, holds)
            break


def run_release_callbacks(holds: Sequence[HoldState]) -> None:
    """Call the `after_release` callbacks of `holds`, even after one of them raises."""
    with ExitStack() as stack:
        for hold in reversed(holds):
            callbacks, hold.after_release = hold.after_release, ()
            for callback in reversed(callbacks):
                stack.callback(callback)
