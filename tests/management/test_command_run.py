"""`manage.py distlock run`, with real processes."""

import os
import signal
import subprocess
import sys

import pytest
from django.core.management import CommandError, call_command, execute_from_command_line

from distlock import Lock, force_release, list_locks
from distlock.testing import held_elsewhere, unavailable
from scripts.lib.waiting import wait_until
from tests.support.locks import find_lock, get_queue_length, is_held


def run_command(*arguments):
    call_command("distlock", "run", *map(str, arguments))


def run_manage_py(*arguments, ignored_signals=()):
    """Run the command line and return its exit status. `spawn` is faster than a subprocess."""
    # Reset signals that pytest may have inherited as ignored, from nohup or a background job.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    for number in ignored_signals:
        signal.signal(number, signal.SIG_IGN)
    try:
        execute_from_command_line(["manage.py", "distlock", "run", *map(str, arguments)])
    except SystemExit as exit:
        return exit.code
    return 0


class Script:
    """A shell script whose processes share a FIFO, so that EOF means that all have exited."""

    def __init__(self, directory):
        self.directory = directory
        os.mkfifo(directory / "pipe")
        self.pipe = os.open(directory / "pipe", os.O_RDONLY | os.O_NONBLOCK)
        self.output = ""

    def __call__(self, text):
        return "--", "sh", "-c", f'cd "{self.directory}"; exec >pipe; {text}'

    def has_ended(self):
        try:
            while data := os.read(self.pipe, 1000):
                self.output += data.decode()
        except BlockingIOError:
            return False
        return bool(self.output)

    def wait_for_output(self, word):
        wait_until(lambda: self.has_ended() or word in self.output)
        assert word in self.output


@pytest.fixture
def script(tmp_path):
    script = Script(tmp_path)
    yield script
    os.close(script.pipe)


def test_run_forwards_stdio_and_arguments_without_database(tmp_path):
    program = "import os, sys; print(input(), os.environ['DISTLOCK_NAME'], *sys.argv[1:]); exit(7)"
    command = [sys.executable, "-m", "django", "distlock", "run", "nightly job"]
    command += ["--settings=tests.settings", "--", sys.executable, "-c", program]
    result = subprocess.run(
        [*command, "--", "--help", "--wait", "*"],
        input="hello\n",
        env={**os.environ, "TEST_DATABASE_URL": f"sqlite:///{tmp_path}/db"},
        capture_output=True,
        text=True,
    )
    assert (result.returncode, result.stderr) == (7, "")
    assert result.stdout == "hello nightly job -- --help --wait *\n"
    assert not (tmp_path / "db").exists()
    assert list_locks() == []


def test_run_renews_lease_and_exports_fence(spawn, script):
    wrapper = spawn(run_manage_py, "job", "--lease=0.9", *script("echo $DISTLOCK_FENCE.; sleep 60"))
    script.wait_for_output(".")
    wait_until(lambda: find_lock("job").holders[0].held_for > 1)
    [holder] = find_lock("job").holders
    assert script.output == f"{holder.fence}.\n"
    assert (holder.pid, holder.label) == (wrapper.pid, "distlock run: sh")


def test_busy_lock_exits_75_without_running_command(tmp_path):
    with held_elsewhere("job"):
        with pytest.raises(CommandError, match="is held by") as caught:
            run_command("job", "--", "touch", tmp_path / "ran")
        run_command("job", "--busy-status=0", "--", "touch", tmp_path / "ran")
    assert caught.value.returncode == 75
    assert not (tmp_path / "ran").exists()


def test_outage_exits_69_without_running_command(tmp_path):
    with unavailable(), pytest.raises(CommandError) as caught:
        run_command("job", "--", "touch", tmp_path / "ran")
    assert caught.value.returncode == 69
    assert not (tmp_path / "ran").exists()


def test_min_hold_blocks_next_run():
    run_command("job", "--min-hold=60", "--", "true")
    with pytest.raises(CommandError, match="is held by"):
        run_command("job", "--wait=0", "--", "true")


@pytest.mark.parametrize(
    ("option", "options"), [("--shared", {"shared": True}), ("--limit=2", {"limit": 2})]
)
def test_run_supports_shared_and_counted_locks(option, options, in_thread):
    with Lock("job", **options):
        in_thread(run_command, "job", "--wait=0", option, "--", "true").result()
        with pytest.raises(CommandError, match="is held by"):
            in_thread(run_command, "job", "--wait=0", "--", "true").result()


@pytest.mark.parametrize(
    ("arguments", "cause", "status"),
    [
        (["job"], "after --", 1),
        (["job", "ls", "-l"], "after --", 1),
        (["", "--", "true"], "empty", 1),
        (["job", "--wait=5m", "--", "true"], "not a number of seconds", 1),
        (["job", "--lease=0", "--", "true"], "lease must be", 1),
        (["job", "--shared", "--limit=2", "--", "true"], "cannot have a limit", 1),
        (["job", "--min-hold=60", "--", "no-such-program"], "not a program", 127),
        (["job", "--min-hold=60", "--", __file__], "not a program", 126),
    ],
)
def test_invalid_arguments_acquire_no_lock(arguments, cause, status):
    with pytest.raises(CommandError, match=cause) as caught:
        run_command(*arguments)
    assert caught.value.returncode == status
    assert list_locks() == []


@pytest.mark.parametrize("name", ["TERM", "INT", "HUP", "USR1"])
def test_signal_is_forwarded_to_child(name, spawn, script):
    loop = f"trap 'exit 42' {name}; echo ready; while :; do sleep 0.05; done"
    wrapper = spawn(run_manage_py, "job", *script(loop))
    script.wait_for_output("ready")
    os.kill(wrapper.pid, signal.Signals[f"SIG{name}"])
    assert wrapper.result() == 42
    assert not is_held("job")


def test_lock_is_held_until_descendants_exit(spawn, script):
    child = "trap 'sleep 0.3; touch cleaned; exit' TERM; echo ready; while :; do sleep 0.05; done"
    wrapper = spawn(run_manage_py, "job", "--kill-after=1.5", *script(f"({child}) & wait"))
    script.wait_for_output("ready")
    os.kill(wrapper.pid, signal.SIGTERM)
    with Lock("job", wait=30):
        assert (script.directory / "cleaned").exists()
    assert wrapper.result() == 128 + signal.SIGTERM


def test_child_inherits_ignored_sighup(spawn, script):
    command = script("kill -s HUP $$ $PPID; echo alive")
    assert spawn(run_manage_py, "job", *command, ignored_signals=[signal.SIGHUP]).result() == 0
    script.wait_for_output("alive")


def test_sigint_while_waiting_cancels_acquisition(spawn, script):
    with held_elsewhere("job"):
        wrapper = spawn(run_manage_py, "job", "--wait=forever", *script("echo ran"))
        wait_until(lambda: get_queue_length("job"))
        os.kill(wrapper.pid, signal.SIGINT)
        assert wrapper.result() == 130
    assert not script.has_ended()


def test_lost_lock_kills_descendants_that_ignore_sigterm(spawn, script):
    text = "trap 'echo asked; exit' TERM; (trap '' TERM; echo ready; sleep 60) & wait"
    wrapper = spawn(run_manage_py, "job", "--kill-after=0.5", *script(text))
    script.wait_for_output("ready")
    force_release("job", find_lock("job").holders[0].fence)
    assert wrapper.result() == 74
    wait_until(script.has_ended)
    assert "asked" in script.output


def test_max_hold_terminates_command():
    with pytest.raises(CommandError, match="max_hold") as caught:
        run_command("job", "--max-hold=0.3", "--", "sleep", "100")
    assert caught.value.returncode == 74


def test_watchdog_kills_command_after_wrapper_sigkill(spawn, script):
    text = "trap '' TERM; sleep 60 & trap 'echo supervised' TERM; echo ready; wait; wait"
    wrapper = spawn(run_manage_py, "job", *script(text))
    script.wait_for_output("ready")
    os.kill(wrapper.pid, signal.SIGTERM)
    script.wait_for_output("supervised")
    wrapper.kill()
    wait_until(script.has_ended)
