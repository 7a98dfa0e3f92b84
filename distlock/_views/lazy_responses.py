"""Retains a view's hold while its template renders or its response streams.

The hold also exits when the request closes, since middleware may discard the response. The lock is
lost if the response's content is not read for a whole lease.
"""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from django.http import HttpRequest, HttpResponseBase
from django.template.response import SimpleTemplateResponse

from distlock._db.commits import Commits
from distlock._holds import scope
from distlock._holds.state import HoldState, run_release_callbacks
from distlock._lock import exit_hold
from distlock._redis.wakeups import TaskWakeup, ThreadWakeup, Wakeup, run_blocking
from distlock._requests import get_django_request

from .responses import create_error_response, has_error_response
from .sessions import LockedSession


def is_lazy_response(response: object, request: HttpRequest) -> bool:
    """Return whether `response` produces its content after the view has returned."""
    if not isinstance(response, HttpResponseBase):
        return False
    if getattr(response, "is_rendered", True):
        return bool(getattr(response, "streaming", False))
    # A test that calls a DRF view directly reads `response.data`, and never renders.
    return bool(getattr(request, "resolver_match", None)) or not hasattr(response, "data")


class ResponseHold:
    def __init__(self, hold: HoldState, request: HttpRequest) -> None:
        self._hold, self._request = hold, get_django_request(request)
        self._is_idle = False
        scope.detach_holds(hold)
        self._set_idle(True)
        # Django always closes the request, even if middleware replaces the response.
        self._original_close = self._request.close
        vars(self._request)["close"] = self._close_request
        # Under ASGI, a client disconnect cancels the task, and no response is closed.
        if isinstance(task := hold.owner(), asyncio.Task):
            with suppress(RuntimeError):  # the event loop is closed
                task.get_loop().call_soon_threadsafe(
                    task.add_done_callback, self._release_if_failed
                )

    def wrap_render(
        self, response: SimpleTemplateResponse, session: LockedSession | None, commits: Commits
    ) -> None:
        """Make `response.render()` run, and save `session`, under the lock."""
        render = response.render

        def render_under_lock() -> HttpResponseBase:
            vars(response).pop("render", None)  # cache_page pickles the response during render()
            if not self._hold.is_open:
                return render()
            try:
                with self._manage_exit(), self._activate_hold():
                    result = render()
                    if session:
                        session.save_under_lock(result)
                return result
            except Exception as error:
                if not has_error_response(error, commits):
                    raise
                return create_error_response(self._request, error, commits)

        vars(response)["render"] = render_under_lock

    def wrap_stream(self, response: Any) -> None:
        iterate = self._iterate_async if response.is_async else self._iterate_sync
        response.streaming_content = iterate(response.streaming_content)
        # Closing a generator that has not started runs none of its cleanup.
        response._resource_closers.append(self._discard_hold)
        self._hold.ends_with_transaction = False
        run_release_callbacks([self._hold])  # pending tasks must not wait for a download

    def _iterate_sync(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        with self._manage_exit():
            while True:
                with self._activate_hold():
                    self._hold.check()
                    chunk = next(chunks, None)
                if chunk is None:
                    return
                yield chunk

    async def _iterate_async(self, chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
        try:
            while True:
                with self._activate_hold():
                    self._hold.check()
                    chunk = await anext(chunks, None)
                if chunk is None:
                    break
                yield chunk
        except BaseException as error:
            await self._exit_hold(TaskWakeup, error)
            raise
        await self._exit_hold(TaskWakeup, None)

    @contextmanager
    def _activate_hold(self) -> Iterator[None]:
        self._set_idle(False)
        try:
            with scope.activate_holds(self._hold):
                yield
        finally:
            self._set_idle(True)

    @contextmanager
    def _manage_exit(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            run_blocking(self._exit_hold(ThreadWakeup, error))
            raise
        run_blocking(self._exit_hold(ThreadWakeup, None))

    def _set_idle(self, is_idle: bool) -> None:
        if is_idle != self._is_idle and self._hold.is_open:
            self._is_idle = is_idle
            for grant in self._hold.grants:
                grant.count_idle_holds(1 if is_idle else -1)

    async def _exit_hold(self, wakeup_type: type[Wakeup], error: BaseException | None) -> None:
        self._set_idle(False)
        await exit_hold(self._hold, wakeup_type, error)

    def _discard_hold(self) -> None:
        """Exit the hold without raising `LockLost`, which no caller could handle."""
        run_blocking(self._exit_hold(ThreadWakeup, GeneratorExit()))

    def _close_request(self) -> None:
        try:
            self._discard_hold()
        finally:
            self._original_close()

    def _release_if_failed(self, task: asyncio.Task[object]) -> None:
        if (task.cancelled() or task.exception()) and self._hold.is_open:
            self._set_idle(False)
            self._hold.release_in_background()
