"""Runs module-level functions in other Django processes, against the same servers."""

import multiprocessing
import os
import pickle
import signal
import threading
import traceback

import pytest

from scripts.lib.child import Watchdog

TIMEOUT = 30

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, "tests.support.preload"])


class Channel:
    """One endpoint of the message pipe between a test and a spawned process."""

    def __init__(self, pipe=None):
        self._pipe = pipe
        self._send_lock = threading.Lock()

    def send(self, message=None):
        with self._send_lock:
            self._pipe.send(message)

    def receive(self, timeout=TIMEOUT):
        return _receive_message(self._pipe, timeout)


#: In a spawned process, the `Channel` to the parent test process.
parent = Channel()


class Process(Channel):
    def __init__(self, function, args, kwargs):
        message_pipe, child_message_pipe = _context.Pipe()
        super().__init__(message_pipe)
        self._result_pipe, child_result_pipe = _context.Pipe(duplex=False)
        self._process = _context.Process(
            target=_run_child, args=(child_message_pipe, child_result_pipe, function, args, kwargs)
        )
        with child_message_pipe, child_result_pipe:
            self._process.start()
        self.pid = self._process.pid
        self._watchdog = Watchdog(self.pid)

    def receive(self, timeout=TIMEOUT):
        try:
            return super().receive(timeout)
        except EOFError, ConnectionError:
            pass
        raise AssertionError(f"The process returned {self.result()!r} without sending a message.")

    def result(self, timeout=TIMEOUT):
        """Join the process, and return its function's result or re-raise its exception."""
        value, error = _receive_message(self._result_pipe, timeout)
        self._process.join(timeout)
        if error:
            raise error
        return value

    @property
    def finished(self):
        return self._result_pipe.poll()

    def pause(self):
        os.kill(self.pid, signal.SIGSTOP)

    def resume(self):
        os.kill(self.pid, signal.SIGCONT)

    def kill(self):
        if self._process.is_alive():
            self._process.kill()
        self._process.join()

    def close(self):
        self.kill()
        self._watchdog.cancel()
        self._pipe.close()
        self._result_pipe.close()


def _receive_message(pipe, timeout):
    if not pipe.poll(timeout):
        raise TimeoutError(
            f"No message received from the other process within timeout={timeout} s."
        )
    return pipe.recv()


def _run_child(message_pipe, result_pipe, function, args, kwargs):
    parent._pipe = message_pipe
    try:
        result_pipe.send((function(*args, **kwargs), None))
    except BaseException as error:
        result_pipe.send((None, _make_picklable(error)))


def _make_picklable(error):
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = RuntimeError(repr(error))
    copy.add_note(f"In process {os.getpid()}:\n{''.join(traceback.format_exception(error))}")
    return copy


@pytest.fixture
def spawn(request):
    """A factory: `spawn(function, *args, **kwargs)` returns a `Process`, killed at teardown."""
    # Set up the database first, so its flush runs last: a child's open transaction would block it.
    if "transactional_db" in request.fixturenames:
        request.getfixturevalue("transactional_db")

    def spawn_process(function, /, *args, **kwargs):
        process = Process(function, args, kwargs)
        request.addfinalizer(process.close)
        return process

    return spawn_process
