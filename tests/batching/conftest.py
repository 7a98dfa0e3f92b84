from contextlib import contextmanager

import pytest

from distlock._batching import queues
from distlock._batching.distributed import replies
from scripts.lib.waiting import wait_until
from tests.batching.shop import batches, count_queued_calls
from tests.support.locks import get_queue_length, hold_in_thread


@pytest.fixture(autouse=True)
def _assert_no_queue_remains():
    batches.clear()
    yield
    wait_until(lambda: not queues._queues)
    wait_until(lambda: not any(s.mailboxes for s in list(replies._subscribers.values())))


@pytest.fixture
def hold_and_queue(in_thread):
    """Return a context manager that holds lock `name` and yields a function to enqueue calls."""

    @contextmanager
    def hold_and_queue(name="item:1"):
        def enqueue_call(function, /, *args, **kwargs):
            initial_count = count_queued_calls()
            future = in_thread(function, *args, **kwargs)
            wait_until(lambda: count_queued_calls() > initial_count or future.done())
            return future

        def enqueue_unbatched_call(function, /, *args):
            """Start a call that cannot join a batch, once all earlier leaders queue in Redis."""
            leader_count = sum(map(len, list(queues._queues.values()))) + len(unbatched_futures)
            wait_until(lambda: get_queue_length(name) == leader_count)
            unbatched_futures.append(future := in_thread(function, *args))
            wait_until(lambda: get_queue_length(name) > leader_count or future.done())
            return future

        unbatched_futures, enqueue_call.unbatched = [], enqueue_unbatched_call
        with hold_in_thread(name):
            yield enqueue_call

    return hold_and_queue
