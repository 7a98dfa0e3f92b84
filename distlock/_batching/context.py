"""The part of a caller's context that is propagated to a batched function."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import Any

from asgiref.sync import SyncToAsync
from django.conf import settings
from django.urls import get_script_prefix, get_urlconf, set_script_prefix, set_urlconf
from django.utils import timezone, translation

from distlock._async import find_running_loop
from distlock._conf.process import get_process
from distlock._db.context import DatabaseContext
from distlock._db.guard import is_in_transaction
from distlock._holds.grant import Owner
from distlock._inspection.locks import get_full_name
from distlock._interrupts import is_interrupt
from distlock._lock import Lock, get_transaction_alias


class BatchContext:
    """A snapshot of the current thread's context, for a batch under `lock`."""

    def __init__(self, lock: Lock) -> None:
        self._lock = lock
        #: The lock's names after `KEY_FUNCTION`.
        self.names = tuple(map(get_full_name, lock.names))
        self.database = DatabaseContext(get_transaction_alias(lock))
        self._tenant_variables = self._find_tenant_variables()
        self._language = translation.get_language()
        self._timezone = timezone.get_current_timezone()
        self._script_prefix = get_script_prefix()
        self._urlconf = get_urlconf()
        if self._urlconf == getattr(settings, "ROOT_URLCONF", None):  # as in most requests
            self._urlconf = None

    def get_sharing_key(self) -> object | None:
        """Return a key that is equal for equivalent contexts, or `None` if sharing is unsafe."""
        if (
            is_in_transaction()
            or find_running_loop()
            or not (key := self.database.get_sharing_key())
        ):
            return None
        locale, urls = (self._language, self._timezone), (self._script_prefix, self._urlconf)
        return key, self._tenant_variables, locale, urls

    def has_same_names(self) -> bool:
        """Return whether `KEY_FUNCTION` returns the snapshot's names in the current context."""
        try:
            return tuple(map(get_full_name, self._lock.names)) == self.names
        except Exception as error:  # `KEY_FUNCTION` found no tenant
            if is_interrupt(error):
                raise
            return False

    def _find_tenant_variables(self) -> dict[ContextVar[Any], object]:
        """Return the context variable that `KEY_FUNCTION` depends on, if any, with its value."""
        if get_process().settings.key_function and not Context().run(self.has_same_names):
            for variable, value in copy_context().items():
                context = Context()
                context.run(variable.set, value)
                if context.run(self.has_same_names):
                    return {variable: value}
        return {}

    @contextmanager
    def activate(self, owner: Owner, variables: Context) -> Iterator[None]:
        """Apply the snapshot to a new thread, which then acquires and re-enters locks as `owner`.

        Only the `distlock_*` entries of `variables` are copied, including the holds that fence SQL.
        """
        for variable, value in variables.items():
            if variable.name.startswith("distlock_"):
                variable.set(value)
        for variable, value in self._tenant_variables.items():
            variable.set(value)
        # get_current_owner() reads `current_task`, which asgiref sets in sync_to_async threads.
        SyncToAsync.threadlocal.current_task = owner()
        if not self._language:
            translation.deactivate_all()
        elif self._language != settings.LANGUAGE_CODE:
            translation.activate(self._language)
        if self._timezone is not timezone.get_default_timezone():
            timezone.activate(self._timezone)
        if self._script_prefix != "/":
            set_script_prefix(self._script_prefix)
        if self._urlconf:
            set_urlconf(self._urlconf)
        with self.database.activate():
            yield
