"""Daemon threads that are safe across a fork, and a thread that processes items in batches."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable

from .wakeups import create_idle_wakeup

logger = logging.getLogger("distlock")

MAX_BATCH_SIZE = 500


def start_thread(name: str, target: Callable[[], None]) -> None:
    def run_target(pid: int = os.getpid()) -> None:
        target()
        if os.getpid() != pid:
            # Under gevent this thread survives a fork, and `threading` would fail at its exit.
            threading.Event().wait()

    threading.Thread(target=run_target, name=f"distlock-{name}", daemon=True).start()


class BatchThread[T]:
    """Passes queued items to `handle_batch`. The first `put()` starts the thread."""

    def __init__(self, name: str, handle_batch: Callable[[list[T]], None]) -> None:
        self._name, self._handle_batch = name, handle_batch
        self._items: deque[T] = deque()
        self._wakeup = create_idle_wakeup()
        self._start_once = threading.Lock()
        self._is_closed = False

    def put(self, item: T) -> None:
        self._items.append(item)
        if not self._start_once.locked() and self._start_once.acquire(blocking=False):
            try:
                start_thread(self._name, self._run)
            except BaseException:
                self._start_once.release()
                raise
        self._wakeup.set()

    def close(self) -> None:
        self._is_closed = True
        self._wakeup.set()

    def _run(self) -> None:
        while not self._is_closed:
            if not (count := min(len(self._items), MAX_BATCH_SIZE)):
                self._wakeup.sleep(3600)
                continue
            try:
                self._handle_batch([self._items.popleft() for _ in range(count)])
            except Exception:
                logger.exception("Unexpected error in distlock's %s thread.", self._name)
