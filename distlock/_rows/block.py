"""The context manager of `LockableMixin`, which locks rows by primary key and then reads them."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from django.core.exceptions import ObjectDoesNotExist
from django.db import router
from django.db.models import Model, QuerySet

from distlock._async import run_in_thread
from distlock._conf.names import clean_pk, get_model_template, get_row_lock_name
from distlock._conf.options import ALL_DATABASES, LockOptions, parse_options
from distlock._core.attempts import EXCLUSIVE
from distlock._holds.state import HoldState
from distlock._instances import blocks
from distlock._lock import Block, Hold, acquire_hold, create_lock_for, exit_hold, get_state
from distlock._redis.clock import monotonic
from distlock._redis.wakeups import Wakeup

from .query import RowQuery


class RowsByKey(dict[Any, Any]):
    """Instances by primary key. A lookup accepts any form of the key, such as "7" for 7."""

    def __init__(self, model: type[Model], rows: dict[object, Model]) -> None:
        super().__init__(rows)
        self._model = model

    def __missing__(self, key: object) -> Any:
        with suppress(ObjectDoesNotExist):
            if (row := super().get(clean_pk(self._model, key))) is not None:
                return row
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return self.get(key) is not None

    def get(self, key: object, default: object = None) -> Any:
        try:
            return self[key]
        except KeyError:
            return default


class RowBlock(Block[Any]):
    """Locks the rows `pks`. Yields `instance` if given, a `RowsByKey` if `is_many`, or the row."""

    def __init__(
        self,
        model: type[Model],
        pks: Iterable[object],
        queryset: QuerySet[Any] | None,
        raw_options: LockOptions,
        *,
        atomic: bool,
        instance: Model | None = None,
        is_many: bool = False,
    ) -> None:
        keys = list(dict.fromkeys([clean_pk(model, pk) for pk in pks]))
        rows = model._default_manager.get_queryset() if queryset is None else queryset
        alias = using = raw_options.get("using", ALL_DATABASES)
        options = parse_options({"atomic": atomic and bool(using), **raw_options, "using": using})
        if not alias or alias == ALL_DATABASES:
            hints = {} if instance is None else {"instance": instance}
            alias = rows._db or router.db_for_write(rows.model, **hints)  # type: ignore[union-attr]
        self._names = names = [get_row_lock_name(rows.model, key) for key in keys]
        self._lock = create_lock_for(names, options, get_model_template(rows.model), database=alias)
        self._query = RowQuery(rows, keys, alias, options.atomic and options.limit == EXCLUSIVE)
        self._model, self._instance, self._is_many = model, instance, is_many
        self._options, self._entered = options, []

    async def _acquire(self, handle: Hold, wakeup_type: type[Wakeup]) -> Any:
        hold = get_state(handle)
        deadline = monotonic() + hold.options.wait
        await acquire_hold(self._lock, hold, wakeup_type)
        try:
            return await run_in_thread(wakeup_type, self._read_rows, hold, deadline)
        except BaseException as error:
            await exit_hold(hold, wakeup_type, error)
            raise

    def _read_rows(self, hold: HoldState, deadline: float) -> Model | RowsByKey:
        rows = self._query.fetch_rows(hold.grants[0], deadline)
        for name, fresh in zip(self._names, rows.values(), strict=True):
            blocks.enter_row(hold, name, fresh, self._instance)
        if self._is_many:
            return RowsByKey(self._model, rows)
        return rows.popitem()[1] if self._instance is None else self._instance
