"""The callers of batched functions that wait in this process.

- Callers that may share a batch are in one queue. The first caller is the *leader*, and only the
  leader requests the lock from Redis.
- After the grant, the leader dequeues its batch, and the next leader starts to wait immediately.
- A caller in the queue may leave. A caller in a batch must wait until the batch ends.

`leave_queue` and `finish_batch` are idempotent, so they can be repeated after an interrupt.
"""

import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence
from itertools import islice
from operator import attrgetter
from os import getpid
from typing import Any

from distlock._redis.clock import monotonic
from distlock._redis.wakeups import Wakeup

from .batch import Outcome

#: An ordered set, so that removal takes constant time.
type _Queue = OrderedDict[Caller, None]

#: Keyed by pid, because a fork copies callers that will never run, and possibly a locked mutex.
_queues: dict[tuple[int, Hashable], list[_Queue]] = {}
_mutexes: dict[int, threading.RLock] = {}


class Caller:
    #: The leader of this caller's batch.
    batch_leader: Caller | None = None
    #: For a leader, the monotonic time at which it formed its batch.
    batch_formed_at = 0.0
    outcome: Outcome | None = None
    #: Equal for callers that may share a batch. `None` if this caller cannot share a batch.
    sharing_key: object | None = None
    #: For a leader, the callers in its batch.
    batch: Sequence[Caller] = ()
    _lock_key: tuple[int, Hashable] | None = None

    def __init__(self, item: object, wakeup: Wakeup) -> None:
        self.item, self.wakeup, self.called_at = item, wakeup, monotonic()
        self._queue: _Queue = OrderedDict()
        self._pid = pid = getpid()
        self._mutex = _mutexes.get(pid) or _mutexes.setdefault(pid, threading.RLock())

    def join_queue(self, lock_key: Hashable, max_waiters: int) -> bool:
        """Join a queue for `lock_key`. Return `False` if `max_waiters` is reached."""
        with self._mutex:
            queues = _queues.get((self._pid, lock_key), [])
            if 0 <= max_waiters <= sum(map(len, queues)):
                return False
            self._lock_key = self._pid, lock_key
            for queue in queues:
                if queue and are_equal(key := next(iter(queue)).sharing_key, self.sharing_key):
                    # Share one key object per queue, to reduce garbage collection time.
                    self._queue, self.sharing_key = queue, key
                    break
            self._queue[self] = None
            if len(self._queue) == 1:
                self._publish_queue()
            return True

    def create_private_queue(self) -> None:
        """Become the leader of a queue that no other caller can join."""
        self._lock_key, self._queue = None, OrderedDict({self: None})

    def is_leader(self) -> bool:
        with self._mutex:
            return next(iter(self._queue), None) is self

    def leave_queue(self) -> bool:
        """Dequeue the caller. Return `False` if the caller is already in a batch."""
        with self._mutex:
            self._queue.pop(self, None)
            self._publish_queue()
            return self.batch_leader is None

    def promote_sync_caller(self) -> None:
        """Make the first sync caller the leader, since it may be blocking this task's thread."""
        with self._mutex:
            if caller := next((caller for caller in self._queue if caller.wakeup.blocking), None):
                self._queue.move_to_end(caller, last=False)
                self._publish_queue()

    def form_batch(self, max_size: int) -> list[Any]:
        """Dequeue up to `max_size` callers and return their items, or [] for a non-leader."""
        with self._mutex:
            if self.is_leader():
                self.batch_formed_at = monotonic()
                self.batch = sorted(islice(self._queue, max_size), key=attrgetter("called_at"))
                for caller in self.batch:
                    caller.batch_leader = self
                    del self._queue[caller]
                self._publish_queue()
            return [caller.item for caller in self.batch]

    def finish_batch(self, outcomes: dict[int, Outcome]) -> None:
        """Deliver `outcomes` by index. Requeue callers with no outcome just behind the leader."""
        with self._mutex:
            leader = next(iter(self._queue), None)
            for index, caller in reversed(list(enumerate(self.batch))):
                if index in outcomes:
                    caller.outcome = outcomes[index]
                elif caller.batch_leader is self:
                    self._queue[caller] = None
                    self._queue.move_to_end(caller, last=False)
                    caller.batch_leader = None
            if leader:
                self._queue.move_to_end(leader, last=False)
            self._publish_queue()
        for caller in self.batch:
            caller.wakeup.set()
        self.batch = ()

    def _publish_queue(self) -> None:
        """Register a non-empty `_queue` in `_queues` and wake its leader, or else unregister it."""
        if not (key := self._lock_key):
            return
        queues = [queue for queue in _queues.get(key, ()) if queue is not self._queue]
        if self._queue:
            queues.append(self._queue)
            next(iter(self._queue)).wakeup.set()
        if queues:
            _queues[key] = queues
        else:
            _queues.pop(key, None)


def are_equal(first: object, second: object) -> bool:
    try:
        return bool(first == second)
    except TypeError, ValueError:  # the comparison of arrays has no truth value
        return False
