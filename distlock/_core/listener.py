"""The process's pub/sub subscriptions, which receive grants and let Redis detect a crash.

Messages are only an optimization: the renewer's polling compensates for lost messages. A cluster
broadcasts messages, but each node counts only its own subscribers, so each primary needs a
subscription.
"""

import itertools
import secrets
from collections.abc import Callable
from functools import partial

from redis.exceptions import ResponseError
from redis.exceptions import TimeoutError as RedisTimeoutError

from distlock._redis.clock import monotonic
from distlock._redis.commands import pack_command
from distlock._redis.connections import Connection
from distlock._redis.router import REQUEST_TIMEOUT, Router, Unreachable
from distlock._redis.server import Server, is_transient
from distlock._redis.threads import logger, start_thread
from distlock._redis.wakeups import ThreadWakeup, create_idle_wakeup, run_blocking

from .attempts import REJOIN
from .presence import NO_SERVER, UNKNOWN, Presence
from .renewer import SUSPENDED_SLEEP, Renewer
from .scripts import VERIFY_SUBSCRIPTION

#: Seconds between pings, with and without active attempts.
PING_INTERVAL, IDLE_PING_INTERVAL = 0.3, 2.0
PONG_TIMEOUT = 2.0
RECONNECT_DELAY = 0.2
REFUSAL_DELAY = 60.0

_PING = pack_command(("PING",))


class Listeners:
    def __init__(self, router: Router, prefix: bytes, process_id: bytes) -> None:
        self.router = router
        self.wake_channel = prefix + b":wake:" + process_id
        self.alive_channel = prefix + b":alive:" + process_id
        self.serials = itertools.count(1)
        self._by_server: dict[Server, Listener] = {}

    def start(self, renewer: Renewer) -> None:
        self.renewer = renewer
        self.main = Listener(self, lambda: secrets.choice(self.router.get_primaries()), True)
        start_thread("listener", self.main.run)

    def get_presence(self, key: bytes) -> Presence:
        """Return the subscription on the server that stores `key`."""
        return self.get_listener(key).presence

    def get_listener(self, key: bytes) -> Listener:
        if self.router.single or not (server := self.router.get_server(key)):
            return self.main
        if not (listener := self._by_server.get(server)):
            created = Listener(self, partial(self._get_server_if_primary, server), False)
            if (listener := self._by_server.setdefault(server, created)) is created:
                start_thread("listener", created.run)
        return listener

    def close(self) -> None:
        for listener in (self.main, *self._by_server.copy().values()):
            listener.close()

    def _get_server_if_primary(self, server: Server) -> Server | None:
        if server in self.router.slots.copy().values():
            return server
        del self._by_server[server]
        return None


class Listener:
    """One subscription, which reconnects until `find_server` returns `None`."""

    def __init__(
        self, group: Listeners, find_server: Callable[[], Server | None], is_main: bool
    ) -> None:
        self.presence = UNKNOWN
        self.has_tried = False
        self._group, self._renewer, self._find_server = group, group.renewer, find_server
        #: Only the main listener subscribes to `wake_channel`.
        self._is_main = is_main
        self._connections: list[Connection] = []
        self._wakeup = create_idle_wakeup()
        self._has_warned = self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        self._wakeup.set()
        while self._connections:
            self._connections.pop().close()

    def run(self) -> None:
        while not self._is_closed:
            retry_at = monotonic() + RECONNECT_DELAY
            try:
                if not (server := self._find_server()):
                    break
                self._read_messages(server, self._open_subscription(server))
            except Exception as error:
                logger.debug("The subscription to Redis ended: %s", error)
                if isinstance(error, ResponseError) and not is_transient(error):
                    retry_at += REFUSAL_DELAY
                    self._replace_presence(NO_SERVER)
                    self._warn_about_polling(f"Redis refuses a subscription ({error})")
            self.has_tried = True
            if self._is_main:
                self._renewer.has_messages = False
            self._wakeup.sleep(retry_at - monotonic())
        self.close()

    def _open_subscription(self, server: Server) -> Connection:
        group = self._group
        probe_channel = b"%b:%d" % (group.alive_channel, next(group.serials))
        wake_channels = [group.wake_channel] * self._is_main
        try:
            connection = server.open_connection()
        except ResponseError as error:  # such as a rejected SELECT, which also fails lock requests
            raise ConnectionError(error) from None
        self._connections.append(connection)
        try:
            connection.execute_command(
                "SUBSCRIBE", probe_channel, group.alive_channel, *wake_channels
            )
            server_id = self._verify_subscription(server, probe_channel, *wake_channels)
        except BaseException:
            self._connections.remove(connection)
            connection.close()
            raise
        # Close old connections last, so that Redis counts at least one subscriber throughout.
        while len(self._connections) > 1:
            self._connections.pop(0).close()
        self._replace_presence(server_id)
        return connection

    def _verify_subscription(self, server: Server, *channels: bytes) -> bytes:
        command = VERIFY_SUBSCRIPTION.create_keyless_command(*channels)
        call = self._group.router.call(command, ThreadWakeup, monotonic() + REQUEST_TIMEOUT, server)
        try:
            return bytes(run_blocking(call))
        except Unreachable as error:
            if error.refused:
                return NO_SERVER
            raise

    def _replace_presence(self, server_id: bytes) -> None:
        previous, now = self.presence, monotonic()
        previous.verified_at = min(previous.verified_at, now)
        self.presence = Presence(server_id, now)
        self.has_tried = True
        # Messages may have been lost, and leases shortened, while there was no subscription.
        for attempt in list(self._renewer.attempts.values()):
            is_affected = self._is_main or attempt.presence is previous
            if is_affected and (attempt.wakeup or attempt.fence):
                attempt.needs_recheck = bool(attempt.fence)
                attempt.notify_waiter(REJOIN)
        self._renewer.wake()

    def _read_messages(self, server: Server, connection: Connection) -> None:
        presence, renewer, demotion_count = self.presence, self._renewer, server.demotion_count
        pinged_at, pong_count, ping_count = presence.since, 0, 0
        connection.set_timeout(SUSPENDED_SLEEP if renewer.is_suspended else PING_INTERVAL)
        while not self._is_closed and server.demotion_count == demotion_count:
            elapsed = monotonic() - pinged_at
            interval = PING_INTERVAL if renewer.attempts else IDLE_PING_INTERVAL
            if ping_count == pong_count and elapsed >= interval:
                pinged_at, ping_count = monotonic(), ping_count + 1
                connection.send(_PING)
            try:
                reply = connection.read()
            except RedisTimeoutError:
                if ping_count > pong_count and elapsed > PONG_TIMEOUT:
                    raise
                continue
            if isinstance(reply, Exception):
                raise ConnectionError(reply)
            if reply[0] == b"message":
                renewer.has_messages = True
                self._dispatch_message(reply[2].split())
            elif reply[0] == b"pong":
                presence.verified_at, pong_count = max(presence.verified_at, pinged_at), ping_count
                if pong_count == 3 and not renewer.has_messages:  # the test message never arrived
                    self._warn_about_polling("Redis does not deliver what a script publishes")

    def _dispatch_message(self, fields: list[bytes]) -> None:
        if attempt := self._renewer.attempts.get(int(fields[0])):
            if len(fields) > 1:
                attempt.notify_waiter((int(fields[1]), int(fields[2])))
            else:  # published by force_release.lua
                attempt.needs_recheck = True
                self._renewer.wake()

    def _warn_about_polling(self, cause: str) -> None:
        if self._is_main and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "Locks change hands slowly, because waiters must poll: %s. Allow PUBLISH and "
                "SUBSCRIBE on channels such as %r.",
                cause,
                self._group.wake_channel.decode(),
            )
