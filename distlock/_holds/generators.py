"""Finds the async generator that encloses a block, and so shares a context with its consumer."""

import sys
from types import AsyncGeneratorType, FrameType
from typing import Any
from weakref import ref


def find_async_generator() -> ref[AsyncGeneratorType[Any, Any]] | None:
    """Return the innermost async generator on the stack that is not an `asynccontextmanager`."""
    frame: FrameType | None = sys._getframe()
    while frame and not frame.f_generator:
        frame = frame.f_back
    found = None
    while frame and (generator := frame.f_generator):  # a plain frame is outside the task
        if isinstance(generator, AsyncGeneratorType):
            found = found or ref(generator)
        elif frame.f_globals.get("__name__") == "contextlib":
            found = None
        elif found:
            break
        frame = frame.f_back
    return found
