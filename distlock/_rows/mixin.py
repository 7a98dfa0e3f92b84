"""Defines `LockableMixin`, whose public import path is `distlock.models`."""

from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from typing import Any, Self, Unpack

from django.db import models

from distlock._conf.names import get_instance_lock_name, get_row_lock_name
from distlock._conf.options import LockOptions
from distlock._instances.model import CheckedSaveModel
from distlock._lock import Lock

from .block import RowBlock


class LockableMixin(CheckedSaveModel):
    """Adds methods that lock a row, open a transaction and reload the row. Adds no column.

    `save()` writes only the modified fields, and raises `StaleInstanceError` if another writer has
    changed any such field. Set `lock_check_stale = False` on the model for Django's own `save()`.

    Each locking method accepts the options of `Lock`, and raises its exceptions. The async methods
    open a transaction only with `atomic=True`. Otherwise each write is fenced separately.
    """

    class Meta:
        abstract = True

    @property
    def lock_name(self) -> str:
        """The name of this row's lock, such as "shop.product:7". Raises `ValueError` if unsaved."""
        return get_instance_lock_name(self)

    @classmethod
    def lock_name_for(cls, pk: object) -> str:
        """Return the lock name of the row with `pk`. An invalid `pk` raises `DoesNotExist`."""
        return get_row_lock_name(cls, pk)

    def is_locked(self) -> bool:
        """Return whether the row's lock is held. For display only: the result may be outdated.

        Raises:
            LockUnavailable: Redis cannot be reached.
        """
        return Lock(self).is_locked()

    def locked(self, **options: Unpack[LockOptions]) -> AbstractContextManager[Self]:
        """Return a `with` block that locks this row, opens a transaction and refreshes `self`.

        Unsaved changes are preserved. The lock is held until the transaction ends.

        Args:
            **options: Any option of `Lock`. With `atomic=False`, no transaction is opened.

        Raises:
            DoesNotExist: The row has been deleted.
            LockBusy, LockUnavailable, LockLost: As from `Lock`.
        """
        return _create_instance_block(self, options, atomic=True)

    def alocked(self, **options: Unpack[LockOptions]) -> AbstractAsyncContextManager[Self]:
        """As `locked`, for `async with`. Only `atomic=True` opens a transaction."""
        return _create_instance_block(self, options, atomic=False)

    @classmethod
    def get_locked(
        cls,
        pk: object,
        *,
        queryset: models.QuerySet[Self] | None = None,
        **options: Unpack[LockOptions],
    ) -> AbstractContextManager[Self]:
        """Return a `with` block that locks a row, opens a transaction, and yields the current row.

        Args:
            pk: The row's primary key.
            queryset: The queryset that reads the row. Defaults to the default manager's.
            **options: Any option of `Lock`. With `atomic=False`, no transaction is opened.

        Raises:
            DoesNotExist: `queryset` has no such row.
            LockBusy, LockUnavailable, LockLost: As from `Lock`.
        """
        return RowBlock(cls, [pk], queryset, options, atomic=True)

    @classmethod
    def aget_locked(
        cls,
        pk: object,
        *,
        queryset: models.QuerySet[Self] | None = None,
        **options: Unpack[LockOptions],
    ) -> AbstractAsyncContextManager[Self]:
        """As `get_locked`, for `async with`. Only `atomic=True` opens a transaction."""
        return RowBlock(cls, [pk], queryset, options, atomic=False)

    @classmethod
    def get_many_locked(
        cls,
        pks: Iterable[object],
        *,
        queryset: models.QuerySet[Self] | None = None,
        **options: Unpack[LockOptions],
    ) -> AbstractContextManager[dict[Any, Self]]:
        """Return a `with` block that locks several rows atomically, and yields `{pk: instance}`.

        Args:
            pks: Up to 1,000 primary keys, in any order.
            queryset: The queryset that reads the rows. Defaults to the default manager's.
            **options: Any option of `Lock`.

        Raises:
            DoesNotExist: `queryset` lacks one of the rows.
            LockBusy, LockUnavailable, LockLost: As from `Lock`.
        """
        return _create_multi_row_block(cls, pks, queryset, options, atomic=True)

    @classmethod
    def aget_many_locked(
        cls,
        pks: Iterable[object],
        *,
        queryset: models.QuerySet[Self] | None = None,
        **options: Unpack[LockOptions],
    ) -> AbstractAsyncContextManager[dict[Any, Self]]:
        """As `get_many_locked`, for `async with`. Only `atomic=True` opens a transaction."""
        return _create_multi_row_block(cls, pks, queryset, options, atomic=False)


def _create_instance_block(instance: models.Model, options: LockOptions, atomic: bool) -> RowBlock:
    get_instance_lock_name(instance)  # raises ValueError for an unsaved instance
    model = instance.__class__
    rows = model._base_manager.get_queryset()
    return RowBlock(model, [instance.pk], rows, options, atomic=atomic, instance=instance)


def _create_multi_row_block(
    model: type[models.Model],
    pks: Iterable[object],
    queryset: models.QuerySet[Any] | None,
    options: LockOptions,
    atomic: bool,
) -> RowBlock | nullcontext[dict[Any, Any]]:
    if isinstance(pks, str | bytes):
        raise TypeError(f"pks must be a list of primary keys, not {pks!r:.80}. Use get_locked().")
    if not (keys := list(pks)):
        return nullcontext({})
    return RowBlock(model, keys, queryset, options, atomic=atomic, is_many=True)
