"""The benchmark rows and their performance targets."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from . import entries
from .definitions import BEST_PEER, BEST_REDIS_PEER, DISTLOCK, Entry, Measure, Row
from .entries import (
    ASYNC_REDIS_PY,
    BLOCKING_LABELS,
    CELERY_ONCE,
    FOR_UPDATE,
    NO_INVALID_ITEMS,
    PGLOCK,
    REDIS_LABELS,
    REDIS_PY,
    RENEWING,
    REPRESENTATIVE_LABELS,
    SERIAL,
    TENTH_SIZE,
    UNLOCKED,
)
from .workloads import django_tasks, instances, outbox, viewsets
from .workloads.contended import Load

#: At ten times the size, the cost per acquisition may grow by at most 25%.
SCALING_TARGET = 0.8
NO_OUTBOX = "on_commit, with no outbox"

RATE = Measure("rate", "acquisitions/s", "higher")
P99 = Measure("p99", "p99 wait, ms", "lower")
MAX_WAIT = Measure("worst", "worst wait, ms", "lower")
TIME = Measure("time", "µs to take and release", "lower")
CPU_SCALING = Measure("cpu", "CPU µs/acquisition", "lower", {TENTH_SIZE: SCALING_TARGET})
SALES = Measure("rate", "sales/s", "higher")
RESPONSE = Measure("p99", "p99 response, ms", "lower")
IDLE_CONNECTIONS = Measure("held", "database connections held by waiters", "lower", max_value=0)
BATCH_MEASURES = [
    replace(SALES, targets={BEST_PEER: 4}),
    replace(RESPONSE, targets={BEST_PEER: 3}),
    IDLE_CONNECTIONS,
]
FEATURE_TITLES = {
    "once-first": "`run_once`, first run",
    "once-again": "`run_once`, repeat",
    "cached-first": "`get_or_set`, miss",
    "cached-again": "`get_or_set`, hit",
    "rows": "`aget_many_locked`",
    "shared": "shared lock",
}
CROWD_MEASURES = [
    Measure("connections", "connections", "lower", max_value=6),
    Measure("requests", "requests/acquisition", "lower", max_value=3),
]

HOT = Load(process_count=4, thread_count=16)
WAITERS = Load(process_count=4, thread_count=64, hold_time=0.001)
CROWD = Load(process_count=1, thread_count=1000, hold_time=0.001, count_requests=True)


def create_tenfold_entries(load: Load, labels: Sequence[str]) -> list[Entry]:
    large_entries = entries.create_contended_entries(
        replace(load, thread_count=load.thread_count * 10), labels
    )
    return [*large_entries, entries.create_tenth_size_entry(entries.create_contended_entries(load))]


ROWS = [
    Row(
        "batch-sync",
        "64 buyers of one product, 32 sync gunicorn workers, `@batched(distributed=True)`",
        entries.create_distributed_entries(use_http=True),
        [replace(SALES, targets={BEST_PEER: 2}), RESPONSE],
        rounds=5,
        seconds=1.5,
        quick_seconds=1,
    ),
    Row(
        "batch-sync-delay",
        "As `batch-sync`, with 1 ms added to each round trip to Redis and PostgreSQL",
        entries.create_distributed_entries(use_http=True),
        [replace(SALES, targets={BEST_PEER: 2.5}), RESPONSE],
        seconds=1.5,
        quick_seconds=1,
        delayed=True,
    ),
    Row(
        "batch-processes",
        "32 single-threaded processes that sell one product, with no HTTP",
        entries.create_distributed_entries(use_http=False),
        [replace(SALES, targets={BEST_PEER: 4}), RESPONSE],
        rounds=5,
        seconds=1.5,
        quick_seconds=1,
    ),
    Row(
        "batch",
        "64 buyers of one product, over HTTP on PostgreSQL, served by `@batched`",
        entries.create_batch_entries(64),
        BATCH_MEASURES,
        rounds=5,
    ),
    Row(
        "batch-delay",
        "As `batch`, with 1 ms added to each round trip to Redis and PostgreSQL",
        entries.create_batch_entries(64),
        BATCH_MEASURES,
        seconds=1.5,
        delayed=True,
    ),
    Row(
        "batch-synced",
        "As `batch`, with each commit synced to disk",
        entries.create_batch_entries(64),
        BATCH_MEASURES,
        synced=True,
    ),
    Row(
        "batch-x10",
        "As `batch`, with 640 buyers",
        [
            entries.create_batch_entry(640),
            entries.create_tenth_size_entry([entries.create_batch_entry(64)]),
        ],
        [replace(SALES, targets={TENTH_SIZE: SCALING_TARGET}), IDLE_CONNECTIONS],
        long_queue=True,
    ),
    Row(
        "batch-bad",
        "As `batch`, with one purchase in a hundred refused by the database",
        [
            entries.create_batch_entry(64, invalid_ratio=0.01),
            replace(entries.create_batch_entry(64), label=NO_INVALID_ITEMS, kind="reference"),
        ],
        [replace(SALES, targets={NO_INVALID_ITEMS: 0.5})],
    ),
    Row(
        "batch-lone",
        "One caller of a batched function",
        entries.create_single_caller_entries(),
        [Measure("ratio", "time, as a multiple of a locked function's", "lower", max_value=1.1)],
    ),
    Row(
        "free",
        "A free lock, with the client and the server on one core",
        entries.create_uncontended_entries(),
        [replace(TIME, targets={REDIS_PY: 2, RENEWING: 4})],
        rounds=5,
        seconds=0.15,
        quick_seconds=0.15,
        cores="same",
    ),
    Row(
        "free-apart",
        "A free lock, with the client and the server on separate cores",
        entries.create_uncontended_entries(),
        [replace(TIME, targets={REDIS_PY: 1.3})],
        rounds=5,
        seconds=0.15,
        quick_seconds=0.15,
        cores="separate",
    ),
    Row(
        "hot",
        "One name, 4 processes of 16 threads, 1 ms between a thread's turns",
        entries.create_contended_entries(HOT),
        [replace(RATE, targets={BEST_PEER: 2.5}), replace(P99, targets={BEST_PEER: 4}), MAX_WAIT],
        rounds=5,
    ),
    Row(
        "hot-delay",
        "As `hot`, with 1 ms added to each round trip",
        entries.create_contended_entries(HOT, REPRESENTATIVE_LABELS),
        [RATE, P99],
        delayed=True,
    ),
    Row(
        "hot-x10",
        "As `hot`, with 640 threads",
        create_tenfold_entries(HOT, BLOCKING_LABELS),
        [RATE, P99, CPU_SCALING],
    ),
    Row(
        "asyncio",
        "64 asyncio tasks, each on a name of its own",
        entries.create_asyncio_entries(64),
        [replace(RATE, targets={ASYNC_REDIS_PY: 8})],
        seconds=0.5,
    ),
    Row(
        "asyncio-tls",
        "As `asyncio`, over TLS",
        entries.create_asyncio_entries(64),
        [replace(RATE, targets={ASYNC_REDIS_PY: 3})],
        seconds=0.5,
        tls=True,
    ),
    Row(
        "asyncio-one",
        "As `asyncio`, with one task",
        entries.create_asyncio_entries(1),
        [RATE],
        seconds=0.5,
    ),
    Row(
        "asyncio-x10",
        "As `asyncio`, with 640 tasks and names",
        [
            *entries.create_asyncio_entries(640),
            entries.create_tenth_size_entry(entries.create_asyncio_entries(64)),
        ],
        [RATE, CPU_SCALING],
        seconds=0.4,
    ),
    Row(
        "waiters",
        "256 waiters in 4 processes, each holding for 1 ms",
        [
            *entries.create_contended_entries(WAITERS),
            entries.create_serial_entry(WAITERS.hold_time),
        ],
        [replace(RATE, targets={SERIAL: 0.9}), replace(MAX_WAIT, targets={BEST_PEER: 2})],
        seconds=1.2,
        quick_seconds=0.8,
    ),
    Row(
        "waiters-delay",
        "As `waiters`, with 1 ms added to each round trip",
        entries.create_contended_entries(WAITERS, REPRESENTATIVE_LABELS),
        [RATE, MAX_WAIT],
        seconds=1.2,
        quick_seconds=1,
        delayed=True,
    ),
    Row(
        "waiters-x10",
        "As `waiters`, with 2,560 waiters",
        create_tenfold_entries(WAITERS, [DISTLOCK]),
        [RATE, CPU_SCALING],
        long_queue=True,
    ),
    Row(
        "crowd",
        "1,000 waiters in one process, each holding for 1 ms",
        entries.create_contended_entries(CROWD, REDIS_LABELS),
        CROWD_MEASURES,
        rounds=1,
    ),
    Row(
        "crowd-delay",
        "As `crowd`, with 1 ms added to each round trip",
        entries.create_contended_entries(CROWD, BLOCKING_LABELS),
        CROWD_MEASURES,
        rounds=1,
        delayed=True,
    ),
    Row(
        "crowd-x10",
        "As `crowd`, with 10,000 waiters",
        entries.create_contended_entries(replace(CROWD, thread_count=10_000), [DISTLOCK]),
        CROWD_MEASURES,
        rounds=1,
        long_queue=True,
    ),
    Row(
        "held",
        "10,000 locks held by one process",
        entries.create_held_entries(10_000),
        [
            Measure("core", "% of a core", "lower", max_value=2),
            Measure("threads", "threads more than for one lock", "lower", max_value=0),
        ],
        rounds=1,
        # `seconds` exceeds the lease, and is a multiple of each library's renewal interval.
        seconds=40,
        quick_seconds=10,
        concurrent=True,
    ),
    Row(
        "sale",
        "64 buyers of one product, over HTTP on PostgreSQL",
        entries.create_sale_entries(64),
        [
            replace(SALES, targets={BEST_REDIS_PEER: 1}),
            replace(RESPONSE, targets={BEST_REDIS_PEER: 2}),
            IDLE_CONNECTIONS,
        ],
        rounds=7,
    ),
    Row(
        "sale-delay",
        "As `sale`, with 1 ms added to each round trip to Redis and PostgreSQL",
        entries.create_sale_entries(64, (*REPRESENTATIVE_LABELS, FOR_UPDATE)),
        [replace(SALES, targets={FOR_UPDATE: 0.65, PGLOCK: 1, BEST_REDIS_PEER: 1}), RESPONSE],
        seconds=1.5,
        delayed=True,
    ),
    Row(
        "sale-x10",
        "As `sale`, with 640 buyers",
        [
            *entries.create_sale_entries(640, [DISTLOCK]),
            entries.create_tenth_size_entry(entries.create_sale_entries(64)),
        ],
        [replace(SALES, targets={TENTH_SIZE: SCALING_TARGET}), IDLE_CONNECTIONS],
        long_queue=True,
    ),
    Row(
        "viewsets",
        "A DRF `PATCH` with `LockedObjectMixin`",
        [Entry(DISTLOCK, viewsets.measure_viewsets, "distlock")],
        [Measure("ratio", "multiple of the handwritten lock's time", "lower", max_value=1.1)],
        rounds=5,
        seconds=2,
    ),
    Row(
        "adapters",
        "What each adapter adds to the same lock and queries written by hand",
        entries.create_adapter_entries(),
        [
            Measure("function", "decorated function, µs", "lower", max_value=25),
            Measure("view", "decorated view, µs", "lower", max_value=25),
            Measure("mixin", "`get_locked`, µs", "lower", max_value=25),
            Measure("task", "`LockedTask`, µs", "lower", max_value=25),
        ],
        rounds=7,
        cores="same",
    ),
    Row(
        "autocommit",
        "A statement in autocommit on PostgreSQL, as a multiple of its time with `using=None`",
        entries.create_autocommit_entries(),
        [
            Measure("write", "`save()`", "lower", max_value=1.5),
            Measure("first", "`save()` as a hold's first query", "lower", max_value=1.5),
            Measure("raw", "UPDATE in raw SQL", "lower", max_value=1.5),
            Measure("read", "`get()`", "lower", max_value=1.2),
        ],
        rounds=5,
    ),
    Row(
        "instances",
        "A `LockableMixin` model on PostgreSQL, as a multiple of a plain model's time",
        [Entry(DISTLOCK, instances.measure_mixin_costs, "distlock")],
        [
            Measure("load-small", "load 1,000 rows", "lower", max_value=1.15),
            Measure("save-small", "`save()`", "lower", max_value=1.1),
            Measure("load-json", "load 1,000 rows with JSON", "lower", max_value=1.15),
            Measure("save-json", "`save()` with JSON", "lower", max_value=1.1),
        ],
        rounds=5,
    ),
    Row(
        "once",
        "`run_once` around one UPDATE on PostgreSQL, with a million records",
        entries.create_once_entries(),
        [
            Measure("queries", "queries for a repeat", "lower", max_value=1),
            Measure("locks", "locks for a repeat", "lower", max_value=0),
            Measure("extra", "more statements in a first run", "lower", max_value=2),
            Measure("locked", "locked transaction, µs", "lower"),
            Measure("first", "first run, µs", "lower"),
            Measure("repeat", "repeat, µs", "lower"),
            Measure("first-growth", "first run, times that at 10,000", "lower", max_value=1.25),
            Measure("repeat-growth", "repeat, times that at 10,000", "lower", max_value=1.25),
        ],
    ),
    Row(
        "tasks",
        "Empty Celery tasks, from `delay()` to their run in a worker",
        entries.create_task_entries(),
        [Measure("rate", "tasks/s", "higher", {UNLOCKED: 0.85})],
        rounds=5,
        seconds=0.5,
    ),
    Row(
        "django-tasks",
        "1,000 tasks of 10 ms on one name, in 4 `db_worker` processes",
        [
            Entry(
                DISTLOCK,
                partial(django_tasks.measure_backlog, django_tasks.run_locked, 4),
                "distlock",
            ),
            Entry(
                SERIAL,
                partial(django_tasks.measure_backlog, django_tasks.run_unlocked, 1),
                "reference",
            ),
        ],
        [Measure("rate", "tasks/s", "higher", {SERIAL: 0.8})],
        rounds=1,
        seconds=90,
        quick_seconds=90,
    ),
    Row(
        "unique",
        "As `tasks`, with `lock_unique`",
        entries.create_unique_task_entries(),
        [Measure("rate", "tasks/s", "higher", {CELERY_ONCE: 1})],
        rounds=5,
        seconds=0.5,
    ),
    Row(
        "outbox",
        "Transactions of one UPDATE and one `delay_on_commit()`, on PostgreSQL",
        [
            Entry(
                DISTLOCK, partial(outbox.measure_sending, outbox.send_through_outbox), "distlock"
            ),
            Entry(NO_OUTBOX, partial(outbox.measure_sending, outbox.send_directly), "reference"),
        ],
        [Measure("rate", "tasks/s", "higher", {NO_OUTBOX: 0.8})],
        rounds=7,
        seconds=0.5,
    ),
    Row(
        "outbox-backlog",
        "One dispatcher sends a backlog of 100,000 messages",
        [
            Entry(DISTLOCK, partial(outbox.measure_draining, 100_000), "distlock"),
            Entry(TENTH_SIZE, partial(outbox.measure_draining, 10_000), "reference"),
        ],
        [
            Measure("rate", "messages/s", "higher", {TENTH_SIZE: SCALING_TARGET}),
            Measure("memory", "MiB more than after the first batch", "lower", max_value=4),
        ],
        rounds=1,
        seconds=120,  # used only as the trial's timeout
        quick_seconds=120,
    ),
    Row(
        "by-hand",
        "distlock's tools, and the same written by hand",
        entries.create_handwritten_entries(),
        [
            Measure(f"{key}-{size}", f"{title}, {size}, µs", "lower")
            for key, title in FEATURE_TITLES.items()
            for size in ("small", "large")
        ],
        seconds=0.1,
        quick_seconds=0.1,
        cores="same",
    ),
]
