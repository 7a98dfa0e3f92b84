"""The callable that `@batched` returns, which maps a call's arguments to an item and a lock."""

import inspect
from collections.abc import Callable, Coroutine, Mapping
from copy import copy
from functools import partial, update_wrapper
from hashlib import blake2b
from typing import Any, Self

from django.db.models import Model

from distlock._conf.options import ALL_DATABASES, Options, parse_options, replace_options
from distlock._core.attempts import EXCLUSIVE
from distlock._db import pools
from distlock._lock import Lock, create_lock_for
from distlock._redis.wakeups import TaskWakeup, ThreadWakeup, Wakeup, run_blocking
from distlock._runner import get_dotted_path
from distlock._templates import NameResolver, NameSource, get_signature

from .async_calls import throttle_call
from .batched_call import BatchedCall
from .distributed.call import DistributedCall
from .distributed.codec import Codec
from .distributed.identity import identify_function
from .queues import Caller


def parse_batch_options(options: Mapping[str, Any], distributed: object) -> Options:
    if not isinstance(distributed, bool):
        raise TypeError(f"distributed must be True or False, not {distributed!r}.")
    if options.get("atomic") is False or options.get("using", "") is None:
        raise ValueError(
            "A batch runs in one transaction, so it cannot have atomic=False or using=None."
        )
    # `Batch` opens the transaction itself, since bisection needs several under one hold.
    parsed = replace_options(parse_options({"using": ALL_DATABASES, **options}), atomic=False)
    if distributed and parsed.limit != EXCLUSIVE:
        raise ValueError("distributed=True needs an exclusive lock, without shared or limit.")
    return parsed


class Batched[R]:
    """A batched function. A call takes one item as the last argument, and returns its result."""

    #: `(instance,)` for a bound method.
    _bound: tuple[object, ...] = ()

    def __init__(
        self,
        function: Callable[..., Any],
        name: NameSource | None,
        options: Options,
        max_size: int,
        codec: Codec | None,
    ) -> None:
        """Wrap `function`. If `codec` is given, batches are shared across processes."""
        update_wrapper(self, function)
        self._function, self._options, self._max_size = function, options, max_size
        self._label = get_dotted_path(function, inspect.unwrap(function))
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError(
                f"{self._label} is async, but a batch runs on a thread of its own. Make it a "
                "sync function, and await its acall()."
            )
        self._codec = codec
        if codec:
            limits = options.lease, options.max_hold, options.min_hold, options.using, max_size
            identity = f"{identify_function(function, self._label)} {limits}"
            self._identity = blake2b(identity.encode()).digest()
        self._signature = get_signature(function)
        self._items_name = _get_items_parameter(self._signature, self._label)
        other_parameters = [
            p for p in self._signature.parameters.values() if p.name != self._items_name
        ]
        #: The argument count for which `Signature.bind()` can be skipped, or `None`.
        self._positional_count = (
            len(self._signature.parameters)
            if all(p.kind < p.VAR_POSITIONAL for p in other_parameters)
            else None
        )
        source = self._label if name is None else name
        self._resolver = NameResolver(
            source, inspect.Signature(other_parameters), f"{self._label}, besides its items"
        )

    def __repr__(self) -> str:
        return f"<batched {self._label}>"

    def __get__(self, instance: object, owner: object = None) -> Self:
        if instance is None:
            return self
        method = copy(self)
        method._bound = (instance,)
        return method

    def __call__(self, /, *args: object, **kwargs: object) -> R:
        return run_blocking(self._create_call(ThreadWakeup, args, kwargs))

    async def acall(self, /, *args: object, **kwargs: object) -> R:
        """As a sync call, but wait without a thread, and use `sync_to_async`'s connections."""
        if delay := throttle_call():
            await delay
        return await self._create_call(TaskWakeup, args, kwargs)

    def _create_call(
        self, wakeup_type: type[Wakeup], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Coroutine[Any, Any, R]:
        args = (*self._bound, *args)
        if kwargs or len(args) != self._positional_count:
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        other_args, item = args[:-1], args[-1]
        instances = tuple(v for v in (*other_args, *kwargs.values()) if isinstance(v, Model))
        # Instances with equal primary keys compare equal across databases, so add the aliases.
        databases = tuple(instance._state.db for instance in instances)
        if codec := self._codec:
            arguments = codec.dumps([list(other_args), kwargs], f"arguments of {self._label}")
            item = codec.dumps(item, f"item for {self._label}")
        call = (DistributedCall if codec else BatchedCall)(
            partial(self._function, *other_args, **kwargs),
            (self._function, self._options, other_args, kwargs, databases),
            instances,
            self._label,
            self._max_size,
            Caller(item, wakeup_type()),
        )
        if codec and isinstance(call, DistributedCall):
            call.configure(codec, self._identity + arguments)
        return call.get_result(partial(self._create_lock, wakeup_type, other_args, kwargs))

    def _create_lock(
        self, wakeup_type: type[Wakeup], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Lock:
        name = self._resolver.resolve_name(args, kwargs)
        before_waiting = (
            pools.get_connection_releaser(wakeup_type) if wakeup_type.blocking else None
        )
        return create_lock_for(
            name.names,
            self._options,
            self._resolver.template,
            self._label,
            before_waiting,
            name.instances,
        )


def _get_items_parameter(signature: inspect.Signature, label: str) -> str:
    positional = [p for p in signature.parameters.values() if p.kind <= p.VAR_POSITIONAL]
    if not positional or positional[-1].kind is inspect.Parameter.VAR_POSITIONAL:
        raise TypeError(f"The last positional parameter of {label} must be for a list of items.")
    return positional[-1].name
