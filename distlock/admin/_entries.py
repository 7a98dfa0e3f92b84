"""Change list entries: locks and task claims, reduced to the fields for searching and sorting.

There may be 100,000 entries, so only the displayed page is parsed into full records.
"""

from collections.abc import Callable
from datetime import UTC, datetime
from itertools import starmap
from operator import attrgetter
from typing import Any

from django.core.exceptions import ImproperlyConfigured

from distlock._conf.text import escape_invisible, normalize_text
from distlock._core.records import HolderInfo, LockInfo, Summary, summarize_lock
from distlock._inspection.locks import iter_snapshots
from distlock._tasks.claims import ClaimInfo, list_claims
from distlock.exceptions import LockUnavailable

from ._cells import KINDS, find_most_urgent_holder
from ._text import format_participant, split_query

#: Exceptions that a page displays as a banner.
REDIS_ERRORS = (LockUnavailable, ImproperlyConfigured)


def list_entries() -> list[Summary]:
    locks = {entry.name: entry for entry in starmap(summarize_lock, iter_snapshots()) if entry}
    return sorted([*locks.values(), *map(_summarize_claim, list_claims())], key=attrgetter("name"))


def _summarize_claim(claim: ClaimInfo) -> Summary:
    holder = create_claim_holder(claim)
    seniority, lease_left = -claim.since.timestamp() * 1e6, holder.lease_left * 1e6
    return Summary(claim.name, "claim", claim, holder.label, seniority, lease_left)


def create_claim_holder(claim: ClaimInfo) -> HolderInfo:
    now = datetime.now(UTC)
    age = max(0, (now - claim.since).total_seconds())
    lease_left = (claim.expires_at - now).total_seconds()
    label = f"{claim.task_name}[{claim.task_id}]"
    # Set `kept`, because a claim, like a lock under `min_hold`, is valid without renewals.
    return HolderInfo(0, "", 0, label, claim.since, age, age + lease_left, lease_left, kept=True)


def load_info(entry: Summary) -> LockInfo | ClaimInfo:
    return entry.source if isinstance(entry.source, ClaimInfo) else entry.get_details()


def get_holders(info: LockInfo | ClaimInfo) -> list[HolderInfo]:
    return [create_claim_holder(info)] if isinstance(info, ClaimInfo) else info.holders


def search_entries(entries: list[Summary], query: str) -> list[Summary]:
    """Return the `entries` whose name or holders, raw or escaped, contain each word of `query`."""
    if not (words := set(map(normalize_text, split_query(query)))):
        return entries
    format_holders = _memoize_by_holders(lambda holders: " ".join(map(format_participant, holders)))

    def get_search_text(entry: Summary) -> str:
        holders = "" if entry.kind == "claim" else format_holders(entry)
        text = f"{entry.name} {entry.holders} {holders}"
        return normalize_text(text if text.isprintable() else f"{text} {escape_invisible(text)}")

    return [entry for entry in entries if all(map(get_search_text(entry).__contains__, words))]


def get_sort_key(field: str) -> Callable[[Summary], Any]:
    """Return a sort key function that orders entries by the displayed value of `field`."""
    kinds = {kind: normalize_text(str(label)) for kind, label in KINDS.items()}
    keys: dict[str, Callable[[Summary], Any]] = {
        "name": lambda entry: normalize_text(escape_invisible(entry.name)),
        "kind": lambda entry: kinds[entry.kind],
        "holders": _memoize_by_holders(_get_holder_sort_key),
        "lease_left": _get_displayed_lease,
    }
    return keys.get(field) or attrgetter(field)


def _get_holder_sort_key(holders: list[HolderInfo]) -> tuple[bool, str, int, str]:
    if not holders:
        return True, "", 0, ""
    first = holders[0]
    return not first.label, normalize_text(escape_invisible(first.label)), first.pid, first.host


def _get_displayed_lease(entry: Summary) -> float:
    if entry.kind in ("shared", "counted") and (holders := entry.get_details().holders):
        return find_most_urgent_holder(holders).lease_left * 1e6
    return entry.lease_left


def _memoize_by_holders[T](function: Callable[[list[HolderInfo]], T]) -> Callable[[Summary], T]:
    """Memoize `function` by `entry.holders`, because many locks have the same holders."""
    cache: dict[str, T] = {}

    def get_result(entry: Summary) -> T:
        if entry.holders not in cache:
            cache[entry.holders] = function(get_holders(load_info(entry)))
        return cache[entry.holders]

    return get_result
