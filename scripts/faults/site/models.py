from django.db import models

from distlock.models import LockableMixin


class Counter(LockableMixin, models.Model):
    value = models.IntegerField()
    #: The counter for the writers that do not acquire the lock.
    unlocked_value = models.IntegerField(db_default=0)

    def __str__(self) -> str:
        return str(self.value)


class Increment(models.Model):
    """A row that commits with each counter update, to record which operations took effect."""

    operation = models.TextField(primary_key=True)

    def __str__(self) -> str:
        return self.operation
