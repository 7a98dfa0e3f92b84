"""The subscription that delivers replies to this process's callers. Messages may be lost."""

import itertools
import secrets
from dataclasses import dataclass

from redis.exceptions import ResponseError
from redis.exceptions import TimeoutError as RedisTimeoutError

from distlock._conf.process import get_running_runtime
from distlock._core.runtime import Runtime
from distlock._redis.clock import monotonic
from distlock._redis.commands import pack_command
from distlock._redis.connections import Connection
from distlock._redis.router import REQUEST_TIMEOUT
from distlock._redis.server import is_transient
from distlock._redis.threads import logger, start_thread
from distlock._redis.wakeups import Wakeup, create_idle_wakeup

ID_LENGTH = 32
#: The first byte of a message: lead a batch, a committed result, a result that is only in the
#: database, or the outcome of an item that was rolled back.
LEAD, RESULT, STORED, FAILURE = b"L", b"R", b"S", b"F"
#: The subscription's ping interval and its two reconnect delays, in seconds.
PING_INTERVAL, RECONNECT_DELAY, REFUSAL_DELAY = 2.0, 0.2, 60.0

_subscribers: dict[Runtime, Subscriber] = {}


@dataclass(slots=True)
class Mailbox:
    item_id: bytes
    wakeup: Wakeup
    is_leader: bool = False
    reply: bytes = b""


class Subscriber:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.channel_prefix = runtime.prefix + b":replies:"
        self._process_id, self._serials = secrets.token_hex(8).encode(), itertools.count()
        self.mailboxes: dict[bytes, Mailbox] = {}
        self.is_subscribed = False
        #: Until this monotonic time, callers wait for the first subscription.
        self.starts_by = monotonic() + REQUEST_TIMEOUT

    def create_mailbox(self, wakeup: Wakeup) -> Mailbox:
        item_id = b"%b%016x" % (self._process_id, next(self._serials))
        mailbox = self.mailboxes[item_id] = Mailbox(item_id, wakeup)
        return mailbox

    def run(self) -> None:
        wakeup = create_idle_wakeup()
        while self._is_needed():
            delay = RECONNECT_DELAY
            try:
                connection = secrets.choice(self._runtime.get_primaries()).open_connection()
                try:
                    self._read_messages(connection)
                finally:
                    connection.close()
            except Exception as error:
                logger.debug("The subscription for batches ended: %s", error)
                if isinstance(error, ResponseError) and not is_transient(error):
                    delay = REFUSAL_DELAY
                    logger.warning(
                        "Batches are not shared across processes, because Redis refuses a "
                        "subscription to %s*: %s",
                        self.channel_prefix.decode(),
                        error,
                    )
            self.is_subscribed, self.starts_by = False, 0
            wakeup.sleep(delay)
        _subscribers.pop(self._runtime, None)

    def _is_needed(self) -> bool:
        return bool(self.mailboxes) or get_running_runtime() is self._runtime

    def _read_messages(self, connection: Connection) -> None:
        connection.execute_command("SUBSCRIBE", self.channel_prefix + self._process_id)
        connection.set_timeout(PING_INTERVAL)
        self.is_subscribed, is_ping_pending = True, False
        while True:
            try:
                reply = connection.read()
            except RedisTimeoutError:
                if is_ping_pending or not self._is_needed():
                    raise
                connection.send(pack_command(("PING",)))
                is_ping_pending = True
                continue
            if isinstance(reply, Exception):
                raise reply
            is_ping_pending = False
            if reply[0] == b"message" and (mailbox := self.mailboxes.get(reply[2][:ID_LENGTH])):
                if (message := reply[2][ID_LENGTH:]) == LEAD:
                    mailbox.is_leader = True
                else:
                    mailbox.reply = message
                mailbox.wakeup.set()


async def find_subscriber(runtime: Runtime, wakeup_type: type[Wakeup]) -> Subscriber | None:
    """Return the subscriber of `runtime`, or `None` while the subscription is not active."""
    if not (subscriber := _subscribers.get(runtime)):
        created = Subscriber(runtime)
        if (subscriber := _subscribers.setdefault(runtime, created)) is created:
            start_thread("replies", created.run)
    while not subscriber.is_subscribed and monotonic() < subscriber.starts_by:
        await wakeup_type().wait(0.001)
    return subscriber if subscriber.is_subscribed else None
