"""An unmanaged model that gives locks an admin page, permissions and a content type."""

from typing import TYPE_CHECKING

from django.db import models
from django.utils.translation import gettext_lazy as _

if TYPE_CHECKING:
    from distlock._core.records import HolderInfo, LockInfo
    from distlock._tasks.claims import ClaimInfo


class EmptyManager(models.Manager["Lock"]):
    """A manager with an empty queryset, so that `dumpdata` never queries the missing table."""

    def get_queryset(self) -> models.QuerySet[Lock]:
        return super().get_queryset().none()


class Lock(models.Model):
    """A tableless model that represents locks in the admin and defines their permissions."""

    # `manage.py shell` imports each model from `__module__`, and so imports `distlock.Lock`.
    __module__ = "distlock"

    id = models.TextField(primary_key=True)

    objects = EmptyManager()

    # `LockChangeList` sets these attributes on each displayed row.
    info: LockInfo | ClaimInfo
    holders: list[HolderInfo]
    waiter_count: int

    class Meta:
        managed = False
        base_manager_name = "objects"
        default_permissions = ("view",)
        permissions = [("release_lock", "Can release lock")]
        verbose_name = _("lock")
        verbose_name_plural = _("locks")

    def __str__(self) -> str:
        return self.id
