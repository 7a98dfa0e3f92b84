"""A monotonic clock that keeps running when a project's tests freeze time, as Redis's does."""

import time
from collections.abc import Callable
from functools import partial

# freezegun replaces time.monotonic in every module's globals, but not inside a partial.
monotonic: Callable[[], float] = (
    partial(time.clock_gettime, time.CLOCK_MONOTONIC)
    if hasattr(time, "clock_gettime")
    else partial(time.monotonic)
)
