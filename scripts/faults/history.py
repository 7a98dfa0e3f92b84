"""Records each worker's operations, and checks the history against the committed rows."""

import math
import os
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

#: Seconds after which an operation counts as hung. A single wait lasts at most two seconds.
HANG_TIMEOUT = 15.0


class Journal:
    """The event log of one process. Writes are unbuffered, so SIGKILL loses no event."""

    def __init__(self, directory: Path) -> None:
        self.opened_at = time.monotonic_ns()
        self._file = (directory / f"{os.getpid()}-{self.opened_at}.tsv").open("ab", buffering=0)

    def write(self, operation: str, event: str, detail: object) -> None:
        # `time.monotonic()` is system-wide, so timestamps are comparable across processes.
        self._file.write(f"{time.monotonic():.6f}\t{operation}\t{event}\t{detail}\n".encode())


@dataclass(slots=True)
class Record:
    id: str
    counter: str
    route: str
    started_at: float
    ended_at: float = math.inf
    #: The operation's outcome, or "" if the process was killed before the operation ended.
    outcome: str = ""
    acquired: bool = False
    #: The first and last timestamps at which the operation's transaction was observed open.
    transaction: tuple[float, float] | None = None


def read_records(directory: Path) -> Iterator[Record]:
    for journal in directory.glob("*.tsv"):
        records: dict[str, Record] = {}
        now = 0.0
        for line in journal.read_text().splitlines():
            timestamp, operation, event, detail = line.split("\t")
            now = float(timestamp)
            if event == "began":
                counter, route = detail.split()
                records[operation] = Record(operation, counter, route, now)
            record = records[operation]
            if event == "acquired":
                record.acquired = True
            elif event == "in transaction":
                record.transaction = (record.transaction[0] if record.transaction else now, now)
            elif event == "ended":
                record.ended_at, record.outcome = now, detail
        for record in records.values():
            record.ended_at = min(record.ended_at, now)
            yield record


@dataclass(frozen=True)
class CheckResult:
    acquisitions: int
    commits_by_route: Counter[str]
    lost_updates: int
    #: Each field below lists the operations that have the violation in the field's name.
    overlapping: list[Record]
    committed_but_failed: list[Record]
    ok_but_not_committed: list[Record]
    hung: list[Record]
    other_exceptions: list[Record]

    def count_violations(self) -> dict[str, int]:
        return {
            "Lost updates": self.lost_updates,
            "Overlapping transactions": len(self.overlapping),
            "Committed, but reported as failed": len(self.committed_but_failed),
            "Reported as done, but not committed": len(self.ok_but_not_committed),
            "Hangs": len(self.hung),
            "Exceptions that are not lock errors": len(self.other_exceptions),
        }


def check_history(history: Iterable[Record], committed: set[str], total: int) -> CheckResult:
    """Return the violations in `history`. `total`, the counters' sum, must be `len(committed)`."""
    records = list(history)
    committed_records = [record for record in records if record.id in committed]
    return CheckResult(
        acquisitions=sum(record.acquired for record in records),
        commits_by_route=Counter(record.route for record in committed_records),
        lost_updates=len(committed) - total,
        overlapping=list(find_overlapping(records)),
        committed_but_failed=[
            record for record in committed_records if record.outcome not in {"ok", ""}
        ],
        ok_but_not_committed=[
            record for record in records if record.outcome == "ok" and record.id not in committed
        ],
        hung=[record for record in records if record.ended_at - record.started_at > HANG_TIMEOUT],
        other_exceptions=[
            record for record in records if record.outcome not in {"ok", "refused", ""}
        ],
    )


def find_overlapping(records: list[Record]) -> Iterator[Record]:
    """Yield the `records` whose transaction overlaps an earlier transaction on the same counter."""
    spans = [(record.transaction, record) for record in records if record.transaction]
    open_until: dict[str, float] = defaultdict(float)
    for (start, end), record in sorted(spans, key=lambda span: span[0]):
        if start < open_until[record.counter]:
            yield record
        open_until[record.counter] = max(open_until[record.counter], end)
