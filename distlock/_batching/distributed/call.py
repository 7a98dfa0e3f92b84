"""One call of a distributed batched function.

The item waits in a queue in Redis, which only schedules the work. Its row in `records` decides the
outcome. So a call ends in one of two ways: with a committed result, or after `_withdraw_item`.
A call that has withdrawn its item, or cannot use the Redis queue, continues as a `BatchedCall`.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from hashlib import blake2b
from typing import Any, NamedTuple

from distlock._async import defer_cancellation, run_in_thread
from distlock._conf.process import get_process
from distlock._conf.settings import apply_defaults
from distlock._holds.state import HoldState
from distlock._inspection.locks import describe_locks
from distlock._interrupts import is_interrupt
from distlock._lock import copy_lock, get_options
from distlock._logging import logger
from distlock._redis.clock import monotonic
from distlock._redis.commands import Command, Script
from distlock._redis.router import REQUEST_TIMEOUT, Unreachable
from distlock._redis.server import Request
from distlock.exceptions import LockBusy, LockLost, LockUnavailable

from ..batch import Batch, BatchConflictError, Outcome
from ..batched_call import BatchedCall, return_pooled_connections
from . import records
from .codec import Codec
from .identity import UnknownValueError, describe_value
from .replies import FAILURE, RESULT, STORED, Mailbox, Subscriber, find_subscriber
from .scripts import FINISH, FORM_BATCH, JOIN, NEW, REQUEUED

#: Seconds between two checks that the item is still queued, and that the queue has a leader.
POLL_INTERVAL = 0.5
#: Seconds. A longer wait continues in the process's own queue, so that no item expires in Redis.
MAX_QUEUE_TIME = records.ITEM_TTL / 2
#: Bytes. A larger result is read from the database, to limit the size of Redis's output buffers.
MAX_REPLY_SIZE = 16_384


class _Entry(NamedTuple):
    item_id: str
    expires_at: int
    item: bytes


class _RolledBackResult(bytes):
    """A serialized result whose transaction is marked for rollback, so no record is stored."""


class DistributedCall(BatchedCall):
    """A `BatchedCall` whose item and result are serialized for transfer between processes."""

    #: Set while the item may be in Redis, or in the batch of another process.
    _mailbox: Mailbox | None = None
    _subscriber: Subscriber
    _key: bytes
    _expires_at: int
    #: Whether the item was queued again, possibly just after its reply was sent.
    _is_requeued = False
    _has_led = False
    #: The items of the batch that this caller leads.
    _entries: Sequence[_Entry] = ()

    def configure(self, codec: Codec, identity: bytes) -> None:
        """Set `codec` and `identity`, which encodes the function, options and other arguments."""
        self._codec, self._identity = codec, identity

    async def _wait_for_outcome(self) -> Outcome:
        self._runtime = get_process().runtime
        key = self._create_queue_key()
        if key and (subscriber := await find_subscriber(self._runtime, self._wakeup_type)):
            self._key, self._subscriber = key, subscriber
            if outcome := await self._try_shared_queue():
                return outcome
        return await super()._wait_for_outcome()

    def _decode_outcome(self, outcome: Outcome) -> Outcome:
        if isinstance(outcome.result, bytes):
            return Outcome(self._codec.decode_result(outcome.result), outcome.has_committed_writes)
        return outcome

    def _create_queue_key(self) -> bytes | None:
        if not isinstance(sharing_key := self._caller.sharing_key, tuple):
            return None
        try:  # `_identity` replaces `sharing_key[0]`, the function and its arguments
            context = repr(describe_value((self._names, *sharing_key[1:])))
        except UnknownValueError as error:
            _warn_of_unknown_context(self._label, str(error))
            return None
        digest = blake2b(self._identity + context.encode(), digest_size=16).hexdigest()
        return b"%b:batch:%b" % (self._runtime.prefix, digest.encode())

    async def _try_shared_queue(self) -> Outcome | None:
        """Return the outcome, or `None` if the item has had no effect and never will."""
        lock, options = self._lock, apply_defaults(get_options(self._lock), get_process().settings)
        if is_truncated := options.wait > MAX_QUEUE_TIME:
            self._lock = copy_lock(lock, wait=MAX_QUEUE_TIME)
        self._expires_at = int(time.time()) + records.ITEM_TTL
        mailbox = self._mailbox = self._subscriber.create_mailbox(self._caller.wakeup)
        deadline = self._caller.called_at + min(options.wait, MAX_QUEUE_TIME)
        try:
            if not await self._wait_for_reply(mailbox, deadline, options.max_waiters):
                lock = copy_lock(lock, wait=0.0)
                self._close_mailbox(mailbox)
                self._caller.sharing_key = None
                return None
        except Exception as error:
            if is_interrupt(error):
                raise
            await super()._wait_for_batch(error)
            await self._withdraw_item(mailbox)
            can_continue = isinstance(error, Unreachable | LockUnavailable) or (
                is_truncated and isinstance(error, LockBusy)
            )
            if not (self._caller.outcome or can_continue):
                raise
            return self._caller.outcome
        finally:
            self._lock = lock

        if mailbox.reply and not self._has_led:
            self._emit_wait(monotonic())
        await self._accept_reply(mailbox)
        if self._has_led and records.is_pruning_due(self._alias):
            await run_in_thread(self._wakeup_type, records.prune_if_due, self._alias)
        return self._caller.outcome

    async def _wait_for_reply(self, mailbox: Mailbox, deadline: float, max_waiters: int) -> bool:
        """Wait for `mailbox.reply`, and lead if elected. Return `False` if the queue is full."""
        initial_fence = NEW
        while not mailbox.reply:
            command = self._create_command(JOIN, self._pack_item(), initial_fence, max_waiters)
            if not (state := await self._send_command(command)):
                return False
            fence, is_appended, is_leader = state
            self._is_requeued |= is_appended and initial_fence == REQUEUED
            mailbox.is_leader |= is_leader
            if initial_fence == NEW and self._wakeup_type.blocking and not is_leader:
                await return_pooled_connections()
            # After the deadline, only a batch that has begun keeps the caller waiting.
            is_overdue = initial_fence == REQUEUED and monotonic() >= deadline
            if is_overdue and int(fence) <= 0:
                break
            initial_fence, max_waiters = REQUEUED, -1
            if is_overdue and not await self._is_batch_running(int(fence)):
                mailbox.is_leader = True  # the next holder terminates a stalled transaction
            poll_at = monotonic() + POLL_INTERVAL
            await self._wait_for_message(mailbox, poll_at if is_overdue else min(poll_at, deadline))
            if mailbox.is_leader and not mailbox.reply:
                await self._lead_shared_batch(mailbox)
        return True

    async def _wait_for_message(self, mailbox: Mailbox, deadline: float) -> None:
        while not (mailbox.reply or mailbox.is_leader) and (timeout := deadline - monotonic()) > 0:
            await mailbox.wakeup.wait(timeout)

    async def _lead_shared_batch(self, mailbox: Mailbox) -> None:
        mailbox.is_leader = False
        self._caller.create_private_queue()
        try:
            await self._lead_batch()
        except LockBusy as error:
            await super()._wait_for_batch(error)
            if mailbox.reply:
                return
            command = self._create_command(JOIN, self._pack_item(), REQUEUED, -1)
            fence, is_appended, _ = await self._send_command(command)
            self._is_requeued |= is_appended
            if not await self._is_batch_running(int(fence)):
                raise
            await self._wait_for_message(mailbox, monotonic() + POLL_INTERVAL)

    async def _is_batch_running(self, fence: int) -> bool:
        """Return whether the leader that read the item under `fence` still holds the lock."""
        if fence <= 0:
            return False
        locks = await run_in_thread(self._wakeup_type, describe_locks, self._names)
        return any(holder.fence == fence for lock in locks.values() for holder in lock.holders)

    async def _accept_reply(self, mailbox: Mailbox) -> None:
        """Set the caller's outcome from `mailbox.reply`, or from the database after a timeout."""
        kind, data = mailbox.reply[:1], mailbox.reply[1:]
        if kind == RESULT:
            self._caller.outcome = Outcome(data, has_committed_writes=True)
            if self._is_requeued:
                self._remove_from_queue(mailbox)
            self._close_mailbox(mailbox)
            return
        # Withdraw even after a failure reply, since another batch may commit the same item.
        await self._withdraw_item(mailbox)
        if kind == FAILURE and not self._caller.outcome:
            self._caller.outcome = Outcome(data[1:], has_committed_writes=data[:1] == b"1")

    async def _withdraw_item(self, mailbox: Mailbox) -> None:
        """Set the outcome if `mailbox.item_id` has committed. Otherwise, prevent its commit."""

        async def withdraw_in_database() -> None:
            try:
                arguments = self._alias, mailbox.item_id.decode(), self._expires_at
                result = await run_in_thread(self._wakeup_type, records.withdraw_item, *arguments)
            finally:
                self._close_mailbox(mailbox)
            if result:
                self._caller.outcome = Outcome(result, has_committed_writes=True)

        self._remove_from_queue(mailbox)
        if self._wakeup_type.blocking:
            await withdraw_in_database()
        else:
            await defer_cancellation(withdraw_in_database())

    def _remove_from_queue(self, mailbox: Mailbox) -> None:
        command = self._create_command(FINISH, mailbox.item_id, b"")
        self._runtime.router.submit(Request(command, monotonic() + REQUEST_TIMEOUT, lambda _: None))

    def _close_mailbox(self, mailbox: Mailbox) -> None:
        self._mailbox = None
        self._subscriber.mailboxes.pop(mailbox.item_id, None)

    async def _wait_for_batch(self, error: BaseException) -> None:
        await super()._wait_for_batch(error)
        if mailbox := self._mailbox:
            try:
                await self._withdraw_item(mailbox)
            except Exception as failure:  # `failure` must not replace the interrupt `error`
                error.add_note(str(failure))

    def _abandon_call(self) -> None:
        super()._abandon_call()
        if mailbox := self._mailbox:
            self._remove_from_queue(mailbox)
            self._close_mailbox(mailbox)

    def _pack_item(self) -> bytes:
        assert isinstance(self._caller.item, bytes)
        return b"%d %b" % (self._expires_at, self._caller.item)

    def _create_command(self, script: Script, *args: object) -> Command:
        assert self._mailbox
        return script(self._key, self._subscriber.channel_prefix, self._mailbox.item_id, *args)

    async def _send_command(self, command: Command) -> Any:
        deadline = monotonic() + REQUEST_TIMEOUT
        return await self._runtime.router.call(command, self._wakeup_type, deadline)

    # Methods that only the leader runs

    def _create_batch(self, hold: HoldState) -> Batch:
        function = partial(_call_with_decoded_items, self._function, self._codec)
        return Batch(function, self._instances, self._label, hold, self._store_results)

    def _run_batch(self, batch: Batch, can_share: bool) -> None:
        if not (mailbox := self._mailbox):
            super()._run_batch(batch, can_share)
            return
        if not self._caller.form_batch(1) or mailbox.reply:  # cancelled or already processed
            return
        fence, size = batch.hold.grants[0].fence, self._max_size if can_share else 0
        command = self._create_command(FORM_BATCH, self._pack_item(), fence, size)
        is_appended, *fields = self._runtime.call(command, self._names[0])
        self._is_requeued |= is_appended
        entries = list(map(_parse_entry, fields[::3], fields[2::3], strict=True))
        replies = {}
        if any(previous_fence != NEW for previous_fence in fields[1::3]):
            decided_ids = records.find_decided_ids(self._alias, [e.item_id for e in entries])
            replies = dict.fromkeys(decided_ids, STORED)
        self._entries = [entry for entry in entries if entry.item_id not in replies]
        try:
            batch.process_items([entry.item for entry in self._entries], self._alias)
        finally:
            for index, outcome in batch.outcomes.items():
                item_id = self._entries[index].item_id
                if reply := self._create_reply(outcome, batch, item_id.encode() == mailbox.item_id):
                    replies[item_id] = reply
            self._entries = ()
            self._send_replies(mailbox, replies)

    def _store_results(self, indexes: range, results: list[Any], can_commit: bool) -> list[bytes]:
        encoded = [self._codec.encode_result(result) for result in results]
        if not can_commit:
            return list(map(_RolledBackResult, encoded))
        if entries := self._entries[indexes.start : indexes.stop]:
            rows = [
                (e.item_id, e.expires_at, data) for e, data in zip(entries, encoded, strict=True)
            ]
            records.insert_results(self._alias, rows)
        return encoded

    def _create_reply(self, outcome: Outcome, batch: Batch, is_own_item: bool) -> bytes | None:
        """Return the reply for `outcome`, or `None` to keep the item queued for the next leader."""
        result = outcome.result
        failure_prefix = FAILURE + b"%d" % outcome.has_committed_writes
        if isinstance(result, _RolledBackResult):
            return failure_prefix + result
        if isinstance(result, bytes):
            return RESULT + result if is_own_item or len(result) <= MAX_REPLY_SIZE else STORED
        assert isinstance(result, BaseException)
        is_lost = isinstance(result, LockLost) and batch.hold.losses and not is_own_item
        if (is_lost or isinstance(result, BatchConflictError)) and not outcome.has_committed_writes:
            return None
        return failure_prefix + self._codec.encode_failure(result)

    def _send_replies(self, mailbox: Mailbox, replies: dict[str, bytes]) -> None:
        """Send `replies` before the lock's release, so that the next leader skips their items."""
        mailbox.reply = replies.get(mailbox.item_id.decode(), mailbox.reply)
        command = self._create_command(FINISH, *[part for pair in replies.items() for part in pair])
        with suppress(LockUnavailable):  # the callers will find their results in the database
            self._runtime.call(command)

    def _finish_batch(self, batch: Batch) -> None:
        self._caller.finish_batch({} if self._mailbox else batch.outcomes)
        if self._mailbox:  # the indexes of `batch` refer to Redis, not to the local queue
            self._batch, self._has_led = None, True


def _parse_entry(item_id: bytes, packed_item: bytes) -> _Entry:
    expires_at, _, item = packed_item.partition(b" ")
    return _Entry(item_id.decode(), int(expires_at), item)


def _call_with_decoded_items(
    function: Callable[[list[Any]], Any], codec: Codec, items: list[bytes]
) -> Any:
    return function([codec.loads(item) for item in items])


@cache
def _warn_of_unknown_context(label: str, type_name: str) -> None:
    logger.warning(
        "%s shares batches only within each process: its tenant, time zone or database OPTIONS "
        "contain a %s, which cannot be compared across processes.",
        label,
        type_name,
    )
