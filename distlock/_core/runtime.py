"""Acquires, renews and releases one lock name, for both threads and tasks."""

import os
import secrets
import socket
import time
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from distlock._redis.clock import monotonic
from distlock._redis.commands import Command, encode, pack_bulk_strings
from distlock._redis.router import REQUEST_TIMEOUT, Client, Router, Unreachable
from distlock._redis.server import Request, Server
from distlock._redis.threads import logger
from distlock._redis.wakeups import ThreadWakeup, Wakeup, run_blocking
from distlock.exceptions import LockBusy, LockDeadlock, LockUnavailable

from .attempts import (
    HELD,
    LOSS_REASONS,
    NEVER,
    REJOIN,
    RELEASING,
    RELEASING_IN_BACKGROUND,
    Attempt,
    AttemptTable,
)
from .deadlocks import DeadlockDetector
from .journal import Journal
from .listener import Listeners
from .presence import GRACE_PERIOD, UNKNOWN
from .records import HolderHistory, format_holder
from .renewer import Renewer
from .scripts import ACQUIRE, ACQUIRE_PREFIX, CHECK_HOLDERS

#: Seconds between polls. Below state.lua's `RESERVATION`, so a grant survives a lost message.
POLL_INTERVAL = 0.5
#: Seconds between polls while pub/sub messages do not arrive.
FAST_POLL_INTERVAL = 0.02
RETRY_DELAY = 0.1

_ACQUIRE_FORMAT = ACQUIRE_PREFIX + b"%b$%d\r\n%b\r\n%b%b"
_NO_QUEUE = pack_bulk_strings(b"0")


class Runtime:
    """One process's connections, threads and attempts."""

    def __init__(
        self,
        create_client: Callable[[], Client],
        prefix: str,
        replicas: int,
        is_suspended: bool = False,
    ) -> None:
        self.prefix = encode(prefix)
        self.key_prefix = self.prefix + b":lock:"
        #: The creating process's pid, which differs from `os.getpid()` in a forked child.
        self.pid = os.getpid()
        process_id = secrets.token_hex(8).encode()
        self._holder = encode(f"{self.pid} {socket.gethostname()} ")
        self._attempts = attempts = AttemptTable(process_id)
        #: The buffer of lock events, or `None` while activity recording is disabled.
        self.journal: Journal | None = None
        self.holder_history = HolderHistory()
        self.router = router = Router(create_client, replicas)
        self.listeners = listeners = Listeners(router, self.prefix, process_id)
        self._detector = DeadlockDetector(self.prefix, process_id, attempts, self.call_all)
        on_waiting = self._detector.schedule_scan
        self.renewer = Renewer(router, attempts, listeners.get_presence, on_waiting, is_suspended)
        listeners.start(self.renewer)

    async def acquire(
        self,
        attempt: Attempt,
        wakeup_type: type[Wakeup],
        deadline: float,
        before_waiting: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        """Return with `attempt` held, or raise after scheduling the removal of its Redis entry."""
        router, listeners, key, options = self.router, self.listeners, attempt.key, attempt.options
        spec = options.packed + self._holder + attempt.label
        was_sent = False
        try:
            self._attempts.register_attempt(attempt)
            while True:
                sent_at = monotonic()
                max_queue = options.packed_max_queue if sent_at < deadline else _NO_QUEUE
                listener = listeners.main if router.single else listeners.get_listener(key)
                presence = attempt.presence = listener.presence
                arguments = attempt.packed, len(spec), spec, max_queue, presence.packed
                command = key, _ACQUIRE_FORMAT % arguments, ACQUIRE
                try:
                    reply = await router.call(command, wakeup_type, sent_at + REQUEST_TIMEOUT)
                except Unreachable as error:
                    was_sent = was_sent or error.sent
                    if not error.is_permanent and monotonic() + RETRY_DELAY < deadline:
                        await wakeup_type().wait(RETRY_DELAY)
                        continue
                    if not was_sent:
                        self._attempts.remove_attempt(attempt)
                    elif error.is_unreplicated:
                        await self.release(attempt, wakeup_type)
                    raise LockUnavailable(attempt.name, str(error)) from error.__cause__
                was_sent = True
                if type(reply) is not int:
                    if type(reply) is bytes:
                        attempt.report_takeover(format_holder(reply))
                        continue
                    has_dead_holder, *reply = reply
                    if has_dead_holder:  # the dead process may also hold `next_names`
                        self._check_next_holders(attempt)
                    if len(reply) == 1:
                        self._attempts.remove_attempt(attempt)
                        raise LockBusy(attempt.name, format_holder(reply[0]))
                    if before_waiting:
                        await before_waiting()
                        before_waiting = None
                    reply = await self._wait_in_queue(attempt, wakeup_type, deadline, *reply)
                if reply and self._accept_grant(attempt, reply, sent_at):
                    if presence is UNKNOWN:
                        await self._register_presence(attempt, wakeup_type)
                    return
                if reply and max_queue == _NO_QUEUE:
                    raise LockUnavailable(attempt.name, "the grant arrived after its lease expired")
        except BaseException:
            # Redis may have executed the request, or may still execute it.
            self.renewer.release_in_background(attempt)
            raise
        finally:
            attempt.wakeup = None

    async def _wait_in_queue(
        self,
        attempt: Attempt,
        wakeup_type: type[Wakeup],
        deadline: float,
        requested_at: int,
        next_expiry: int,
        position: int,
        is_newly_queued: int,
        holder: bytes = b"",
        held_for: int = 0,
    ) -> int:
        """Return the fence if a message grants the lock, or 0 if the request must be resent."""
        renewer = self.renewer
        interval = POLL_INTERVAL if renewer.has_messages else FAST_POLL_INTERVAL
        attempt.due_at = monotonic() + min(interval, next_expiry / 1e6 + 0.001)
        attempt.position, attempt.was_queued = position, True
        if holder:
            self.holder_history.add(attempt.key, holder, held_for)
        if attempt.wakeup is None:
            attempt.wakeup, attempt.queued_at = wakeup_type(), monotonic()
        elif is_newly_queued and not attempt.is_rejoining:
            renewer.keys_to_rejoin.add(attempt.key)
            renewer.wake()
        if attempt.due_at < renewer.wakes_at:
            renewer.wake()
        while attempt.message is None and (remaining := deadline - monotonic()) > 0:
            await attempt.wakeup.wait(remaining)
        if attempt.cycle:
            raise LockDeadlock(attempt.cycle)
        message, attempt.message = attempt.message, None
        attempt.is_rejoining = message is REJOIN
        # Ignore a grant that answers an earlier request, because its lease may have expired.
        return message[1] if message and message[0] == requested_at else 0

    def _accept_grant(self, attempt: Attempt, fence: int, sent_at: float) -> bool:
        now, lease, renewer = monotonic(), attempt.options.first_lease, self.renewer
        attempt.confirmed_at = sent_at
        # If the process was paused, the lease may have expired or been shortened.
        if now - sent_at > lease / 2 or (
            now - sent_at > GRACE_PERIOD and now - attempt.get_verification_time() > GRACE_PERIOD
        ):
            return False
        attempt.fence, attempt.granted_at, attempt.is_first = abs(fence), now, fence < 0
        attempt.confirm_lease(sent_at, lease)
        attempt.phase = HELD
        # Without messages, the renewer must make the next waiter start polling.
        must_poll = attempt.wakeup and not renewer.has_messages
        if attempt.due_at < renewer.wakes_at or attempt.needs_recheck or must_poll:
            renewer.wake()
        return True

    async def _register_presence(self, attempt: Attempt, wakeup_type: type[Wakeup]) -> None:
        """Renew `attempt`, granted before the first subscription, so Redis can detect a crash."""
        deadline = monotonic() + REQUEST_TIMEOUT
        while not self.listeners.get_listener(attempt.key).has_tried and monotonic() < deadline:
            await wakeup_type().wait(0.001)
        if self.listeners.get_presence(attempt.key) is not UNKNOWN:
            with suppress(Unreachable):
                await self._renew_lease(attempt, wakeup_type)

    def _check_next_holders(self, attempt: Attempt) -> None:
        for name in attempt.next_names():
            command = CHECK_HOLDERS(self.key_prefix + encode(name), "-")
            self.router.submit(Request(command, monotonic() + REQUEST_TIMEOUT, lambda reply: None))

    async def release(self, attempt: Attempt, wakeup_type: type[Wakeup]) -> bool:
        """Release `attempt`, and record any loss. Return `False` if the renewer must retry."""
        try:
            now = monotonic()
            if now >= attempt.deadline:
                attempt.expire_lease(now)
            attempt.phase, attempt.deadline = RELEASING, NEVER
            command = attempt.create_release_command()
            reply = await self.router.call(command, wakeup_type, now + REQUEST_TIMEOUT)
        except BaseException as error:
            self.renewer.release_in_background(attempt)
            if not isinstance(error, Unreachable):
                raise
            logger.warning("Lock %r will be released when Redis answers: %s", attempt.name, error)
            return False
        self._attempts.remove_attempt(attempt)
        if reply <= 0:
            attempt.mark_lost(LOSS_REASONS[reply])
        return True

    def renew(self, attempt: Attempt, lowest_fence: int = 0) -> None:
        """Renew `attempt` synchronously, and raise its fence to at least `lowest_fence`."""
        try:
            run_blocking(self._renew_lease(attempt, ThreadWakeup, lowest_fence))
        except Unreachable as error:
            raise LockUnavailable(attempt.name, str(error)) from error.__cause__

    async def _renew_lease(
        self, attempt: Attempt, wakeup_type: type[Wakeup], min_fence: int = 0
    ) -> None:
        lease = attempt.get_next_lease(sent_at := monotonic())
        if not attempt.is_lost() and lease > 0:
            presence = self.listeners.get_presence(attempt.key)
            command = attempt.create_renew_command(lease, presence, min_fence)
            fence = await self.router.call(command, wakeup_type, sent_at + REQUEST_TIMEOUT)
            attempt.apply_renewal(fence, sent_at, lease)

    async def wait_until_verified(
        self, attempt: Attempt, wakeup_type: type[Wakeup], deadline: float
    ) -> None:
        """If `attempt`'s lease may have been shortened, wait until it is renewed or lost."""
        while attempt.phase is HELD and not attempt.is_lost():
            if monotonic() < attempt.get_verified_deadline():
                return
            if monotonic() >= deadline:
                raise LockUnavailable(attempt.name, "the server has not confirmed the lease")
            await wakeup_type().wait(0.005)

    def call(self, command: Command, name: str = "", server: Server | None = None) -> Any:
        """Send `command` and block for its reply. `name` appears in `LockUnavailable`."""
        deadline = monotonic() + REQUEST_TIMEOUT
        try:
            return run_blocking(self.router.call(command, ThreadWakeup, deadline, server))
        except Unreachable as error:
            raise LockUnavailable(name, str(error)) from error.__cause__

    def call_all(self, commands: Sequence[Command]) -> list[Any]:
        """Pipeline `commands`, and resend each failed command through `call()`, which may raise."""
        deadline = monotonic() + REQUEST_TIMEOUT
        replies: list[Future[Any]] = [Future() for _ in commands]
        for command, reply in zip(commands, replies, strict=True):
            self.router.submit(Request(command, deadline, reply.set_result))
        wait(replies, REQUEST_TIMEOUT)
        return [
            reply.result()
            if reply.done() and not isinstance(reply.result(), Exception)
            else self.call(command)
            for command, reply in zip(commands, replies, strict=True)
        ]

    def get_primaries(self) -> list[Server]:
        try:
            return self.router.get_primaries()
        except Unreachable as error:
            raise LockUnavailable("", str(error)) from error.__cause__

    def wait_for_releases(self) -> None:
        """Wait up to `REQUEST_TIMEOUT` for background releases to finish."""
        deadline = monotonic() + REQUEST_TIMEOUT
        while monotonic() < deadline and any(
            attempt.phase is RELEASING_IN_BACKGROUND for attempt in list(self._attempts.values())
        ):
            time.sleep(0.002)

    def close_when_idle(self) -> None:
        """Close the runtime after its last attempt ends."""
        if self._attempts:
            self.renewer.on_idle = self.close
        else:
            self.close()

    def discard_after_fork(self) -> None:
        """In a forked child, drop the inherited sockets and holds without affecting the parent."""
        for attempt in list(self._attempts.values()):
            attempt.discard_after_fork()
        self._attempts.clear()
        self.close()

    def close(self) -> None:
        for component in (self.renewer, self._detector, self.listeners, self.router):
            component.close()
