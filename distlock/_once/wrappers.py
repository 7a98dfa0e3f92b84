"""Wraps a sync or async function, method or view for exactly-once execution."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from django.http import HttpRequest

from distlock._async import run_in_thread
from distlock._db import commits
from distlock._patches import ninja
from distlock._requests import get_django_request
from distlock._runner import Call, DecoratedFunction, LockConfig, is_generator, wrap_function
from distlock._views import lock_names
from distlock._views.openapi import LOCK_STATUSES, OperationSchema, attach_schema
from distlock._views.responses import convert_error, set_rejected

from . import access, clients, idempotency
from .responses import RequestRun
from .runs import SingleRun
from .scopes import ScopeSource, parse_scope


async def _handle_request(
    call: Call, request: HttpRequest, create_run: Callable[[], Awaitable[SingleRun]]
) -> object:
    """Run or replay `call`. In a view, convert a lock error to a response."""

    async def create_response() -> object:
        function, result = call.decorated.function, await call.run_function()
        return ninja.convert_result(request, function, result, only_if_outermost=False)

    set_rejected(request, False)
    run = None
    with commits.track_commits() as request_commits:
        try:
            run = await create_run()
            return await run.run(create_response, call.wakeup_type)
        except Exception as error:
            if run and run.is_saved and getattr(error, "after_commit", False):
                raise  # an on_commit callback raised after the record's commit
            if (response := await convert_error(call, request, error, request_commits)) is None:
                raise
            return response


def wrap_run_once(function: Callable[..., Any], config: LockConfig, keep: float | None) -> object:
    async def handle_call(call: Call) -> object:
        create_lock = partial(call.create_lock, config.options)
        if not (request := call.request):
            lock, name = await call.evaluate(create_lock)
            return await SingleRun(lock, keep, name).run(call.run_function, call.wakeup_type)

        def create_run() -> SingleRun:
            (lock, name), _ = lock_names.evaluate_name(create_lock, request, call)
            return RequestRun(lock, keep, request, call.decorated.label, name)

        access.check_decorator_order(call, request)
        return await _handle_request(call, request, partial(call.evaluate, create_run))

    wrapper = wrap_function(_inspect_function(function, config), handle_call)
    return attach_schema(wrapper, OperationSchema(LOCK_STATUSES))


def wrap_idempotent(
    function: Callable[..., Any],
    config: LockConfig,
    keep: float | None,
    required: bool,
    scope: ScopeSource | None,
) -> object:
    decorated = _inspect_function(function, config)
    label, get_scope = decorated.label, None if scope is None else parse_scope(scope, decorated)

    async def handle_call(call: Call) -> object:
        if not (request := call.request):
            raise TypeError(f"{label} takes no request, so use @run_once, not @idempotent.")
        access.check_decorator_order(call, request)
        vars(get_django_request(request))["idempotency_key"] = None
        key, _ = idempotency.parse_key(request)
        if request.method in idempotency.SAFE_METHODS or not (key or required):
            return await call.run_function()
        if rejection := idempotency.reject_invalid_key(request, key):
            return rejection

        def create_run() -> SingleRun:
            if get_scope:
                get_parts = partial(get_scope, call)
                parts, _ = lock_names.evaluate_name(get_parts, request, call, is_scope=True)
                client = clients.identify_by_scope(request, parts)
            else:
                client = clients.identify_client(request)
            return idempotency.IdempotentRequest(request, client, config.options, keep, label)

        create_in_thread = partial(run_in_thread, call.wakeup_type, create_run)
        return await _handle_request(call, request, create_in_thread)

    return attach_schema(wrap_function(decorated, handle_call), idempotency.create_schema(required))


def _inspect_function(function: Callable[..., Any], config: LockConfig) -> DecoratedFunction:
    if is_generator(function):
        raise TypeError("A generator has no result to store. Return a list, or yield elsewhere.")
    return DecoratedFunction(function, config)
