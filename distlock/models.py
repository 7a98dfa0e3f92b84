"""`LockableMixin` for application models, and the models of distlock's own tables."""

from django.db import models
from django.utils.translation import gettext_lazy as _

from ._rows.mixin import LockableMixin

__all__ = ["LockableMixin", "OutboxMessage", "RunRecord"]


class Fence(models.Model):
    """The highest fence written to this database, for each recently used lock."""

    id = models.BigIntegerField(primary_key=True)  # a hash of the lock's key
    fence = models.BigIntegerField()
    stamped_at = models.DateTimeField()

    class Meta:
        default_permissions = ()

    def __str__(self) -> str:
        return str(self.fence)


class RunRecord(models.Model):
    """Records a completed run of `run_once`, `idempotent` or `lock_once`."""

    id = models.CharField(primary_key=True, max_length=32)  # a hash of the lock names
    name = models.TextField(_("name"))
    fingerprint = models.CharField(max_length=32)
    result = models.BinaryField()
    ran_at = models.DateTimeField(_("ran at"), db_index=True)
    ran_by = models.TextField(_("run by"))
    expires_at = models.DateTimeField(_("expires at"), null=True, db_index=True)

    class Meta:
        default_permissions = ("view",)
        permissions = [("forget_runrecord", "Can forget run record")]
        verbose_name = _("run record")
        verbose_name_plural = _("run records")

    def __str__(self) -> str:
        return self.name


class OutboxMessage(models.Model):
    """A committed task message that is not yet published to the broker."""

    id = models.CharField(primary_key=True, max_length=32)
    destination = models.CharField(_("destination"), max_length=200)
    task_name = models.TextField(_("task"))
    task_id = models.TextField(_("task id"))
    payload = models.BinaryField()
    tenant = models.TextField(_("tenant"))
    created_at = models.DateTimeField(_("created at"))
    due_at = models.BigIntegerField()  # microseconds since the epoch
    attempts = models.IntegerField(_("failed attempts"))
    claim_token = models.CharField(max_length=32)
    last_error = models.TextField(_("last error"))

    class Meta:
        default_permissions = ("view",)
        indexes = [
            models.Index(fields=["destination", "attempts", "due_at"], name="distlock_outbox_due")
        ]
        verbose_name = _("outbox message")
        verbose_name_plural = _("outbox messages")

    def __str__(self) -> str:
        return f"{self.task_name}[{self.task_id}]"


class BatchRecord(models.Model):
    """The final outcome of one item of a distributed batch."""

    id = models.CharField(primary_key=True, max_length=32)
    expires_at = models.BigIntegerField()  # seconds since the epoch
    result = models.BinaryField()  # empty if the caller has withdrawn the item

    class Meta:
        default_permissions = ()
        indexes = [models.Index(fields=["expires_at"], name="distlock_batch_expiry")]

    def __str__(self) -> str:
        return self.id
