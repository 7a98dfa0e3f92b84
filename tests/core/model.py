"""A reference model of one lock, which ignores speed and storage. Times are microseconds."""

from dataclasses import dataclass, replace

SECOND = 1_000_000
RESERVATION = SECOND
GRACE_PERIOD = 2 * SECOND
SHARED = 0


@dataclass(eq=False)
class Attempt:
    process: str
    id: str
    serial: int
    limit: int
    lease: int
    min_hold: int
    grant_window: int
    requested_at: int = 0
    granted: int = 0
    expires: int = 0
    #: 0 while the lock is only reserved.
    fence: int = 0
    #: The time at which the attempt ended, and whether its entry still existed then.
    ended: int = 0
    was_held: bool = False


class Model:
    def __init__(self, now):
        self.now = now
        self.queue = []
        self.holders = []
        #: Waiters that have been admitted, and must receive a message.
        self.admitted = []
        #: Attempts that Redis has dropped without a release request.
        self.dropped = []
        #: Processes whose subscription this server verified, and which have since disconnected.
        self.dead_processes = set()

    def can_admit(self, attempt):
        if not self.holders:
            return True
        if attempt.limit == SHARED:
            return all(holder.limit == SHARED for holder in self.holders)
        counted = all(holder.limit > 1 for holder in self.holders)
        return counted and len(self.holders) < attempt.limit

    def refresh_state(self, checks_holders):
        """Drop expired entries, and return whether a dead holder's lease was shortened."""
        expired = [holder for holder in self.holders if holder.expires <= self.now]
        unresponsive = {holder.process for holder in expired if not holder.fence}
        dead_processes = self.dead_processes if checks_holders else set()
        shortened = [
            h for h in self.holders if h.process in dead_processes and h.fence and h not in expired
        ]
        for holder in shortened:
            shortest = max(self.now + GRACE_PERIOD, holder.granted + holder.min_hold)
            holder.expires = min(holder.expires, shortest)
        unresponsive |= dead_processes - {
            w.process for w in self.queue if self.now - w.requested_at < GRACE_PERIOD
        }
        self.drop_attempts(
            expired + [waiter for waiter in self.queue if waiter.process in unresponsive]
        )
        return bool(shortened)

    def drop_attempts(self, attempts):
        self.dropped += attempts
        self.remove_attempts(attempts)

    def remove_attempts(self, attempts):
        self.holders = [holder for holder in self.holders if holder not in attempts]
        self.queue = [waiter for waiter in self.queue if waiter not in attempts]
        while self.queue and self.can_admit(self.queue[0]):
            waiter = self.queue.pop(0)
            waiter.fence, waiter.expires = 0, self.now + RESERVATION
            self.holders.append(waiter)
            self.admitted.append(waiter)

    def grant_lease(self, attempt, fence):
        attempt.fence, attempt.granted = fence, self.now
        self.extend_lease(attempt)

    def extend_lease(self, attempt):
        attempt.expires = max(self.now + attempt.lease, attempt.granted + attempt.min_hold)

    def acquire(self, attempt, max_queue):
        if attempt.ended:
            return "busy"
        if attempt in self.holders:
            return "granted"
        if not self.queue and self.can_admit(attempt):
            attempt.fence = 0
            self.holders.append(attempt)
            return "granted"
        queued = attempt in self.queue
        if max_queue == 0 or (not queued and 0 < max_queue <= len(self.queue)):
            self.end_attempt(attempt, was_held=True)
            return "busy"
        attempt.requested_at = self.now
        if queued:
            return "still waiting"
        self.queue.append(attempt)
        return "queued"

    def renew(self, attempt):
        if attempt not in self.holders or not attempt.fence:
            return 0
        self.extend_lease(attempt)
        return attempt.fence

    def release(self, attempt, keep):
        if not attempt.ended:
            kept_until = attempt.granted + attempt.min_hold
            if keep and attempt in self.holders and attempt.fence and kept_until > self.now:
                self.holders.append(replace(attempt, process="kept", id="kept", expires=kept_until))
            self.end_attempt(attempt, was_held=attempt in self.holders + self.queue)
        return attempt.was_held

    def end_attempt(self, attempt, was_held):
        attempt.ended, attempt.was_held = self.now, was_held
        self.remove_attempts([attempt])
