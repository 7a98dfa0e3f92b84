"""Celery tasks that run under a lock, and the outbox that sends tasks after a commit."""

from ._outbox import send_on_commit
from ._task import LockedTask

__all__ = ["LockedTask", "send_on_commit"]
