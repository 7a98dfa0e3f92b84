"""Fair, fenced Redis locks for Django.

Start with `Lock`, `distributed_lock`, `run_once` or `batched`. See also
`distlock.models.LockableMixin`, `distlock.celery.LockedTask`, `distlock.cache`, `distlock.signals`
and `distlock.testing`.
"""

from ._core.records import HolderInfo, LockInfo
from ._inspection.locks import force_release, list_locks
from ._lock import Hold, Lock
from ._once.runs import forget
from .decorators import batched, distributed_lock, idempotent, run_once
from .exceptions import (
    LockBusy,
    LockDeadlock,
    LockError,
    LockLost,
    LockUnavailable,
    StaleInstanceError,
)

__all__ = [
    "Hold",
    "HolderInfo",
    "Lock",
    "LockBusy",
    "LockDeadlock",
    "LockError",
    "LockInfo",
    "LockLost",
    "LockUnavailable",
    "StaleInstanceError",
    "batched",
    "distributed_lock",
    "force_release",
    "forget",
    "idempotent",
    "list_locks",
    "run_once",
]
