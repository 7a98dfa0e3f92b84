"""Detects the end of a `with` statement, even if an interrupt has prevented its `__exit__` call.

A signal handler can raise before the first line of `__exit__`. The statement references the bound
`__exit__` until it ends, so each lookup returns a new object whose finalization a weakref detects.

`ExitStack` also binds `__exit__`, but may discard it deliberately, as after `pop_all()`. The lookup
order distinguishes the two: only a `with` statement looks up `__exit__` before `__enter__`.
"""

import threading
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import TYPE_CHECKING, Any
from weakref import ref

#: `exit` is this thread's latest `__exit__` lookup. `is_statement` is whether `__enter__` followed.
_lookups = threading.local()


class _WatchedEnter:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method

    def __get__(self, instance: object, owner: object = None) -> Callable[..., Any]:
        if instance is None:
            return self._method
        _lookups.is_statement = True
        return MethodType(self._method, instance)


class _WatchedExit:
    def __init__(self, method: Callable[..., Any]) -> None:
        self._method = method
        self._is_async = method.__name__ == "__aexit__"

    def __get__(self, instance: object, owner: object = None) -> Callable[..., Any]:
        if instance is None:
            return self._method
        marker = partial(self._method, instance)
        _lookups.exit, _lookups.is_statement = ref(marker), False
        # `async with` drops the method before awaiting, so the coroutine must reference `marker`.
        return partial(_await_exit, marker) if self._is_async else marker


async def _await_exit(method: Callable[..., Any], *exception: object) -> Any:
    try:
        return await method(*exception)
    finally:
        del method  # a traceback would keep `method` alive


if TYPE_CHECKING:

    def watch_enter[F: Callable[..., Any]](method: F) -> F: ...

    def watch_exit[F: Callable[..., Any]](method: F) -> F: ...

else:
    watch_enter, watch_exit = _WatchedEnter, _WatchedExit


def pop_bound_exit(manager: object) -> tuple[partial[Any] | None, bool]:
    """Return the latest bound `__exit__` of `manager`, and whether a `with` statement bound it."""
    reference = _lookups.__dict__.pop("exit", None)
    marker: partial[Any] | None = reference and reference()
    return (
        (marker, _lookups.is_statement) if marker and marker.args[0] is manager else (None, False)
    )
