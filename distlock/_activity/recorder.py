"""Writes a process's statistics to Redis, using the runtime's threads and connections."""

import atexit
import sys
import threading
import time
from collections import deque
from functools import partial

from distlock._conf.process import Process, get_running_runtime, post_build_hooks
from distlock._core.journal import Incident, IncidentKind, Journal, Subject, Wait
from distlock._core.runtime import Runtime
from distlock._events import WAIT_KINDS, Event, Kind, Source, add_subscriber
from distlock._logging import logger
from distlock._redis.clock import monotonic
from distlock._redis.commands import Command, decode
from distlock._redis.router import REQUEST_TIMEOUT, Unreachable
from distlock._redis.server import Request
from distlock.exceptions import LockDeadlock

from . import store
from .counters import Counters

#: Seconds between reads of the journal, and between writes to Redis.
READ_INTERVAL, WRITE_INTERVAL = 0.5, 5.0
#: The maximum number of commands buffered during a Redis outage: five minutes of writes.
MAX_UNSENT_COMMANDS = 180
#: Maps each `Event.kind` that is recorded as an incident to the stored `IncidentKind`.
_INCIDENT_KINDS: dict[Kind, IncidentKind] = {
    "lost": "lost",
    "takeover": "takeover",
    "session_ended": "ended",
    "force_released": "forced",
}


def install() -> None:
    post_build_hooks.add(_apply_settings)
    add_subscriber(_record_hold, "released")
    add_subscriber(_record_wait, *WAIT_KINDS)
    add_subscriber(_record_incident, *_INCIDENT_KINDS)
    atexit.register(flush)
    if sys.modules.get("celery"):  # Celery's pool processes do not run `atexit` handlers
        from celery.signals import worker_process_shutdown

        worker_process_shutdown.connect(flush)


def flush(**kwargs: object) -> None:
    """Write this process's counters, and wait up to `REQUEST_TIMEOUT` for the replies."""
    if (runtime := get_running_runtime()) and isinstance(recorder := runtime.journal, Recorder):
        recorder.write()
        deadline = monotonic() + REQUEST_TIMEOUT
        while recorder.send_lock.locked() and monotonic() < deadline:
            time.sleep(0.002)


def _record_hold(event: Event) -> None:
    source = event.source
    if journal := source.runtime.journal:
        journal.holds.append(
            (source.template, source.given_name, source.label, event.held_for, source.has_waited)
        )


def _record_wait(event: Event) -> None:
    source, error = event.source, event.error
    if not ((source.has_waited or error) and (journal := source.runtime.journal)):
        return
    subject, waited = _get_subject(source), event.waited if source.has_waited else 0
    journal.events.append(Wait(subject, waited, error is not None))
    if isinstance(error, LockDeadlock):
        cycle = "; ".join(f"{name} ({holder})" for name, holder in error.cycle)
        journal.events.append(Incident(subject, "deadlock", cycle, waited))
    elif event.is_slow_wait:
        journal.events.append(Incident(subject, "slow", event.holder, waited))


def _record_incident(event: Event) -> None:
    subject, detail = _get_subject(event.source), event.reason or event.holder
    if event.kind == "session_ended":
        detail = f"{event.using}, session {event.session}"
    elif event.kind == "force_released":  # `force_release` receives no name template
        subject, detail = subject._replace(pattern=""), f"fence {event.fence}"
    if journal := event.source.runtime.journal:
        journal.events.append(Incident(subject, _INCIDENT_KINDS[event.kind], detail))


def _get_subject(source: Source) -> Subject:
    return Subject(source.pattern, source.name, decode(source.label))


def _apply_settings(process: Process) -> None:
    runtime = process.runtime
    if not process.settings.activity:
        runtime.journal = None
    elif not runtime.journal:
        runtime.journal = Recorder(runtime)


class Recorder(Journal):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self._runtime = runtime
        self._counters = Counters()
        self._counters_lock = threading.Lock()
        self._written_at = monotonic()
        self._unsent: deque[Command] = deque(maxlen=MAX_UNSENT_COMMANDS)
        #: Allows one in-flight write, so that a lease renewal never queues behind a backlog.
        self.send_lock = threading.Lock()
        self._has_warned = False
        if not runtime.renewer.is_suspended:
            runtime.renewer.schedule_periodic(self._poll_journal, READ_INTERVAL)

    def write(self) -> None:
        with self._counters_lock:
            now, self._written_at = store.get_wall_time(), monotonic()
            self._counters.read_journal(self, now)
            rows, self._counters = self._counters.rows, Counters()
            if rows:
                self._unsent.extend(store.build_write_commands(self._runtime.prefix, rows, now))
        self._start_sending()

    def _poll_journal(self) -> None:
        if self._runtime.journal is not self:
            del self._runtime.renewer.repeating[self._poll_journal]
        elif monotonic() - self._written_at >= WRITE_INTERVAL:
            self.write()
        else:
            with self._counters_lock:
                self._counters.read_journal(self, store.get_wall_time())

    def _start_sending(self) -> None:
        if self._unsent and self.send_lock.acquire(blocking=False):
            self._send_next_command()

    def _send_next_command(self) -> None:
        try:
            command = self._unsent.popleft()
        except IndexError:
            self.send_lock.release()
            self._start_sending()  # another thread may have appended to `_unsent` meanwhile
            return
        router = self._runtime.router
        request = Request(
            command, monotonic() + REQUEST_TIMEOUT, partial(self._handle_reply, command)
        )
        try:
            router.submit(request)
        except RuntimeError as error:
            if threading.main_thread().is_alive():
                raise
            # No thread can start during interpreter shutdown.
            if server := router.get_server(request.key):
                server.send_batch([request])
            else:
                request.done(error)

    def _handle_reply(self, command: Command, reply: object) -> None:
        if not isinstance(reply, Exception):
            self._send_next_command()
            return
        if not Unreachable(reply, sent=True).refused:
            if len(self._unsent) < MAX_UNSENT_COMMANDS:
                self._unsent.appendleft(command)
        elif not self._has_warned:
            self._has_warned = True
            message = "Activity is not being recorded, because Redis refuses it: %s"
            self._runtime.renewer.report(partial(logger.warning, message, reply))
        self.send_lock.release()
