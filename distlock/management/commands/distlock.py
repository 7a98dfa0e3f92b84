import math
import os
import re
import shutil
import sys
from argparse import SUPPRESS, ArgumentTypeError
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management.base import BaseCommand, CommandError, CommandParser
from django.db import DatabaseError

from distlock._activity.report import read_report
from distlock._conf.names import clean_names
from distlock._conf.options import LockOptions, parse_options
from distlock._conf.process import get_process
from distlock._conf.text import escape_invisible
from distlock._core.records import LockInfo
from distlock._inspection.locks import describe_lock, force_release, list_locks
from distlock._inspection.sessions import end_session, find_session, get_session_databases
from distlock._lock import create_lock_for
from distlock._logging import logger
from distlock._once.runs import delete_run_records, get_record_databases
from distlock.exceptions import LockBusy, LockLost, LockUnavailable
from distlock.management import _child, _dispatch, _stats
from distlock.management._display import escape_text, format_holder, format_json, format_locks
from distlock.models import RunRecord

# Exit statuses: 69, 74 and 75 are from sysexits.h, and 126 and 127 are shell conventions.
UNAVAILABLE, LOST, BUSY, NOT_EXECUTABLE, NOT_FOUND = 69, 74, 75, 126, 127


class Command(BaseCommand):
    help = (
        "Lists locks, shows their activity, releases one, runs a program under one, "
        "forgets that work has run, or sends the tasks in the outbox."
    )
    # System checks may query the database, and must not block the release of a stuck lock.
    requires_system_checks = []

    def add_arguments(self, parser: CommandParser) -> None:
        subparsers = parser.add_subparsers(dest="action", required=True, parser_class=_ActionParser)

        listing = subparsers.add_parser("list", help="Show the locks that are held or waited for.")
        listing.add_argument("search", nargs="?", default="", help="Any part of a name.")
        listing.add_argument("--json", action="store_true", help="Print every detail, as JSON.")

        stats = subparsers.add_parser("stats", help="Show what locks have done lately.")
        stats.add_argument(
            "--since",
            type=_parse_period,
            default="24h",
            help="How far back, such as 30m, 12h or 7d (default: %(default)s).",
        )
        stats.add_argument("--json", action="store_true", help="Print every detail, as JSON.")

        release = subparsers.add_parser("release", help="End a hold, and pass the lock on.")
        release.add_argument("name", help="The lock's whole name, as list shows it.")
        release.add_argument("--fence", type=int, help="End only the hold with this fence.")
        release.add_argument(
            "--terminate-db",
            action="store_true",
            help="Also end a former holder's PostgreSQL session, if its transaction is open.",
        )

        forget = subparsers.add_parser("forget", help="Let work that has run once run again.")
        forget.add_argument("name", help="The record's whole name, as the admin shows it.")

        dispatch = subparsers.add_parser("dispatch", help="Send the tasks that are in the outbox.")
        dispatch.add_argument("--app", help="As celery -A. By default, the project's Celery app.")

        run = subparsers.add_parser(
            "run",
            help="Run a program under a lock.",
            usage="%(prog)s [options] name -- command [argument ...]",
            # An omitted option defaults to its value in the DISTLOCK setting.
            argument_default=SUPPRESS,
        )
        run.set_defaults(command=[])
        run.add_argument("name", help="The lock's name.")
        for option, parse_value, text in [
            ("--wait", _parse_wait, 'The longest wait: 0 tries once, or "forever".'),
            ("--lease", _parse_seconds, "How long the lock outlives a freeze or an outage."),
            ("--min-hold", _parse_seconds, "Keep the lock taken for at least this long."),
            ("--max-hold", _parse_seconds, "Stop the command after this long."),
        ]:
            run.add_argument(option, type=parse_value, metavar="SECONDS", help=text)
        run.add_argument("--shared", action="store_true", help="Share the lock with other readers.")
        run.add_argument("--limit", type=int, metavar="N", help="Admit this many holders.")
        run.add_argument(
            "--kill-after",
            type=_parse_seconds,
            default=5,
            metavar="SECONDS",
            help="How long a command that must stop has before SIGKILL (default: %(default)s).",
        )
        run.add_argument(
            "--busy-status",
            type=int,
            choices=range(256),
            default=BUSY,
            metavar="N",
            help="The exit status when the lock is busy (default: %(default)s).",
        )

    def handle(self, *args: object, action: str, **options: object) -> None:
        try:
            getattr(self, f"handle_{action}")(**options)
        except LockUnavailable as error:
            raise _create_command_error(error, UNAVAILABLE) from error
        except (ImproperlyConfigured, ValueError) as error:
            raise _create_command_error(error) from error

    def handle_list(self, search: str, json: bool, **options: object) -> None:
        locks = list_locks(search)
        if json:
            self.stdout.write(format_json([asdict(lock) for lock in locks]))
        elif locks:
            self.stdout.write(format_locks(locks))
        else:
            self.stdout.write("No lock matches." if search else "No locks are held.")

    def handle_stats(self, since: float, json: bool, **options: object) -> None:
        if not get_process().settings.activity:
            raise CommandError('Activity is not recorded, because DISTLOCK["ACTIVITY"] is False.')
        report = read_report(since)
        self.stdout.write(_stats.serialize_report(report) if json else _stats.format_report(report))

    def handle_forget(self, name: str, **options: object) -> None:
        # `name` may be copied from the admin, which escapes control characters and joins names.
        if not (delete_run_records([name]) or _forget_by_display_name(name)):
            raise CommandError(f"There is no record of {name!r}.")
        logger.warning("The record of %r was forgotten from the command line.", name)
        self.stdout.write(f"Forgot {name!r}. That work may now run again.")

    def handle_dispatch(self, app: str | None, **options: object) -> None:
        _dispatch.dispatch_outbox(app, self.stdout.write, UNAVAILABLE)

    def handle_release(
        self, name: str, fence: int | None, terminate_db: bool, **options: object
    ) -> None:
        lock = _find_lock(name)
        holders = [holder for holder in lock.holders if fence in (None, holder.fence)]
        if len(holders) > 1:
            raise CommandError(f"Choose one of the holders with --fence:\n{format_locks([lock])}")
        is_released = bool(holders) and force_release(lock.name, holders[0].fence)
        if is_released:
            self.stdout.write(f"Released {lock.name!r}, held by {format_holder(holders[0])}.")
        # Run even if `is_released` is false: a stalled holder's lease has usually expired.
        has_ended = terminate_db and self.end_sessions(lock.name)
        if not (is_released or has_ended):
            with_fence = "" if fence is None else f" with fence {fence}"
            raise CommandError(f"Nobody holds {lock.name!r}{with_fence}.")

    def end_sessions(self, name: str) -> bool:
        has_ended = False
        for using in get_session_databases():
            try:
                session = find_session(name, using)
                if session and end_session(name, using, session.xid):
                    self.stdout.write(f"Ended PostgreSQL session {session.pid} on {using!r}.")
                    has_ended = True
            except DatabaseError as error:
                message = f"No session could be ended on {using!r}: {error}"
                raise _create_command_error(message) from error
        if not has_ended:
            self.stdout.write("No former holder has a transaction open in PostgreSQL.")
        return has_ended

    def handle_run(
        self, name: str, command: list[str], kill_after: float, busy_status: int, **options: object
    ) -> None:
        if os.name != "posix":
            raise CommandError("run needs process groups, which this system does not have.")
        if not command:
            raise CommandError("Give the command after --, as in: distlock run NAME -- COMMAND")
        # Check `command` first, or --min-hold would keep the lock after a failed exec.
        if not shutil.which(command[0]):
            status = NOT_EXECUTABLE if os.path.exists(command[0]) else NOT_FOUND
            raise CommandError(f"{command[0]!r} is not a program.", returncode=status)
        lock_options = {key: options[key] for key in LockOptions.__optional_keys__ & {*options}}
        # Omit the arguments from `label`, because they may contain secrets.
        label = f"distlock run: {os.path.basename(command[0])}"
        lock = create_lock_for([name], parse_options({**lock_options, "using": None}), None, label)
        try:
            with _child.handle_signals(lambda number: sys.exit(128 + number)), lock as hold:
                env = {**os.environ, "DISTLOCK_NAME": name, "DISTLOCK_FENCE": str(hold.fence)}
                status = _child.supervise_command(command, env, lambda: hold.lost, kill_after)
        except LockBusy as error:
            if busy_status:
                raise _create_command_error(error, busy_status) from error
            return
        except LockLost as error:
            raise _create_command_error(error, LOST) from error
        except OSError as error:
            raise _create_command_error(error, NOT_EXECUTABLE) from error
        if status:
            sys.exit(status)


class _ActionParser(CommandParser):
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        # Django has already applied these options, at any position in `sys.argv`.
        for option in ("--settings", "--pythonpath"):
            self.add_argument(option, default=SUPPRESS, help=SUPPRESS)

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self.get_default("command") is None:
            return super().parse_known_args(args, namespace)
        # argparse would drop a second "--" from the command.
        index = args.index("--") if "--" in args else len(args)
        namespace, unknown = super().parse_known_args(args[:index], namespace)
        if unknown and index == len(args):
            self.error("the command goes after --")
        namespace.command = args[index + 1 :]
        return namespace, unknown


def _forget_by_display_name(name: str) -> bool:
    records = RunRecord.objects.filter(name=escape_invisible(name))
    # Compare `name` in Python too, because MySQL's collation is case-insensitive.
    rows = [row for db in get_record_databases() for row in records.using(db) if row.name == name]
    for row in rows:
        row.delete(using=row._state.db)
    return bool(rows)


def _find_lock(name: str) -> LockInfo:
    """Return the lock `name`, raw or escaped as in `list` output: argv cannot contain NUL."""
    clean_names([name])
    lock = describe_lock(name)
    if lock.holders or "\\" not in name:
        return lock
    return next((other for other in list_locks() if escape_text(other.name) == name), lock)


def _create_command_error(error: object, status: int = 1) -> CommandError:
    return CommandError(escape_invisible(str(error).strip()), returncode=status)


def _parse_seconds(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"{text!r} is not a number of seconds")


def _parse_period(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)\s*([smhdw])", text.strip().lower())):
        raise ArgumentTypeError(f"{text!r} is not a period, such as 30m, 12h or 7d")
    return float(match[1]) * {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}[match[2]]


def _parse_wait(text: str) -> float | None:
    return None if text.strip().lower() == "forever" else _parse_seconds(text)
