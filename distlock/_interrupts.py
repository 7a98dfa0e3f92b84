"""Identifies exceptions that must propagate, such as those that a signal handler raises."""

import signal
from traceback import walk_tb


def is_interrupt(error: BaseException) -> bool:
    handlers = (signal.getsignal(number) for number in signal.valid_signals())
    codes = {getattr(getattr(handler, "func", handler), "__code__", None) for handler in handlers}
    frames = (frame for frame, _ in walk_tb(error.__traceback__))
    return not isinstance(error, Exception) or any(frame.f_code in codes for frame in frames)


def find_interrupt(error: BaseException, outer_error: BaseException | None) -> BaseException | None:
    """Return an interrupt in the `__context__` chain from `error` up to `outer_error`."""
    context = error.__context__
    while context and context is not outer_error:
        if is_interrupt(context):
            return context
        context = context.__context__
    return None
