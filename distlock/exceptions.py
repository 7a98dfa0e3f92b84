"""The exceptions that distlock raises."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from django.db.models import Model


class LockError(Exception):
    """The base class of the exceptions that a lock raises at run time.

    Attributes:
        after_commit: Whether part of the work has already committed, so a retry is unsafe.
    """

    after_commit = False


class LockBusy(LockError):
    """The lock was not granted within `wait`, or its queue had reached `max_waiters`.

    Attributes:
        name: The name of the busy lock.
        holder: A description of the current holder, or "".
    """

    def __init__(self, name: str, holder: str = "") -> None:
        super().__init__(name, holder)
        self.name = name
        self.holder = holder

    def __str__(self) -> str:
        return f"Lock {self.name!r} is held by {self.holder or 'someone else'}."


class LockDeadlock(LockBusy):
    """The wait was part of a deadlock cycle. The other callers in the cycle continue to wait.

    Attributes:
        cycle: A `(name, holder)` pair for each lock, starting with the lock that this caller
            requested. Each holder waits for the next lock, and this caller holds the last.
    """

    def __init__(self, cycle: tuple[tuple[str, str], ...]) -> None:
        super().__init__(*cycle[0])
        self.args = (cycle,)
        self.cycle = cycle

    def __str__(self) -> str:
        steps = ", which waits for ".join(
            f"{name!r}, held by {owner}" for name, owner in self.cycle
        )
        return (
            f"Deadlock: this caller waits for {steps}, which is this caller. "
            "Acquire the names in one Lock(...), or always in the same order."
        )


class LockUnavailable(LockError):
    """Redis is unreachable, or cannot grant the lock.

    Attributes:
        name: The lock's name, or "" if the request was not for a specific lock.
        reason: The cause of the failure.
    """

    def __init__(self, name: str, reason: str = "") -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        subject = f" for lock {self.name!r}" if self.name else ""
        return f"Redis is unavailable{subject}: {self.reason or 'it cannot be reached'}"


class LockLost(LockError):
    """The holder no longer owns the lock. An open transaction under the lock will not commit.

    Attributes:
        name: The name of the lost lock.
        reason: The cause of the loss.
    """

    def __init__(self, name: str, reason: str = "") -> None:
        super().__init__(name, reason)
        self.name = name
        self.reason = reason

    def __str__(self) -> str:
        return f"Lock {self.name!r} was lost: {self.reason or 'it is no longer held'}."


class StaleInstanceError(LockError):
    """`save()` would have overwritten a newer row, so nothing was written.

    Attributes:
        instance: The model instance that was being saved.
        fields: The names of the fields that another writer has changed. Empty for a deleted row.
    """

    def __init__(self, instance: Model, fields: Sequence[str], fix: str = "") -> None:
        super().__init__(instance, fields, fix)
        self.instance = instance
        self.fields = tuple(fields)
        self._fix = fix or "Call refresh_from_db() and repeat the change, or make it in locked()."

    def __str__(self) -> str:
        subject = f"{self.instance._meta.label} with pk={self.instance.pk!r} was not saved"
        if not self.fields:
            return f"{subject}: its row has been deleted. To insert it, pass force_insert=True."
        names = ", ".join(map(repr, self.fields))
        return f"{subject}: {names} changed in the database after it was loaded. {self._fix}"
