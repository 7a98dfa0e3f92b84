"""`@distributed_lock` on callables other than views."""

import asyncio
import inspect
from contextlib import contextmanager, suppress
from functools import wraps
from types import SimpleNamespace

import pytest
from django.db import connection

from distlock import LockBusy, LockLost, distributed_lock, list_locks, run_once
from tests.support.locks import hold_in_thread, is_held, revoke_lock
from tests.testapp.models import Item


def get_held_names():
    return sorted(lock.name for lock in list_locks())


@distributed_lock()
def run_with_default_name():
    return get_held_names()


def test_default_name_is_the_dotted_path():
    assert run_with_default_name() == [f"{__name__}.run_with_default_name"]
    assert get_held_names() == []


def test_missing_parentheses_raise_type_error():
    with pytest.raises(TypeError, match="parentheses"):
        distributed_lock(get_held_names)()


def test_template_resolves_positional_keyword_and_default_arguments():
    @distributed_lock("{year}-{month}")
    def create_report(year, month=1):
        return get_held_names()

    assert (
        create_report(2030)
        == create_report(2030, 1)
        == create_report(month=1, year=2030)
        == ["2030-1"]
    )


def test_template_supports_attributes_items_and_format_specs():
    @distributed_lock("{order.id:03}:{options[mode]}:{{literal}}%s")
    def ship_order(order, options):
        return get_held_names()

    assert ship_order(SimpleNamespace(id=7), {"mode": "air"}) == ["007:air:{literal}%s"]


def test_template_resolves_variadic_keyword_arguments():
    @distributed_lock("{region}")
    def sync_region(**options):
        return get_held_names()

    assert sync_region(region="eu") == ["eu"]


def test_argument_value_is_not_expanded_as_a_template():
    @distributed_lock("user:{name}")
    def greet_user(name, secret="hidden"):
        return get_held_names()

    assert greet_user("{secret}") == ["user:{secret}"]


@pytest.mark.parametrize("template", ["{order}", "{user.pk}"])
def test_none_template_field_raises_value_error(template):
    @distributed_lock(template)
    def pay_order(order, user):
        pytest.fail("The decorated function ran.")

    with pytest.raises(ValueError, match=template.strip("{}")):
        pay_order(None, SimpleNamespace(pk=None))


@pytest.mark.parametrize(
    ("arguments", "options", "expected_message"),
    [
        (["{ordre}"], {}, "ordre"),
        (["{order"], {}, "{order"),
        ([""], {}, "empty"),
        (["x"], {"lease": 0}, "lease"),
        (["x"], {"wiat": 1}, "wiat"),
    ],
)
def test_invalid_arguments_raise_at_decoration_time(arguments, options, expected_message):
    with pytest.raises((TypeError, ValueError), match=expected_message):
        distributed_lock(*arguments, **options)(lambda order: None)


def test_name_callable_may_return_one_or_several_names():
    @distributed_lock(lambda names: names)
    def lock_names(names):
        return get_held_names()

    assert lock_names("ab") == ["ab"]
    assert lock_names(["b", "a"]) == lock_names(names=("a", "b")) == ["a", "b"]


def test_name_callable_may_return_a_model_instance(db):
    @distributed_lock(lambda item: item)
    def restock_item(item):
        return get_held_names()

    item = Item.objects.create()
    assert restock_item(item) == [item.lock_name]


def test_limit_may_be_a_callable(in_thread):
    @distributed_lock("api", limit=lambda limit, depth: limit, wait=0)
    def call_api(limit, depth):
        return depth == 1 or in_thread(call_api, limit, depth - 1).result()

    assert call_api(2, 2)
    with pytest.raises(LockBusy):
        call_api(2, 3)


def test_template_resolves_self_and_cls():
    class Account:
        number = 7

        @distributed_lock("account:{self.number}")
        def close_account(self):
            return get_held_names()

        @classmethod
        @distributed_lock("bank:{cls.number}")
        def audit_accounts(cls):
            return get_held_names()

    assert (Account().close_account(), Account.audit_accounts()) == (["account:7"], ["bank:7"])


def test_wrapper_preserves_signature_name_and_docstring():
    def add_numbers(a, /, b=1, *, c=2):
        """Documented."""

    wrapped = distributed_lock("x")(add_numbers)
    assert inspect.signature(wrapped) == inspect.signature(add_numbers)
    assert (wrapped.__name__, wrapped.__doc__) == ("add_numbers", "Documented.")


def test_recursive_call_reenters_the_lock():
    @distributed_lock("x", wait=0)
    def compute_factorial(n):
        return n * compute_factorial(n - 1) if n else 1

    assert compute_factorial(4) == 24
    assert not is_held("x")


def test_lock_busy_propagates_for_a_non_http_request_argument():
    @distributed_lock("x", wait=0)
    def handle_request(request):
        pytest.fail("The decorated function ran.")

    with hold_in_thread("x"), pytest.raises(LockBusy):
        handle_request("not an HTTP request")


def test_revoked_lock_raises_lock_lost():
    with pytest.raises(LockLost):
        distributed_lock("x")(lambda: revoke_lock("x"))()


@pytest.mark.django_db(transaction=True)
def test_function_runs_in_a_transaction_only_with_atomic():
    assert not distributed_lock("x")(lambda: connection.in_atomic_block)()
    assert distributed_lock("x", atomic=True)(lambda: connection.in_atomic_block)()


@distributed_lock("x", wait=0)
def echo_value():
    received = yield is_held("x")
    yield received, is_held("x")
    return "end"


def test_generator_runs_under_the_lock():
    generator = echo_value()
    assert next(generator) is True
    assert generator.send("hello") == ("hello", True)
    with pytest.raises(StopIteration, match="end"):
        next(generator)
    assert not is_held("x")


@pytest.mark.parametrize("step_count", [0, 1])
def test_closing_a_generator_early_releases_the_lock(step_count):
    generator = echo_value()
    if step_count:
        next(generator)
    generator.close()
    assert not is_held("x")


def wrap_function(function):
    @wraps(function)
    def call_function():
        return function()

    return call_function


def enter_context(manager):
    with manager as value:
        return value


@pytest.mark.parametrize(
    ("decorate", "start_generator"), [(wrap_function, next), (contextmanager, enter_context)]
)
def test_wrapped_generator_never_runs_unlocked(decorate, start_generator):
    def yield_lock_state():
        yield is_held("x")

    # A `TypeError` is also acceptable, since the generator then never runs.
    with suppress(TypeError):
        assert start_generator(distributed_lock("x")(decorate(yield_lock_state))())


def test_locked_generator_supports_contextmanager():
    @contextmanager
    @distributed_lock("x")
    def hold_lock():
        yield

    with pytest.raises(ZeroDivisionError), hold_lock():
        assert is_held("x")
        raise ZeroDivisionError
    assert not is_held("x")


def test_coroutine_runs_under_the_lock():
    @distributed_lock("job:{number}")
    async def run_job(number):
        await asyncio.sleep(0)
        return is_held("job:1")

    assert inspect.iscoroutinefunction(run_job)
    assert asyncio.run(run_job(1))
    assert not is_held("job:1")


def test_async_generator_runs_under_the_lock():
    @distributed_lock("x")
    async def stream_lock_states():
        yield is_held("x")
        yield is_held("x")

    async def consume_stream():
        return [held async for held in stream_lock_states()]

    assert asyncio.run(consume_stream()) == [True, True]
    assert not is_held("x")


def test_child_task_does_not_inherit_the_parent_lock():
    @distributed_lock("x", wait=0)
    async def run_inner():
        return "re-entered"

    @distributed_lock("x")
    async def run_outer():
        return await run_inner(), *await asyncio.gather(run_inner(), return_exceptions=True)

    awaited, spawned = asyncio.run(run_outer())
    assert awaited == "re-entered"
    assert isinstance(spawned, LockBusy)


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("decorator", [distributed_lock, run_once])
def test_stop_iteration_propagates_unchanged(decorator):
    @decorator("job")
    def get_next(iterator):
        return next(iterator)

    with pytest.raises(StopIteration):
        get_next(iter([]))
    assert not is_held("job")
