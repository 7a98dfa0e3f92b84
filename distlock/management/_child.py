"""Runs a command in a child process group, and terminates the group when the lock is lost."""

import os
import signal
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress

from distlock._redis.clock import monotonic

POLL_INTERVAL = 0.02

# The kernel closes the pipe on any exit of this process, and the shell then kills the group.
_WATCHDOG = 'read -r group || exit; read -r _; kill -s KILL -- "-$group"'


def supervise_command(
    command: Sequence[str], env: Mapping[str, str], is_lost: Callable[[], bool], kill_after: float
) -> int:
    """Run `command` and return its shell-style exit status. Raises `OSError` if exec fails."""
    pending_signals: deque[int] = deque()
    with handle_signals(pending_signals.append), _start_watchdog() as watch_group:
        # In a new session, `killpg()` reaches all descendants, and Ctrl-C is not delivered twice.
        child = subprocess.Popen(command, env=env, start_new_session=True)
        is_interrupted = True
        try:
            watch_group(child.pid)
            is_interrupted = _wait_for_child(child, pending_signals, is_lost)
        finally:
            # Terminate the group, or orphaned descendants would run after the lock's release.
            if is_interrupted:
                _terminate_group(child, kill_after)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


@contextmanager
def handle_signals(callback: Callable[[int], None]) -> Iterator[None]:
    def install_handler(signum: int, handler: Callable[[int], None]) -> None:
        # Keep SIG_IGN, as set by nohup, so that the child inherits the disposition.
        if signal.getsignal(signum) != signal.SIG_IGN:
            previous = signal.signal(signum, lambda signum, frame: handler(signum))
            stack.callback(signal.signal, signum, previous)

    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for name in ("HUP", "INT", "QUIT", "TERM", "USR1", "USR2"):
                install_handler(signal.Signals[f"SIG{name}"], callback)
            # Ignore SIGTSTP, which would suspend lease renewal but not the child.
            install_handler(signal.SIGTSTP, lambda signum: None)
        yield


def _wait_for_child(
    child: subprocess.Popen[bytes], pending_signals: deque[int], is_lost: Callable[[], bool]
) -> bool:
    """Wait until `child` exits or `is_lost()`. Return whether a signal or lock loss occurred."""
    is_signalled = False
    while not is_lost():
        while pending_signals:
            is_signalled = True
            _signal_group(child, pending_signals.popleft())
        if child.poll() is not None:
            return is_signalled or child.returncode < 0
        time.sleep(POLL_INTERVAL)
    return True


def _terminate_group(child: subprocess.Popen[bytes], kill_after: float) -> None:
    deadline = monotonic() + kill_after
    # If `child` has exited on a signal, its descendants may already be cleaning up.
    if child.returncode is None:
        _signal_group(child, signal.SIGTERM)
    while monotonic() < deadline and (child.poll() is None or _signal_group(child, 0)):
        time.sleep(POLL_INTERVAL)
    _signal_group(child, signal.SIGKILL)
    child.wait()


def _signal_group(child: subprocess.Popen[bytes], signum: int) -> bool:
    with suppress(ProcessLookupError, PermissionError):  # macOS: EPERM for a group of zombies
        os.killpg(child.pid, signum)
        return True
    return False


@contextmanager
def _start_watchdog() -> Iterator[Callable[[int], object]]:
    """Yield a function that registers a process group to be killed when this process dies."""
    reader, writer = os.pipe()
    with open(reader, "rb") as read_end, open(writer, "wb", buffering=0) as write_end:
        shell = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHDOG],
            stdin=read_end,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            yield lambda group: write_end.write(b"%d\n" % group)
        finally:
            shell.kill()
            shell.wait()
