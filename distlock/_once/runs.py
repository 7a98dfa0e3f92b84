"""The core of `run_once`, `idempotent` and `lock_once`.

The run record is inserted in the run's transaction, so both commit atomically. The lock makes a
duplicate wait. If Redis grants the lock twice, the record's primary key rolls the second run back.
"""

import json
import os
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from hashlib import blake2b
from typing import Any

from django.db import IntegrityError, connections
from django.db.models import Model
from django.http import HttpRequest
from django.utils import timezone

from distlock._async import run_in_thread
from distlock._conf.names import Name, clean_names
from distlock._conf.options import Duration, clean_seconds
from distlock._conf.text import escape_invisible
from distlock._db import tables
from distlock._db.guard import get_open_transactions
from distlock._holds.state import HoldState
from distlock._holds.work_units import current_request, labels
from distlock._inspection.locks import get_full_name
from distlock._lock import Lock, get_transaction_alias, run_locked
from distlock._redis.clock import monotonic
from distlock._redis.commands import decode
from distlock._redis.wakeups import Wakeup
from distlock._requests import get_django_request
from distlock._templates import ResolvedName
from distlock.exceptions import LockError

from . import callback_failures, results, run_records
from .run_records import Origin, StoredRecord

#: Seconds for which a record lookup stays valid. Redis retains a released lock twice as long.
MAX_LOOKUP_AGE = 5


class UnrecordedResultError(Exception):
    """Rolls back the run without a record. The caller still receives the result, `args[0]`."""


class DuplicateRunError(Exception):
    """Rolls back the run, because a duplicate has committed its record."""


class SingleRun:
    """One call that runs at most once. `lock` must have `atomic=True`."""

    #: "user <pk>" for `ran_by`, if the request has no loaded user.
    user = ""
    is_saved = False

    def __init__(self, lock: Lock, keep: float | None, name: ResolvedName | None = None) -> None:
        """Identify the record by `name`, or by `lock.names` if `name` is `None`."""
        self.lock = lock
        self._keep = keep
        self._record_names = clean_names(name.names) if name else lock.names
        #: A repeated call must match this fingerprint as well as the record name.
        self.fingerprint = name.get_fingerprint() if name else ""
        self._queried_at: float | None = None
        #: The records from the last query, by key, including expired records.
        self._records: dict[str, StoredRecord] = {}

    def find_record(self) -> StoredRecord | None:
        """Return this call's record or `None`. Runs before acquisition: a replay needs no lock."""
        self._alias = alias = get_transaction_alias(self.lock)
        self._names = self.get_stored_names(self._record_names)
        self._keys = self.get_keys()
        # On MySQL and SQLite, a transaction that has run a query may not acquire a lock.
        if connections[alias].vendor != "postgresql" and get_open_transactions(alias):
            return None
        self._queried_at = monotonic()
        return self._query_record()

    def find_record_under_lock(self, hold: HoldState) -> StoredRecord | None:
        """Repeat `find_record` under `hold`, unless the lock has had no other recent holder."""
        self._callback_count = len(connections[self._alias].run_on_commit)
        is_recent = self._queried_at is not None and monotonic() - self._queried_at < MAX_LOOKUP_AGE
        return None if is_recent and hold.is_first_recent_grant() else self._query_record()

    def save_result(self, hold: HoldState, result: object) -> object:
        """Insert the record of `result` under `hold`. Return the result for the first caller."""
        alias = self._alias
        if connections[alias].needs_rollback:
            return result
        result, data = self.serialize_result(result)
        self._ran_by = escape_invisible(run_records.format_origin(self._get_origin(hold)))
        has_callbacks = callback_failures.has_non_robust_callbacks(alias, self._callback_count)
        keys = self.add_records(StoredRecord(self.fingerprint, data))
        if has_callbacks:
            callback_failures.mark_on_failure(alias, {(key, self._ran_by) for key in keys})
        self.is_saved = True
        return result

    def get_stored_names(self, names: Iterable[str]) -> list[str]:
        return _qualify_names(self._alias, map(get_full_name, names))

    def get_keys(self) -> list[str]:
        """Return the record keys to query: the name's key, then this call's variant key if any."""
        key = get_record_key(self._names)
        if not self.fingerprint:
            return [key]
        return [key, run_records.get_variant_key(key, self.fingerprint)]

    def get_record(self, key: str) -> StoredRecord | None:
        stored = self._records.get(key)
        return None if stored and stored.is_expired else stored

    def select_record(self) -> StoredRecord | None:
        """Return this call's record. If either fingerprint is empty, only the name must match."""
        for stored in filter(None, map(self.get_record, self._keys[::-1])):
            if not self.fingerprint or stored.fingerprint in ("", self.fingerprint):
                return stored
        return None

    def add_records(self, stored: StoredRecord) -> list[str]:
        """Insert `stored` as this call's record. Return the record keys that replay the result."""
        key = self._keys[-1 if self.get_record(self._keys[0]) else 0]
        self.insert_record(key, self._names, stored)
        return [key]

    def insert_record(self, key: str, names: Sequence[str], stored: StoredRecord) -> None:
        if key in self._records:
            run_records.delete_record(self._alias, key, only_if_expired=True)
        expires_at = None if self._keep is None else timezone.now() + timedelta(seconds=self._keep)
        name = escape_invisible(", ".join(names))
        try:
            run_records.insert_record(self._alias, key, name, stored, self._ran_by, expires_at)
        except IntegrityError:
            raise DuplicateRunError from None

    def serialize_result(self, result: object) -> tuple[object, bytes]:
        return result, results.dumps(result)

    def deserialize_result(self, data: bytes) -> object:
        return results.loads(data)

    def replay(self, stored: StoredRecord) -> object:
        if stored.has_failure_mark:
            error = LockError(
                f"The work named {self._names[0]!r} has committed, but an on_commit callback "
                "raised, so it is incomplete. Complete it, then clear the mark under Run records "
                "in the admin. To send a task reliably, use the outbox: "
                "LockedTask.delay_on_commit() or distlock.celery.send_on_commit()."
            )
            error.after_commit = True
            raise error
        return self.deserialize_result(stored.result)

    def replay_duplicate(self) -> object:
        if stored := self._query_record():
            return self.replay(stored)
        raise LockError(
            f"The work named {self._names[0]!r} was recorded while it ran, perhaps by a call of "
            "itself, so it has been rolled back."
        )

    async def run(
        self, function: Callable[[], Awaitable[object]], wakeup_type: type[Wakeup]
    ) -> object:
        if stored := await run_in_thread(wakeup_type, self.find_record):
            return self.replay(stored)

        async def run_and_record(hold: HoldState) -> object:
            if stored := await run_in_thread(wakeup_type, self.find_record_under_lock, hold):
                return self.replay(stored)
            return await run_in_thread(wakeup_type, self.save_result, hold, await function())

        try:
            return await run_locked(self.lock, run_and_record, wakeup_type)
        except UnrecordedResultError as error:
            return error.args[0]
        except DuplicateRunError:
            return await run_in_thread(wakeup_type, self.replay_duplicate)

    def _get_origin(self, hold: HoldState) -> Origin:
        label, caller = decode(hold.label), labels.get()[-1]
        is_direct = label.partition("[")[0] in ("", caller) or not caller
        request = getattr(self, "request", None) or current_request.get()
        user = _describe_user(request) or self.user.removeprefix("user ")
        work = (label or caller) if is_direct else f"{caller} > {label}"
        return Origin(user, work, f"pid {os.getpid()} on {socket.gethostname()}")

    def _query_record(self) -> StoredRecord | None:
        self._records = run_records.find_records(self._alias, self._keys)
        return self.select_record()


def _describe_user(request: HttpRequest | None) -> str:
    """Return the pk and username of `request.user`, or "" for an anonymous or unloaded user."""
    attributes: dict[str, Any] = vars(get_django_request(request)) if request else {}
    # Loading a lazy user would run queries, and add `Vary: Cookie` to the response.
    for name in ("user", "_cached_user", "_acached_user", "auth"):
        user: Any = attributes.get(name)
        is_loaded = issubclass(type(user), Model)
        if is_loaded and (field := getattr(user, "USERNAME_FIELD", None)):
            username = vars(user).get(field)  # absent if the field is deferred
            return f"{user.pk} ({username})" if username else str(user.pk)
    return ""


def _qualify_names(alias: str, names: Iterable[str]) -> list[str]:
    """Prefix `names` with the django-tenants schema, since tenants may share the table."""
    prefix = f"{tenant}/" if (tenant := tables.get_tenant_schema(alias)) else ""
    return [prefix + name for name in clean_names(list(names))]


def get_record_key(names: Iterable[str]) -> str:
    """Return a hash of `names`, which may be long, contain NUL, or differ only in case."""
    return blake2b(json.dumps(list(names)).encode(), digest_size=16).hexdigest()


def clean_keep(option: str, keep: Duration | None) -> float | None:
    return None if keep is None else clean_seconds(option, keep)


def validate_once_options(options: Mapping[str, object]) -> None:
    """Reject `options` that allow concurrent runs, or commit a run separately from its record."""
    if options.get("shared") or options.get("limit") is not None:
        raise ValueError("Work that runs once needs its lock alone, so not shared or limit.")
    if options.get("atomic") is False or options.get("using", "") is None:
        raise ValueError(
            "Work that runs once is recorded in its transaction, so it cannot have atomic=False "
            "or using=None."
        )


def get_record_databases() -> list[str]:
    """Return the writable aliases that have the run record table."""
    return [
        alias
        for alias in connections
        if not connections.settings[alias]["ENGINE"].endswith("dummy")
        and tables.is_table_allowed(alias)
        and run_records.has_table(alias)
    ]


def forget(*names: Name, using: str | None = None) -> bool:
    """Delete a run record, so that the work can run again.

    Args:
        *names: The name or names that `run_once` or `lock_once` gave the work.
            `KEY_FUNCTION` is applied.
        using: The alias of the record's database. By default, every database with the table.

    Returns:
        Whether a record was deleted.
    """
    return delete_run_records([get_full_name(name) for name in clean_names(names)], using)


def delete_run_records(names: list[str], using: str | None = None) -> bool:
    aliases = [using] if using else get_record_databases()
    keys = {alias: get_record_key(_qualify_names(alias, names)) for alias in aliases}
    return sum(run_records.delete_with_variants(alias, key) for alias, key in keys.items()) > 0
