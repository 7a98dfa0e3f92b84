"""The runner that every decorator uses to wrap a function, coroutine, generator or view."""

import inspect
from collections.abc import (
    AsyncGenerator,
    Awaitable,
    Callable,
    Coroutine,
    Generator,
    Iterable,
    Mapping,
    Sequence,
)
from contextlib import AsyncContextDecorator, ContextDecorator, aclosing
from functools import partial, wraps
from http import HTTPMethod
from types import AsyncGeneratorType, GeneratorType
from typing import Any

from asgiref.sync import sync_to_async
from django.core.exceptions import SynchronousOnlyOperation
from django.http import HttpRequest, HttpResponseBase

from ._conf.options import Options, clean_count, parse_options, replace_options
from ._holds.state import HoldState
from ._lock import Lock, create_lock_for, run_locked
from ._patches import ninja
from ._redis.wakeups import TaskWakeup, ThreadWakeup, Wakeup, run_blocking
from ._requests import find_request
from ._templates import NameResolver, NameSource, ResolvedName, get_signature
from .exceptions import LockBusy

BusyResponse = Callable[[HttpRequest, LockBusy], HttpResponseBase | Awaitable[HttpResponseBase]]

_LAZY_TYPES = (GeneratorType, AsyncGeneratorType, ContextDecorator, AsyncContextDecorator)


class LockConfig:
    """The decorator's arguments, validated."""

    def __init__(
        self,
        name: NameSource | None,
        options: Mapping[str, object],
        methods: Iterable[str] | None = None,
        busy_response: BusyResponse | None = None,
        limit: int | Callable[..., int] | None = None,
    ) -> None:
        if busy_response is not None and not callable(busy_response):
            raise TypeError("busy_response must be a callable that takes (request, error).")
        self.name = name
        self.methods = None if methods is None else _clean_methods(methods)
        self.busy_response = busy_response
        #: Whether the options imply a view, so that no detection is needed.
        self.is_view = bool(busy_response or self.methods)
        self.limit = limit if callable(limit) else None
        self.has_atomic_option = "atomic" in options
        # 2 is a placeholder for a callable `limit`, so that conflicting options raise immediately.
        self.options = parse_options({**options, "limit": 2 if callable(limit) else limit})
        # method_decorator() decorates again on every call, so a method's resolver is cached.
        self.resolvers: dict[object, NameResolver] = {}


class DecoratedFunction:
    def __init__(self, function: Callable[..., Any], config: LockConfig) -> None:
        self.function = function
        self.config = config
        # method_decorator() passes a partial of the bound method, with `__wrapped__` set.
        inner = inspect.unwrap(
            function, stop=lambda f: isinstance(f, partial) or inspect.ismethod(f)
        )
        if isinstance(inner, partial) and not (inner.args or inner.keywords):
            inner = inner.func
        #: The instance of a bound method, which is not among the call's arguments.
        self.bound_instance = inner.__self__ if inspect.ismethod(inner) else None
        self.label = get_dotted_path(function, inner)
        #: The function or method itself, without its decorators.
        self.inner = inner
        self.resolver = self.create_resolver(self.label if config.name is None else config.name)

    def create_resolver(self, source: NameSource) -> NameResolver:
        method = getattr(self.inner, "__func__", None)
        key = method, self.label, source if isinstance(source, str) else None
        if (resolver := self.config.resolvers.get(key)) is None:
            # An as_view() result may have a misleading `__wrapped__`: dispatch(), for a viewset.
            signature = get_signature(self.inner, follow_wrapped=not get_view_class(self.inner))
            resolver = NameResolver(source, signature, self.label)
            if method:
                self.config.resolvers[key] = resolver
        return resolver


class Call:
    """One call of a decorated function, from a thread or from a task."""

    __slots__ = ("args", "decorated", "kwargs", "request", "wakeup_type")

    def __init__(
        self,
        decorated: DecoratedFunction,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        is_async: bool,
    ) -> None:
        self.decorated, self.args, self.kwargs = decorated, args, kwargs
        self.request = find_request(args)
        # The dispatch() of an async view is not a coroutine function.
        if self.request and getattr(decorated.inner, "__name__", "") == "dispatch":
            is_async = is_async or getattr(self.receiver, "view_is_async", False)
        self.wakeup_type: type[Wakeup] = TaskWakeup if is_async else ThreadWakeup

    @property
    def receiver(self) -> object:
        """The method's instance, or the function's first argument."""
        return self.decorated.bound_instance or self.args[0]

    @property
    def view(self) -> object:
        """The class of a DRF `as_view()` result, or else `receiver`."""
        return getattr(self.decorated.function, "cls", None) or self.receiver

    def create_lock(
        self, options: Options, before_waiting: Callable[[], Awaitable[None]] | None = None
    ) -> tuple[Lock, ResolvedName]:
        decorated, args, kwargs = self.decorated, self.args, self.kwargs
        if get_limit := decorated.config.limit:
            limit = clean_count("limit", get_limit(*args, **kwargs), minimum=1)
            options = replace_options(options, limit=limit)
        name = decorated.resolver.resolve_name(args, kwargs, decorated.bound_instance)
        # URL arguments are text, so "07" and "7" may identify the same row.
        names = name.get_equivalent_names() if self.request else name.names
        template, label = decorated.resolver.template, decorated.label
        lock = create_lock_for(names, options, template, label, before_waiting, name.instances)
        return lock, name

    async def evaluate[**P, T](
        self, function: Callable[P, T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Call `function`. Retry in a thread if `function` runs a query on the event loop."""
        try:
            return function(*args, **kwargs)
        except SynchronousOnlyOperation:
            if self.wakeup_type.blocking:
                raise
            return await sync_to_async(function)(*args, **kwargs)

    async def run_function(self, hold: HoldState | None = None) -> object:
        function = self.decorated.function
        if not self.wakeup_type.blocking:
            return await function(*self.args, **self.kwargs)
        try:
            result = function(*self.args, **self.kwargs)
        except StopIteration as error:
            raise _StopIterationError(error) from None
        if inspect.iscoroutine(result):
            result.close()
        elif not (isinstance(result, _LAZY_TYPES) and is_generator(inspect.unwrap(function))):
            return result
        raise TypeError(
            f"The body of {self.decorated.label} would run after its lock was released. Put "
            "@distributed_lock directly above the coroutine or generator, below other decorators."
        )

    async def run_locked(self) -> object:
        lock, _ = await self.evaluate(self.create_lock, self.decorated.config.options)
        return await run_locked(lock, self.run_function, self.wakeup_type)


class _StopIterationError(Exception):
    """Wraps a function's `StopIteration`, which a coroutine would convert to `RuntimeError`."""


def wrap_function(
    decorated: DecoratedFunction, handle_call: Callable[[Call], Coroutine[object, None, object]]
) -> Callable[..., Any]:
    """Return a wrapper of the same kind as `decorated.function` that runs `handle_call`."""
    function = decorated.function

    async def call_async(*args: object, **kwargs: object) -> object:
        return await handle_call(Call(decorated, args, kwargs, is_async=True))

    def call_sync(*args: object, **kwargs: object) -> object:
        call = Call(decorated, args, kwargs, is_async=False)
        if not call.wakeup_type.blocking:
            return handle_call(call)
        try:
            return run_blocking(handle_call(call))
        except _StopIterationError as error:
            raise error.args[0] from None

    # A generator's body runs after the call has returned, so the lock encloses the iteration.
    def iterate_sync(*args: object, **kwargs: object) -> Generator[object, object, object]:
        with Call(decorated, args, kwargs, is_async=False).create_lock(decorated.config.options)[0]:
            return (yield from function(*args, **kwargs))

    async def iterate_async(*args: object, **kwargs: object) -> AsyncGenerator[object, object]:
        call = Call(decorated, args, kwargs, is_async=True)
        lock, _ = await call.evaluate(call.create_lock, decorated.config.options)
        async with lock, aclosing(function(*args, **kwargs)) as items:
            awaitable = items.asend(None)
            while True:
                try:
                    item = await awaitable
                except StopAsyncIteration:
                    return
                try:
                    awaitable = items.asend((yield item))
                except Exception as error:  # for example, thrown by asynccontextmanager
                    awaitable = items.athrow(error)

    if inspect.isgeneratorfunction(function):
        return wraps(function)(iterate_sync)
    if inspect.isasyncgenfunction(function):
        return wraps(function)(iterate_async)
    wrapper = wraps(function)(call_async if inspect.iscoroutinefunction(function) else call_sync)
    ninja.register_function(wrapper)
    return wrapper


def is_generator(function: object) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def get_view_class(function: object) -> type | None:
    """Return the view class if `function` is a Django or DRF `as_view()` result, or else `None`."""
    return getattr(function, "view_class", None) or getattr(function, "cls", None)


def get_dotted_path(function: object, inner: object) -> str:
    target: Any = get_view_class(function) or inner
    if inspect.ismethod(target):
        owner = target.__self__ if isinstance(target.__self__, type) else type(target.__self__)
        return f"{owner.__module__}.{owner.__qualname__}.{target.__name__}"
    while isinstance(target, partial):
        target = target.func
    target = target if hasattr(target, "__qualname__") else type(target)
    # @api_view sets its class's `__name__`, but not its `__qualname__`.
    name = target.__name__ if target.__qualname__ == "WrappedAPIView" else target.__qualname__
    return f"{target.__module__}.{name}"


def _clean_methods(methods: Iterable[str]) -> frozenset[str]:
    normalized = frozenset(
        method.strip().upper() for method in ([methods] if isinstance(methods, str) else methods)
    )
    if not normalized or not normalized <= HTTPMethod.__members__.keys():
        raise ValueError(f'methods must list HTTP methods, such as ["POST"], not {methods!r}.')
    # Django handles HEAD with the GET handler.
    return normalized | {"HEAD"} if "GET" in normalized else normalized
