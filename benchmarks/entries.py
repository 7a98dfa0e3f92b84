"""The labels of the benchmarked implementations, and the entries of each workload."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from celery_once import QueueOnce
from celery_singleton import Singleton

from distlock.celery import LockedTask

from . import libraries
from .definitions import DISTLOCK, AsyncLibrary, Entry, Library, Trial
from .store import views
from .workloads.adapters import measure_adapter_overhead
from .workloads.autocommit import measure_fence_overhead
from .workloads.contended import Load, measure_contention
from .workloads.distinct_names import measure_distinct_names
from .workloads.handwritten import DistlockFeatures, HandwrittenFeatures, measure_feature_costs
from .workloads.held_locks import measure_held_locks
from .workloads.once import measure_run_once
from .workloads.sale import measure_sale
from .workloads.single_caller import measure_single_caller
from .workloads.sync_sale import measure_process_sale, measure_sync_sale
from .workloads.tasks import measure_empty_tasks
from .workloads.uncontended import measure_two_round_trips, measure_uncontended_lock

REDIS_PY = "redis-py"
BLOCKING = "python-redis-lock"
RENEWING = "python-redis-lock, renewing"
PGLOCK = "django-pglock"
FOR_UPDATE = "select_for_update"
ASYNC_REDIS_PY = "redis.asyncio"
CONDITIONAL = "conditional UPDATE"
UPDATE_LAST = "insert, then conditional UPDATE"
UNBATCHED = "@distributed_lock"
NO_INVALID_ITEMS = "distlock with no bad items"
HANDWRITTEN = "by hand, with redis-py"
CELERY_ONCE = "celery-once"
UNLOCKED = "no lock"
SERIAL = "no lock, one thread"
TENTH_SIZE = "distlock at a tenth of the size"

LIBRARIES: dict[str, Library] = {
    DISTLOCK: libraries.configure_distlock,
    REDIS_PY: libraries.configure_redis_py,
    BLOCKING: libraries.configure_python_redis_lock,
    RENEWING: partial(libraries.configure_python_redis_lock, auto_renewal=True),
    "pottery": libraries.configure_redlock,
    PGLOCK: libraries.configure_pglock,
    FOR_UPDATE: libraries.configure_select_for_update,
}
ASYNC_LIBRARIES: dict[str, AsyncLibrary] = {
    DISTLOCK: libraries.configure_distlock,
    ASYNC_REDIS_PY: libraries.configure_redis_asyncio,
    "pottery": libraries.configure_aioredlock,
}
VIEW_FACTORIES: dict[str, views.ViewFactory] = {
    **{label: partial(views.create_peer_view, library) for label, library in LIBRARIES.items()},
    DISTLOCK: views.create_distlock_view,
    FOR_UPDATE: views.create_select_for_update_view,
    CONDITIONAL: views.create_conditional_update_view,
    UPDATE_LAST: views.create_update_last_view,
}
TASK_OPTIONS: dict[str, dict[str, Any]] = {
    DISTLOCK: {"base": LockedTask},
    CELERY_ONCE: {"base": QueueOnce, "once": {"graceful": True}},
    "celery-singleton": {"base": Singleton},
}

DATABASE_LABELS = (PGLOCK, FOR_UPDATE, CONDITIONAL, UPDATE_LAST)
#: One peer for each wait strategy: polling, blocking in Redis, and blocking in PostgreSQL.
REPRESENTATIVE_LABELS = (DISTLOCK, REDIS_PY, BLOCKING, PGLOCK)
#: The labels for rows with more waiters than PostgreSQL's `max_connections`.
REDIS_LABELS = (DISTLOCK, REDIS_PY, BLOCKING)
#: The libraries that block in Redis instead of polling.
BLOCKING_LABELS = (DISTLOCK, BLOCKING)


def _create_entry(label: str, trial: Trial) -> Entry:
    if label == DISTLOCK:
        return Entry(label, trial, "distlock")
    return Entry(label, trial, "database" if label in DATABASE_LABELS else "redis")


def create_tenth_size_entry(entries: Sequence[Entry]) -> Entry:
    """Return distlock's trial from `entries`, as the reference for a row ten times as large."""
    return Entry(
        TENTH_SIZE, next(entry.trial for entry in entries if entry.label == DISTLOCK), "reference"
    )


def create_uncontended_entries() -> list[Entry]:
    return [
        *(
            _create_entry(label, partial(measure_uncontended_lock, library))
            for label, library in LIBRARIES.items()
        ),
        Entry("floor: two bare round trips", measure_two_round_trips, "reference"),
    ]


def create_contended_entries(load: Load, labels: Sequence[str] = tuple(LIBRARIES)) -> list[Entry]:
    return [
        _create_entry(label, partial(measure_contention, load, LIBRARIES[label]))
        for label in labels
    ]


def create_serial_entry(hold_time: float) -> Entry:
    load = Load(process_count=1, thread_count=1, hold_time=hold_time, pause_time=0)
    return Entry(
        SERIAL, partial(measure_contention, load, libraries.configure_no_lock), "reference"
    )


def create_asyncio_entries(task_count: int) -> list[Entry]:
    return [
        _create_entry(label, partial(measure_distinct_names, task_count, library))
        for label, library in ASYNC_LIBRARIES.items()
    ]


def create_held_entries(lock_count: int) -> list[Entry]:
    """Return entries that hold `lock_count` locks, for the libraries that renew leases."""
    return [
        _create_entry(label, partial(measure_held_locks, lock_count, LIBRARIES[label]))
        for label in (DISTLOCK, RENEWING)
    ]


def create_sale_entries(
    buyer_count: int, labels: Sequence[str] = tuple(VIEW_FACTORIES)
) -> list[Entry]:
    return [
        _create_entry(label, partial(measure_sale, buyer_count, VIEW_FACTORIES[label]))
        for label in labels
    ]


def create_batch_entry(buyer_count: int, invalid_ratio: float = 0) -> Entry:
    return _create_entry(
        DISTLOCK,
        partial(measure_sale, buyer_count, views.create_batched_view, invalid_ratio=invalid_ratio),
    )


def create_distributed_entries(use_http: bool) -> list[Entry]:
    measure = measure_sync_sale if use_http else measure_process_sale
    view_factories = {
        DISTLOCK: views.create_distributed_view,
        UNBATCHED: views.create_distlock_view,
        **{label: VIEW_FACTORIES[label] for label in (FOR_UPDATE, CONDITIONAL)},
    }
    return [
        _create_entry(label, partial(measure, factory)) for label, factory in view_factories.items()
    ]


def create_batch_entries(buyer_count: int) -> list[Entry]:
    peers = create_sale_entries(
        buyer_count, (BLOCKING, PGLOCK, FOR_UPDATE, CONDITIONAL, UPDATE_LAST)
    )
    unbatched = _create_entry(
        UNBATCHED, partial(measure_sale, buyer_count, views.create_distlock_view)
    )
    return [create_batch_entry(buyer_count), unbatched, *peers]


def create_single_caller_entries() -> list[Entry]:
    return [_create_entry(DISTLOCK, measure_single_caller)]


def create_handwritten_entries() -> list[Entry]:
    return [
        _create_entry(DISTLOCK, partial(measure_feature_costs, DistlockFeatures)),
        _create_entry(HANDWRITTEN, partial(measure_feature_costs, HandwrittenFeatures)),
    ]


def create_adapter_entries() -> list[Entry]:
    return [_create_entry(DISTLOCK, measure_adapter_overhead)]


def create_autocommit_entries() -> list[Entry]:
    return [_create_entry(DISTLOCK, measure_fence_overhead)]


def create_once_entries() -> list[Entry]:
    return [_create_entry(DISTLOCK, measure_run_once)]


def create_task_entries() -> list[Entry]:
    return [
        *(
            _create_entry(label, partial(measure_empty_tasks, options))
            for label, options in TASK_OPTIONS.items()
        ),
        Entry(UNLOCKED, partial(measure_empty_tasks, {}), "reference"),
    ]


def create_unique_task_entries() -> list[Entry]:
    """Return entries that reject a duplicate task at publish time, as `lock_unique` does."""
    unique_options = {
        **TASK_OPTIONS,
        DISTLOCK: {"base": LockedTask, "lock_unique": "until_finished"},
    }
    return [
        _create_entry(label, partial(measure_empty_tasks, options))
        for label, options in unique_options.items()
    ]
