"""Runs a view under its lock, and opens the view's transactions inside that lock."""

import inspect
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

from django.contrib.sessions.backends.base import SessionBase
from django.db import connections, transaction
from django.http import HttpRequest

from distlock._async import run_in_thread
from distlock._conf.options import replace_options
from distlock._db import commits, pools
from distlock._db.atomic import LockAtomic
from distlock._db.guard import get_open_transactions
from distlock._holds.state import RESPONSE, HoldState
from distlock._lock import Lock, copy_lock, get_transaction_alias, run_locked
from distlock._patches import ninja
from distlock._runner import Call, DecoratedFunction, LockConfig, is_generator, wrap_function
from distlock.exceptions import LockBusy

from . import lock_names
from .lazy_responses import ResponseHold, is_lazy_response
from .openapi import LOCK_STATUSES, OperationSchema, attach_schema
from .responses import convert_error
from .sessions import LockedSession


class NonAtomicAliases(set[str]):
    """A view's `_non_atomic_requests`, which disables ATOMIC_REQUESTS for every alias.

    A waiter must have no open transaction, so `LockedRequest` opens transactions under the lock.
    The set's elements are the aliases given to `transaction.non_atomic_requests`.
    """

    def __contains__(self, alias: object) -> bool:
        return True


def get_non_atomic_aliases(request: HttpRequest) -> set[str]:
    """Return the aliases that the view of `request` has passed to `non_atomic_requests`."""
    view = getattr(request.resolver_match, "func", None)
    return {*getattr(view, "_non_atomic_requests", ())}


def get_atomic_aliases(non_atomic_aliases: set[str]) -> tuple[list[str], list[str]]:
    """Return the ATOMIC_REQUESTS aliases not in `non_atomic_aliases`, as `(open, not open)`."""
    aliases = [
        alias
        for alias, database in connections.settings.items()
        if database["ATOMIC_REQUESTS"] and alias not in non_atomic_aliases
    ]
    # Django opens the transactions itself if `_non_atomic_requests` is hidden, as on post().
    open_aliases = [alias for alias in aliases if get_open_transactions(alias)]
    return open_aliases, [alias for alias in aliases if alias not in open_aliases]


def wrap_locked(function: Callable[..., Any], config: LockConfig) -> Callable[..., Any]:
    """Return `function` wrapped in the lock of `config`. Implements `@distributed_lock`."""

    def handle_call(call: Call) -> Coroutine[object, None, object]:
        if call.request:
            return LockedRequest(call, call.request, {*non_atomic}).run()
        return call.run_locked()

    # Copy the alias set, since `wraps` would share one set between `wrapper` and `function`.
    non_atomic = NonAtomicAliases(getattr(function, "_non_atomic_requests", ()))
    wrapper = wrap_function(DecoratedFunction(function, config), handle_call)
    if not (inspect.iscoroutinefunction(function) or is_generator(function)):
        vars(wrapper)["_non_atomic_requests"] = non_atomic
    return attach_schema(wrapper, OperationSchema(LOCK_STATUSES, methods=config.methods))


class LockedRequest:
    """One call of a locked view, from the evaluation of its lock name to its response."""

    _lock: Lock

    def __init__(self, call: Call, request: HttpRequest, non_atomic_aliases: set[str]) -> None:
        self._call, self._request, self._config = call, request, call.decorated.config
        self._non_atomic_aliases = non_atomic_aliases
        #: The model instances that the lock name was read from.
        self._instances: list[object] = []
        self._session: LockedSession | None = None
        self._hold: HoldState | None = None

    async def run(self) -> object:
        call, request, config = self._call, self._request, self._config
        is_sync = call.wakeup_type.blocking
        open_aliases, self._aliases_to_open = (
            get_atomic_aliases(self._non_atomic_aliases) if is_sync else ([], [])
        )
        if not self._needs_lock():
            with enter_contexts(map(transaction.atomic, self._aliases_to_open)):
                return await call.run_function()
        self._options = replace_options(config.options, atomic=False) if is_sync else config.options
        with commits.track_commits() as request_commits:
            try:
                return await self._run_locked(request_commits)
            except Exception as error:
                if (response := await convert_error(call, request, error, request_commits)) is None:
                    raise
                for alias in open_aliases:  # raising `error` would have caused a rollback
                    transaction.set_rollback(True, alias)
                return response

    def _needs_lock(self) -> bool:
        return not self._config.methods or self._request.method in self._config.methods

    async def _run_locked(self, request_commits: commits.Commits) -> object:
        wakeup_type = self._call.wakeup_type
        await self._call.evaluate(self._create_lock, pools.get_connection_releaser(wakeup_type))
        lock, session = self._lock, self._session

        async def run_view(hold: HoldState) -> object:
            if self._instances or session:
                await run_in_thread(wakeup_type, self._reload_name_sources, hold)
            self._hold = hold
            view = partial(self._run_in_transactions, lock, hold)
            response = await (session.run_view(view, lock, wakeup_type) if session else view())
            if is_lazy_response(response, self._request):
                hold.retainers.add(RESPONSE)
            return response

        try:
            response: Any = await run_locked(lock, run_view, wakeup_type)
            if self._hold and self._hold.is_open:
                response_hold = ResponseHold(self._hold, self._request)
                if getattr(response, "streaming", False):
                    response_hold.wrap_stream(response)
                else:
                    response_hold.wrap_render(response, session, request_commits)
            return response
        except BaseException:
            if self._hold:
                self._hold.abort()  # the RESPONSE retainer would keep the hold open
            elif session:
                session.lock = copy_lock(lock, wait=0.0, min_hold=0)
            raise

    async def _run_in_transactions(self, lock: Lock, hold: HoldState) -> object:
        call, config, aliases = self._call, self._config, self._aliases_to_open
        if call.wakeup_type.blocking and hold.options.using:
            lock_alias = get_transaction_alias(lock)
            is_default = not (config.has_atomic_option or lock_alias in self._non_atomic_aliases)
            if config.options.atomic or is_default:
                aliases = list(dict.fromkeys([lock_alias, *aliases]))
        with enter_contexts(LockAtomic(hold, alias) for alias in aliases):
            function, result = call.decorated.function, await call.run_function()
            # Serialize Ninja's result under the lock, since serialization may query or raise.
            response = ninja.convert_result(self._request, function, result, only_if_outermost=True)
            if getattr(response, "exception", None) is True:
                # DRF or Ninja converted an exception to `response`, so `atomic` would commit.
                for alias in aliases:
                    transaction.set_rollback(True, alias)
        return response

    def _create_lock(self, before_waiting: Callable[[], Awaitable[None]] | None) -> None:
        call, request = self._call, self._request
        create_lock = partial(call.create_lock, self._options, before_waiting)
        (self._lock, _), accessed = lock_names.evaluate_name(create_lock, request, call)
        if accessed:
            self._instances = lock_names.get_accessed_instances(request, accessed)
            session = getattr(request, "session", None)
            if isinstance(session, SessionBase) and not accessed.isdisjoint({"user", "session"}):
                self._session = LockedSession.get_or_create(session)

    def _reload_name_sources(self, hold: HoldState) -> None:
        """Reload the lock name's session and instances. Raise `LockBusy` if the name changes."""
        outer_hold = getattr(self._request, "_distlock_reload_hold", None)
        if outer_hold and outer_hold.is_open and set(outer_hold.grants).issuperset(hold.grants):
            return  # a reload would discard the enclosing view's unsaved changes
        vars(self._request)["_distlock_reload_hold"] = hold
        names = self._lock.names
        if self._session:
            self._session.reload(names[0])
        lock_names.reload_instances(self._instances)
        self._create_lock(None)
        if self._lock.names != names:
            raise LockBusy(names[0], "a request that has changed a value in the lock name")


def enter_contexts(contexts: Iterable[AbstractContextManager[object]]) -> ExitStack:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        return stack.pop_all()
