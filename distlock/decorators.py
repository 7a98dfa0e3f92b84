"""`@distributed_lock`, `@run_once`, `@idempotent` and `@batched`, for views and functions."""

from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any, Never, Unpack, cast

from ._batching.batched import Batched, parse_batch_options
from ._batching.distributed.codec import Codec
from ._conf.options import CommonOptions, Duration, LockOptions, clean_count
from ._once import results, wrappers
from ._once.runs import clean_keep, validate_once_options
from ._once.scopes import ScopeSource
from ._runner import BusyResponse, LockConfig
from ._templates import NameSource
from ._views.locked_request import wrap_locked

__all__ = ["batched", "distributed_lock", "idempotent", "run_once"]


def distributed_lock[F: Callable[..., Any]](
    name: NameSource | None = None,
    /,
    *,
    methods: Iterable[str] | None = None,
    busy_response: BusyResponse | None = None,
    limit: int | Callable[..., int] | None = None,
    **options: Unpack[CommonOptions],
) -> Callable[[F], F]:
    """Run each call of a view, function, method or generator under a lock, sync or async.

    A sync view also runs in a transaction. A view returns 409 when the lock is busy, and 503 when
    Redis is unavailable or the lock was lost.

    Args:
        name: A template over the call's arguments, such as "order:{pk}", or a callable of the
            arguments that returns one name or several. By default, the function's dotted path.
        methods: In a view, lock only these HTTP methods.
        busy_response: In a view, a callable of `(request, error)` whose result replaces the 409.
        limit: The maximum number of holders, or a callable that computes it from the arguments.
        **options: Any other option of `Lock`.

    Raises:
        TypeError, ValueError: At decoration time, if `name` or an option is invalid.
        LockBusy, LockUnavailable, LockLost: From a call of anything but a view, as from `Lock`.
    """
    config = LockConfig(name, options, methods, busy_response, limit)
    return _create_decorator("distributed_lock", partial(wrap_locked, config=config))


def run_once[F: Callable[..., Any]](
    name: NameSource, /, *, keep: Duration | None = None, **options: Unpack[CommonOptions]
) -> Callable[[F], F]:
    """Run a function, method or view once for each name. Later calls return the stored result.

    The call runs under a lock, in a transaction that also inserts its run record, so both commit
    atomically. An exception records nothing, and a concurrent duplicate waits. A view's response
    with a status of 400 or more is rolled back and not recorded.

    Async code also has a transaction, so a cancelled run is rolled back.

    Args:
        name: A template over the call's arguments, such as "event:{event[id]}", or a callable of
            the arguments. Functions that are given equal names share one record.
        keep: The lifetime of the run record. By default, unlimited.
        **options: Any option of `Lock`, but not `shared`, `atomic=False` or `using=None`.

    Raises:
        TypeError, ValueError: At decoration time, if `name` or an option is invalid. From a call,
            if the result is not serializable or exceeds 1 MB. The transaction is then rolled back.
        LockError: From a repeat, with `after_commit`, if an `on_commit` callback of the run raised.
        LockBusy, LockUnavailable, LockLost: From a call of anything but a view, as from `Lock`.
    """
    if name is None:
        raise TypeError('run_once needs a name, such as @run_once("event:{event_id}").')
    validate_once_options(options)
    config = LockConfig(name, {"atomic": True, **options})
    wrap = partial(wrappers.wrap_run_once, config=config, keep=clean_keep("keep", keep))
    return _create_decorator("run_once", wrap)


def idempotent[F: Callable[..., Any]](
    *misplaced: Never,
    required: bool = True,
    scope: ScopeSource | None = None,
    keep: Duration | None = timedelta(hours=24),
    **options: Unpack[CommonOptions],
) -> Callable[[F], F]:
    """Run a view once for each client and `Idempotency-Key` header, as `run_once` does for a name.

    A repeat gets the same status, headers and body, with `Idempotent-Replayed: true` and no
    cookies. A 5xx, 401, 403, 408, 409, 425 or 429 is rolled back and not recorded. GET, HEAD and
    OPTIONS are not affected. `request.idempotency_key` is a hash of the key and its client.

    The view returns 400 for a key that is missing or over 255 characters, 422 for a key reused
    with another method, path or body, and 409 if the first request is still running after `wait`.

    Args:
        required: Whether the header is required. If false, a request without it runs normally.
        scope: Identifies the client: a template over the view's arguments, or a callable of the
            arguments or of the request alone. Defaults to `request.user` and `request.auth`.
        keep: The lifetime of a key's run record. `None` means unlimited.
        **options: Any option of `Lock`, but not `shared`, `atomic=False` or `using=None`.

    Raises:
        TypeError, ValueError: At decoration time, if an option is invalid. From the view, if its
            response streams or exceeds 1 MB. The transaction is then rolled back.
        ImproperlyConfigured: From the view, if the client cannot be identified without `scope`, or
            if the decorator is above the view's authentication.
    """
    if misplaced:
        raise TypeError("idempotent needs its parentheses, as in @idempotent(), and takes no name.")
    validate_once_options(options)
    config, seconds = LockConfig(None, {"atomic": True, **options}), clean_keep("keep", keep)
    config.is_view = True
    wrap = partial(
        wrappers.wrap_idempotent, config=config, keep=seconds, required=required, scope=scope
    )
    return _create_decorator("idempotent", wrap)


def batched[R](
    name: NameSource | None = None,
    /,
    *,
    max_size: int = 100,
    distributed: bool = False,
    **options: Unpack[LockOptions],
) -> Callable[[Callable[..., Iterable[R | Exception]]], Batched[R]]:
    """Process the concurrent calls for one lock as a batch, under one hold and in one transaction.

    The function's last positional parameter is a list of items, and it returns one result per
    item, in order. A caller passes one item, and receives its result after the commit. A result
    that is an exception is raised only in that caller. Async code awaits the function's `acall`.

    If the function raises, the batch is rolled back and retried with fewer items, until the failing
    item is isolated. So side effects outside the database belong in `transaction.on_commit`.

    The function runs in its own thread. Of its callers' context, it inherits only the
    database, tenant, language, time zone and URL settings. Put the current user in the item.

    Args:
        name: A template, such as "product:{pk}", or a callable over the other arguments.
            By default, the function's dotted path.
        max_size: The maximum number of items in one batch.
        distributed: Whether callers in different processes share batches. Arguments, items and
            results must then be values that `run_once` can store.
        **options: Any option of `Lock`, but not `atomic=False` or `using=None`.

    Raises:
        TypeError, ValueError: At decoration time, if `name` or an option is invalid. From a
            call, if there is not one result for each item. The batch is then rolled back. With
            `distributed`, also if a value is not serializable or exceeds 1 MB.
        LockBusy, LockUnavailable, LockLost: From a call, as from `Lock`.
    """
    size = clean_count("max_size", max_size, minimum=1)
    parsed = parse_batch_options(options, distributed)
    codec = Codec(results.dumps, results.loads) if distributed else None
    wrap = partial(Batched, name=name, options=parsed, max_size=size, codec=codec)
    return cast("Any", _create_decorator("batched", wrap))  # type: ignore[no-any-return]


def _create_decorator[F: Callable[..., Any]](
    name: str, wrap: Callable[[Any], object]
) -> Callable[[F], F]:
    def decorate_function(function: object = None, /, *args: object, **kwargs: object) -> Any:
        if args or kwargs or not callable(function):
            raise TypeError(
                f"{name} needs its parentheses, as in @{name}(), and goes "
                "directly above a function (below @classmethod or @property)."
            )
        if isinstance(function, staticmethod):
            return staticmethod(decorate_function(function.__func__))
        if isinstance(function, type):
            raise TypeError(
                f"Put @{name} on a method of {function.__name__}, such as post(), or "
                f'on the class with @method_decorator({name}(...), name="post").'
            )
        return wrap(function)

    return decorate_function
