import threading
from concurrent.futures import Future

import pytest
from django.db import connections


def start_thread(function, /, *args, **kwargs):
    """Call `function` in a new thread, which is a separate lock owner, and return a `Future`."""
    future = Future()

    def run_function():
        try:
            try:
                result = function(*args, **kwargs)
            finally:
                connections.close_all()
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(result)

    threading.Thread(target=run_function, daemon=True).start()
    return future


@pytest.fixture
def in_thread():
    """A wrapper of `start_thread` that waits for every started thread at teardown."""
    futures = []

    def start_tracked_thread(function, /, *args, **kwargs):
        futures.append(start_thread(function, *args, **kwargs))
        return futures[-1]

    yield start_tracked_thread
    for future in futures:
        future.exception(timeout=30)
