"""Static type assertions for the public API. This file is checked by mypy and never executed.

Strict mypy reports unused ignores, so each `type: ignore` asserts that its line is a type error.
"""

from datetime import timedelta
from typing import Any, assert_type

from distlock import Hold, Lock, LockInfo, batched, distributed_lock, list_locks
from distlock.cache import aget_or_set, get_or_set
from shop.models import Product


@distributed_lock("sum:{left}", wait=timedelta(seconds=1))
def add_numbers(left: int, right: int = 1) -> int:
    return left + right


@distributed_lock(lambda text: text, limit=5)
async def echo_text(text: str = "") -> str:
    return text


@batched("count:{pk}")
def count_letters(pk: int, words: list[str]) -> list[int | ValueError]:
    return [len(word) or ValueError() for word in words]


def check_lock_types(product: Product) -> None:
    with Lock("a", product, wait=None) as hold:
        assert_type(hold.fence, int)
    assert_type(Lock("a").try_acquire(), Hold | None)
    assert_type(list_locks(), list[LockInfo])
    Lock("a", timeout=1)  # type: ignore[call-arg]
    Lock(7)  # type: ignore[arg-type]


async def check_decorator_signatures() -> None:
    assert_type(add_numbers(1), int)
    assert_type(await echo_text("a"), str)
    assert_type(count_letters(1, "a"), int)
    assert_type(await count_letters.acall(1, "a"), int)
    add_numbers("1")  # type: ignore[arg-type]


def check_model_types(product: Product) -> None:
    with product.locked() as locked_product, Product.get_locked(1) as loaded_product:
        assert_type((locked_product, loaded_product), tuple[Product, Product])
    with Product.get_many_locked([1]) as products:
        assert_type(products, dict[Any, Product])


async def check_cache_types() -> None:
    assert_type(get_or_set("count", Product.objects.count), int)
    assert_type(await aget_or_set("text", echo_text), str)
