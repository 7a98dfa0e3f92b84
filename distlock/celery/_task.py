"""`LockedTask`: the methods of a Celery task that send a message or start a run."""

from functools import partial, wraps
from typing import Any, Self

from celery import Celery

from distlock._tasks.unique import clear_message_claim, parse_claim

from . import _requeue, _unique
from ._outbox import record_on_commit
from ._policy import CeleryRun, PolicyTask, create_policy, is_inline
from ._recording import Recorder, current_recorder


class LockedTask(PolicyTask):
    """A task that runs under a lock: `@shared_task(base=LockedTask, lock="order:{pk}")`.

    Two runs never overlap. If the lock is busy or Redis is unavailable, the message is requeued.

    Attributes:
        lock: A template or a callable over the task's arguments. By default, the task's
            name and a digest of its arguments.
        lock_options: Options of `Lock`, merged over `{"wait": 0}`.
        lock_on_busy: "defer", "skip" or "raise". By default "defer", or with `min_hold`, "skip".
        lock_max_defer: The time after the first deferral at which the task raises the lock's error.
        lock_once: Run once for each lock name, as `run_once` does. A repeat returns the stored
            result.
        lock_once_keep: The lifetime of the run record. By default, unlimited.
        lock_unique: "until_started" or "until_finished": the period in which a second `delay()`
            with the same arguments sends nothing, and returns the first call's result.
        lock_unique_on: The names of the arguments that identify a duplicate. By default, all.
        lock_unique_ttl: The lifetime of a queued claim, counted from the message's ETA.

    Raises:
        TypeError, ValueError: At task definition, if an option is invalid.
        LockBusy: From a run, with `lock_on_busy="raise"` or after `lock_max_defer`.
        LockLost: From a run that has lost its lock, unless the run is safe to repeat.
    """

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        # Use `__new__`, because tasks commonly override `__init__` without calling super().
        self = super().__new__(cls)
        create_policy(self)  # an invalid option raises at the task's definition

        # Wrapping `run` instead of `__call__` puts the lock inside `autoretry_for`, which must
        # catch a `LockLost` from the release, and inside the `__call__` of any other base class.
        @wraps(self.run)
        def run_locked(*args: object, **kwargs: object) -> object:
            return CeleryRun(self).execute(args, kwargs)

        self.run = run_locked  # type: ignore[method-assign]
        return self

    @classmethod
    def bind(cls, app: Celery) -> Celery:
        app = super().bind(app)
        if cls.lock_unique:
            _unique.install_cleanup()
        return app

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().__call__(*args, **kwargs)
        finally:
            # Clear the claim after `autoretry_for` transfers it, and before the result is stored.
            if self.lock_unique and not is_inline(self.request):
                clear_message_claim(self.request.headers)

    def apply_async(
        self,
        args: Any = None,
        kwargs: Any = None,
        task_id: str | None = None,
        producer: object = None,
        link: object = None,
        link_error: object = None,
        shadow: str | None = None,
        **options: Any,
    ) -> Any:
        """As in Celery. With `lock_unique`, a duplicate returns the first call's `AsyncResult`."""
        publish = partial(super().apply_async, args, kwargs, shadow=shadow)
        options.update(task_id=task_id, producer=producer, link=link, link_error=link_error)
        policy, headers = self._lock_policy, options.get("headers")
        # Only a message that is built from a request (a retry or a deferral) has `retries`.
        is_resend = task_id is not None and "retries" in options
        if headers:
            is_deferral = is_resend and options["retries"] == self.request.retries
            options["headers"] = _requeue.filter_headers(headers, is_deferral)
        recorder = producer if isinstance(producer, Recorder) else current_recorder.get()
        if recorder and recorder.task_name == self.name:
            if policy.unique:
                name = policy.get_claim_name(args, kwargs)
                recorder.claim = _unique.create_claim_request(self, name, options)
            return publish(**recorder.redirect_options(options, self.ignore_result))
        if policy.unique and not self.app.conf.task_always_eager:
            if not is_resend:
                name = policy.get_claim_name(args, kwargs)
                return _unique.send_unique(self, publish, options, name)
            # `retry(headers=...)` replaces the headers, so `request.headers` is the fallback.
            if claim := parse_claim(headers) or parse_claim(self.request.headers):
                return _unique.send_unique(self, publish, options, claim.name, claim.token)
        return publish(**options)

    def delay_on_commit(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `delay`, through the outbox: the message is stored in the open transaction.

        The message is sent after the commit, and after the release of that transaction's locks. If
        the broker is unavailable or this process dies, a worker sends the message.
        """
        record_on_commit(self.app, self.name, partial(self.delay, *args, **kwargs), None)

    def apply_async_on_commit(self, *args: Any, using: str | None = None, **kwargs: Any) -> Any:
        """As `delay_on_commit`, with the arguments of `apply_async`.

        `using` is the alias that stores the message. By default, the alias of the open transaction.
        """
        record_on_commit(self.app, self.name, partial(self.apply_async, *args, **kwargs), using)
