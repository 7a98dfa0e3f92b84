"""Child processes that never outlive their parent."""

import os
import re
import signal
import subprocess
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from scripts.lib.waiting import wait_until


class Watchdog:
    """Kills `target` (a PID, or a negated process group ID) if this process exits without cleanup.

    A shell blocks on a pipe from this process, which the kernel closes even on SIGKILL.
    """

    SCRIPT = 'read _; kill -s "$1" -- "$0"; kill -s CONT -- "$0"; sleep 2; kill -s KILL -- "$0"'

    def __init__(self, target: int, stop_signal: signal.Signals = signal.SIGKILL) -> None:
        self._shell = subprocess.Popen(
            ["sh", "-c", self.SCRIPT, str(target), stop_signal.name.removeprefix("SIG")],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )

    def cancel(self) -> None:
        with self._shell:
            self._shell.kill()


class Child:
    """A context manager that runs `command` in a new process group.

    `ready` is a pattern that `start` waits for in the output. `env` is added to this process's
    environment. `options` are passed to `subprocess.Popen`.
    """

    def __init__(
        self,
        command: Sequence[str | Path],
        *,
        ready: str | None = None,
        env: Mapping[str, str] | None = None,
        log: Path | None = None,
        stop_signal: signal.Signals = signal.SIGTERM,
        **options: Any,
    ) -> None:
        self.command = list(command)
        self._ready = ready
        self._options = {"env": {**os.environ, **(env or {})}, **options}
        self._stop_signal = stop_signal
        self._watchdog: Watchdog | None = None
        self._cleanup = ExitStack()
        self.directory = Path(
            self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="distlock-"))
        )
        self.log = log or self.directory / "output.log"

    def __enter__(self) -> Self:
        _install_signal_handlers()
        self._cleanup.callback(self.stop)
        try:
            self.start()
        except BaseException:
            self._cleanup.close()
            raise
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._cleanup.close()

    @property
    def pid(self) -> int:
        return self.process.pid

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None

    def read_output(self) -> str:
        """Return the process's stdout and stderr since the last `start()`."""
        return self.log.read_bytes()[self._log_start :].decode(errors="replace")

    def start(self) -> None:
        with self.log.open("ab") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(
                self.command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                **self._options,
            )
        self._watchdog = Watchdog(-self.pid, self._stop_signal)
        if self._ready:
            self.wait_for_output(self._ready)

    def wait_for_output(self, pattern: str, timeout: float = 60) -> re.Match[str]:
        with suppress(TimeoutError):
            wait_until(
                lambda: re.search(pattern, self.read_output()) or not self.is_running, timeout
            )
        if match := re.search(pattern, self.read_output()):
            return match
        raise RuntimeError(
            f"{self.command[0]} output does not match {pattern!r}:\n{self.read_output()}"
        )

    def pause(self) -> None:
        self._signal_group(signal.SIGSTOP)

    def resume(self) -> None:
        self._signal_group(signal.SIGCONT)

    def stop(self, grace_period: float = 10) -> None:
        """Send `stop_signal`, wait up to `grace_period` seconds, then kill the process group."""
        if self._watchdog is None:
            return
        try:
            self.process.send_signal(self._stop_signal)
            self.resume()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(grace_period)
        finally:
            self.kill()

    def kill(self) -> None:
        """Send SIGKILL to the process group. `start()` can restart the process."""
        if self._watchdog is None:
            return
        self._signal_group(signal.SIGKILL)
        self.process.wait()
        self._watchdog.cancel()
        self._watchdog = None

    def _signal_group(self, signal_number: signal.Signals) -> None:
        # macOS raises PermissionError for a group that contains only zombies.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal_number)


def _install_signal_handlers() -> None:
    """Raise `KeyboardInterrupt` on SIGTERM and SIGHUP, so that context managers clean up."""
    if threading.current_thread() is threading.main_thread():
        for signal_number in (signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(signal_number) is signal.SIG_DFL:
                signal.signal(signal_number, signal.default_int_handler)
