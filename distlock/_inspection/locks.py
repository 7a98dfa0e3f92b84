"""Lists, describes and force-releases locks. No function here acquires a lock."""

import secrets
from collections.abc import Iterable, Iterator
from itertools import starmap
from operator import attrgetter

from redis import RedisError, ResponseError
from redis.connection import AbstractConnection

from distlock._conf.names import clean_names
from distlock._conf.process import get_process
from distlock._conf.text import normalize_text
from distlock._core.records import LockInfo, Snapshot, parse_lock
from distlock._core.runtime import Runtime
from distlock._core.scripts import DESCRIBE, FORCE_RELEASE
from distlock._events import Event, Source, emit
from distlock._redis.commands import create_command, decode, encode, pack_command
from distlock._redis.server import Server
from distlock.exceptions import LockUnavailable

#: Keys per round trip. Redis spends about 1 ms on a batch of this size.
BATCH_SIZE = 1000

_TIME = pack_command(("TIME",))


def list_locks(search: str = "") -> list[LockInfo]:
    """Return a `LockInfo` for each lock that is held or waited for, sorted by name.

    Args:
        search: A case-insensitive substring of the name. Glob characters are literal.

    Raises:
        LockUnavailable: Redis cannot be reached.
    """
    return sorted(_parse_active_locks(iter_snapshots(search)).values(), key=attrgetter("name"))


def iter_snapshots(search: str = "") -> Iterator[Snapshot]:
    """Yield a snapshot of each lock matching `search`, even if idle. SCAN may repeat a lock."""
    runtime, search = get_process().runtime, normalize_text(search.strip())
    for server in runtime.get_primaries():
        yield from _scan_snapshots(runtime, server, search)


def _parse_active_locks(snapshots: Iterable[Snapshot]) -> dict[str, LockInfo]:
    return {
        lock.name: lock for lock in starmap(parse_lock, snapshots) if lock.holders or lock.waiters
    }


def _scan_snapshots(runtime: Runtime, server: Server, search: str) -> Iterator[Snapshot]:
    connection = None
    try:
        for keys in scan_keys(runtime, server, runtime.key_prefix, search):
            # Use a dedicated connection, so that no renewal queues behind these reads.
            connection = connection or server.connect()
            yield from _read_batch(connection, keys)
    except (RedisError, OSError) as error:
        raise LockUnavailable("", str(error)) from error
    finally:
        if connection:
            connection.disconnect()


def scan_keys(
    runtime: Runtime, server: Server, prefix: bytes, search: str = ""
) -> Iterator[dict[bytes, str]]:
    """Yield batches of keys with `prefix` whose names contain `search`, as `{key: name}`."""
    pattern, start, cursor = prefix + b"*", len(prefix), None
    while cursor != b"0":
        command = create_command("SCAN", cursor or 0, "MATCH", pattern, "COUNT", BATCH_SIZE)
        cursor, keys = runtime.call(command, server=server)
        names = {key: decode(key[start:]) for key in keys}
        if search:
            names = {key: name for key, name in names.items() if search in normalize_text(name)}
        if names:
            yield names


def _read_batch(connection: AbstractConnection, keys: dict[bytes, str]) -> Iterator[Snapshot]:
    requests = b"".join([pack_command((b"HVALS", key)) for key in keys])
    connection.send_packed_command((_TIME + requests,), False)  # type: ignore[no-untyped-call]
    now, moved_names = _parse_microseconds(connection.read_response()), []
    for name in keys.values():
        try:
            yield name, connection.read_response(), now
        except ResponseError:  # the key has moved to another cluster node since the scan
            moved_names.append(name)
    yield from _read_snapshots(moved_names)


def describe_lock(name: str) -> LockInfo:
    """Return the lock with the full name `name`. An idle lock has no holders or waiters."""
    runtime = get_process().runtime
    clock, values = runtime.call(DESCRIBE(runtime.key_prefix + encode(name)), name)
    return parse_lock(name, values, _parse_microseconds(clock))


def describe_locks(names: Iterable[str]) -> dict[str, LockInfo]:
    """Return the non-idle locks among `names`, read in one pipeline."""
    return _parse_active_locks(_read_snapshots(names))


def _read_snapshots(names: Iterable[str]) -> Iterator[Snapshot]:
    runtime, names = get_process().runtime, list(names)
    replies = runtime.call_all([DESCRIBE(runtime.key_prefix + encode(name)) for name in names])
    for name, (clock, values) in zip(names, replies, strict=True):
        yield name, values, _parse_microseconds(clock)


def _parse_microseconds(clock: list[bytes]) -> int:
    return int(clock[0]) * 1_000_000 + int(clock[1])


def get_full_name(name: str) -> str:
    """Return `name` with KEY_FUNCTION applied, as `list_locks` reports it."""
    key_function = get_process().settings.key_function
    return key_function(name) if key_function else name


def force_release(name: str, fence: int) -> bool:
    """Force-release a hold, and return whether the hold existed.

    The holder is notified, and the lock is granted to the next waiter.

    Args:
        name: The lock name as returned by `list_locks`. `KEY_FUNCTION` is not applied.
        fence: The holder's fence. A later holder, with another fence, is not affected.

    Raises:
        LockUnavailable: Redis cannot be reached.
    """
    [name] = clean_names([name])
    return end_hold(name, fence, request_id=secrets.token_hex(8))


def end_hold(name: str, fence: int, request_id: str) -> bool:
    """Force-release the hold with `fence`. Idempotent per `request_id` for ten seconds."""
    runtime = get_process().runtime
    key = runtime.key_prefix + encode(name)
    ended = bool(runtime.call(FORCE_RELEASE(key, f"operator:{request_id}", int(fence)), name))
    if ended:
        emit(Event("force_released", Source(runtime, name), fence))
    return ended
