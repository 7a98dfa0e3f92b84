"""The one thread that maintains all of a process's attempts.

It renews holds and claims, retries failed releases, makes waiters poll, and aborts overdue reads.
The thread never blocks on Redis or runs user code, so a slow server or receiver cannot delay it.
"""

from collections.abc import Callable
from functools import partial

from distlock._redis.clock import monotonic
from distlock._redis.router import Router
from distlock._redis.server import Request
from distlock._redis.threads import BatchThread, logger, start_thread
from distlock._redis.wakeups import create_idle_wakeup

from .attempts import (
    ACQUIRING,
    HELD,
    LOSS_REASONS,
    NEVER,
    REJOIN,
    RELEASING_IN_BACKGROUND,
    RESEND,
    Attempt,
    AttemptTable,
)
from .presence import GRACE_PERIOD, Presence
from .records import is_long

RETRY_DELAY = 0.25
#: Maximum sleep in seconds, so that overdue reads and stalls are detected without a wake-up.
MAX_SLEEP = 0.5
SUSPENDED_SLEEP = 3600.0
#: After this many seconds without a pong, a lease is renewed in case a waiter has shortened it.
MAX_UNVERIFIED_TIME = GRACE_PERIOD / 2


class Renewer:
    def __init__(
        self,
        router: Router,
        attempts: AttemptTable,
        get_presence: Callable[[bytes], Presence],
        on_waiting: Callable[[float], None],
        is_suspended: bool,
    ) -> None:
        self.attempts, self._router, self._get_presence = attempts, router, get_presence
        #: Called with the current time in each iteration in which any attempt waits.
        self._on_waiting = on_waiting
        #: Keys whose queue dropped one local waiter, and so may have dropped other local waiters.
        self.keys_to_rejoin: set[bytes] = set()
        #: Periodic callbacks, each with its [period, next due time].
        self.repeating: dict[Callable[[], None], list[float]] = {}
        self.wakes_at = 0.0
        #: Whether the renewer and the listeners wake only when an attempt requires it.
        self.is_suspended = is_suspended
        #: Whether pub/sub messages are known to arrive.
        self.has_messages = False
        #: Called once `attempts` is empty.
        self.on_idle: Callable[[], None] | None = None
        self._reporter = BatchThread("reporter", _run_callbacks)
        #: Queues a callback for the reporter thread, on which callbacks may block.
        self.report = self._reporter.put
        self._wakeup = create_idle_wakeup()
        self.wake = self._wakeup.set
        self._is_closed = False
        start_thread("renewer", self._run)

    def release_in_background(self, attempt: Attempt) -> None:
        """Schedule `attempt`'s release. This acquires no mutex, so a finalizer may call it."""
        if self.attempts.get(attempt.serial) is attempt:
            attempt.due_at = 0
            attempt.release_deadline = monotonic() + attempt.options.lease
            attempt.phase = RELEASING_IN_BACKGROUND
            self.wake()

    def schedule_periodic(self, callback: Callable[[], None], period: float) -> None:
        """Run `callback`, which must not block, every `period` seconds while in `repeating`."""
        self.repeating[callback] = [period, due_at := monotonic() + period]
        if due_at < self.wakes_at:
            self.wake()

    def close(self) -> None:
        self._is_closed = True
        self._reporter.close()
        self.wake()

    def _run(self) -> None:
        while not self._is_closed:
            # Set `wakes_at` first: `Runtime` reads it during the iteration to decide on a wake-up.
            self.wakes_at = monotonic() + (SUSPENDED_SLEEP if self.is_suspended else MAX_SLEEP)
            try:
                self.wakes_at = self._run_iteration(self.wakes_at)
            except Exception:
                logger.exception("Unexpected error in distlock's renewer thread.")
            if self.on_idle and not self.attempts:
                self.on_idle()
            self._wakeup.sleep(self.wakes_at - monotonic())

    def _run_iteration(self, horizon: float) -> float:
        """Process all due work, and return the next iteration's time, at most `horizon`."""
        now, wake_at = monotonic(), horizon
        for server in self._router.servers:
            wake_at = min(wake_at, server.interrupt_overdue_reads(now))
        for callback, schedule in list(self.repeating.items()):
            if schedule[1] <= now:
                schedule[1] = now + schedule[0]
                callback()
            wake_at = min(wake_at, schedule[1])
        keys_to_rejoin = {self.keys_to_rejoin.pop() for _ in range(len(self.keys_to_rejoin))}
        first_waiters: dict[bytes, Attempt] = {}
        for attempt in list(self.attempts.values()):
            phase = attempt.phase
            if phase is HELD:
                if attempt.idle_deadline <= now:
                    attempt.mark_lost("it made no progress for a whole lease")
                if attempt.stall_deadline <= now:
                    attempt.stall_deadline = NEVER
                    attempt.report_stall()
                if (verify_at := attempt.get_verification_time() + MAX_UNVERIFIED_TIME) <= now:
                    attempt.due_at = min(attempt.due_at, attempt.last_renewal_at + RETRY_DELAY)
                elif verify_at < wake_at:
                    wake_at = verify_at
                is_due = attempt.due_at <= horizon or attempt.deadline <= horizon
                if is_due or attempt.needs_recheck or attempt.loss:
                    self._send_renewal(attempt, now)
                    wake_at = min(wake_at, attempt.due_at, attempt.deadline)
                if attempt.stall_deadline < wake_at:
                    wake_at = attempt.stall_deadline
            elif phase is RELEASING_IN_BACKGROUND:
                self._send_release(attempt, now)
                wake_at = min(wake_at, now + RETRY_DELAY)
            elif phase is ACQUIRING and attempt.wakeup:
                if attempt.key in keys_to_rejoin:
                    attempt.notify_waiter(REJOIN)
                elif attempt.position < first_waiters.setdefault(attempt.key, attempt).position:
                    first_waiters[attempt.key] = attempt
        if first_waiters:
            self._on_waiting(now)
        # Only a key's first waiter polls, because no later waiter can be granted the lock earlier.
        for attempt in first_waiters.values():
            if attempt.due_at <= now:
                attempt.notify_waiter(RESEND)
            wake_at = min(wake_at, attempt.due_at if attempt.due_at > now else now + RETRY_DELAY)
        return max(wake_at, now + 0.002)

    def _send_renewal(self, attempt: Attempt, now: float) -> None:
        if attempt.is_lost():
            self.release_in_background(attempt)
            self.report(attempt.report_loss)
            return
        options = attempt.options
        # Renew up to `margin` early, so that many holds share one iteration.
        margin = min(options.first_lease / 30, RETRY_DELAY / 2)
        if attempt.due_at > now + margin and not attempt.needs_recheck:
            return
        attempt.last_renewal_at = now
        attempt.due_at = now + min(RETRY_DELAY, options.first_lease / 12)  # in case of failure
        lease = attempt.get_next_lease(now)
        if attempt.is_in_flight or lease <= 0 or not attempt.is_referenced():
            return
        attempt.is_in_flight, attempt.needs_recheck = True, False
        command = attempt.create_renew_command(lease, self._get_presence(attempt.key))
        callback = partial(self._handle_renew_reply, attempt, now, lease)
        self._router.submit(Request(command, attempt.deadline, callback))
        if not attempt.overdue and is_long(now - attempt.granted_at, options.lease):
            attempt.overdue = True
            self.report(attempt.report_long_hold)

    def _handle_renew_reply(
        self, attempt: Attempt, sent_at: float, lease: float, reply: int | Exception
    ) -> None:
        if not isinstance(reply, Exception):
            attempt.apply_renewal(reply, sent_at, lease)
        attempt.is_in_flight = False
        if attempt.loss or attempt.needs_recheck or attempt.phase is RELEASING_IN_BACKGROUND:
            self.wake()

    def _send_release(self, attempt: Attempt, now: float) -> None:
        if now > attempt.release_deadline:
            # The lease has expired. Redis never confirmed the release, so the id is not reused.
            self.attempts.pop(attempt.serial, None)
        elif not attempt.is_in_flight and attempt.due_at <= now:
            attempt.is_in_flight, attempt.due_at = True, now + RETRY_DELAY
            command = attempt.create_release_command()
            callback = partial(self._handle_release_reply, attempt)
            self._router.submit(Request(command, attempt.release_deadline, callback))

    def _handle_release_reply(self, attempt: Attempt, reply: int | Exception) -> None:
        attempt.is_in_flight = False
        if not isinstance(reply, Exception):
            if reply <= 0 and attempt.used and not attempt.loss:
                attempt.mark_lost(LOSS_REASONS[reply])
                self.report(attempt.report_loss)
            self.attempts.remove_attempt(attempt)


def _run_callbacks(callbacks: list[Callable[[], None]]) -> None:
    for callback in callbacks:
        callback()
