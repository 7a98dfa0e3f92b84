"""Forked processes, which inherit all imports and therefore start in milliseconds."""

import multiprocessing
import os
import signal
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from time import monotonic, sleep

from scripts.lib.child import Watchdog

context = multiprocessing.get_context("fork")


class ProcessFailedError(Exception):
    pass


class ForkedProcess[T]:
    """Calls `function` in a child process, in the parent's process group."""

    def __init__(self, function: Callable[[], T]) -> None:
        self._receiver, sender = context.Pipe(duplex=False)
        self.pid = os.fork()
        if self.pid == 0:
            _run_and_send_result(function, sender)
        sender.close()

    def get_result(self, timeout: float | None = None) -> T:
        if not self._receiver.poll(timeout):
            raise ProcessFailedError(f"the child process did not finish in {timeout:.0f} s")
        try:
            outcome: T | ProcessFailedError = self._receiver.recv()
        except EOFError:
            raise ProcessFailedError("the child process exited without a result") from None
        if isinstance(outcome, ProcessFailedError):
            raise outcome
        return outcome


def _run_and_send_result(function: Callable[[], object], sender: Connection) -> None:
    try:
        sender.send(function())
    except Exception as error:
        traceback.print_exc()
        sender.send(ProcessFailedError(format_error(error)))
    finally:
        os._exit(0)  # skip exit handlers: the parent stops the servers


@contextmanager
def fork_process_group[T](function: Callable[[], T]) -> Iterator[ForkedProcess[T]]:
    """Run `function` in a new process group, and kill the group when the block exits."""

    def run_in_new_session() -> T:
        os.setsid()
        return function()

    child = ForkedProcess(run_in_new_session)
    watchdog = Watchdog(-child.pid)
    try:
        yield child
    finally:
        os.kill(child.pid, signal.SIGKILL)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        os.waitpid(child.pid, 0)
        watchdog.cancel()


def format_error(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:120]


def sleep_until(deadline: float) -> None:
    if (remaining := deadline - monotonic()) > 0:
        sleep(remaining)
