"""Threads that purchase through `@batched` until terminated, and log each outcome."""

import itertools
import os
import secrets
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from django.db import close_old_connections, connections

from distlock import LockError, batched
from scripts.faults.purchases import IN_DOUBT, INVALID, REFUSED, SOLD, SOLD_OUT, THREAD_COUNT
from scripts.faults.site.models import Counter, Increment

IS_DISTRIBUTED = os.environ["CHAOS_DISTRIBUTED"] == "True"


class InvalidPurchaseError(Exception):
    pass


@batched("product:{pk}", lease=1, wait=2, distributed=IS_DISTRIBUTED)
def sell_batch(pk: int, purchases: list[str]) -> list[bool]:
    product = Counter.objects.get(pk=pk)
    time.sleep(0.005)  # widen the window for faults between the read and the write
    sold = purchases[: product.value]
    product.value -= len(sold)
    product.save()
    # `suffix` prevents the primary key constraint from masking a purchase that is applied twice.
    suffix = secrets.token_hex(4)
    Increment.objects.bulk_create(Increment(operation=f"{purchase}/{suffix}") for purchase in sold)
    if any(purchase.endswith("-99") for purchase in purchases):
        raise InvalidPurchaseError
    return [purchase in sold for purchase in purchases]


def buy_product(purchase: str) -> str:
    try:
        return SOLD if sell_batch(1, purchase) else SOLD_OUT
    except InvalidPurchaseError:
        return INVALID
    except LockError as error:
        return IN_DOUBT if error.after_commit else REFUSED
    except Exception:  # a database error, possibly raised by COMMIT
        close_old_connections()
        return IN_DOUBT


def buy_repeatedly(write_line: Callable[[str], object]) -> None:
    buyer_id = secrets.token_hex(6)
    for index in itertools.count():
        purchase = f"{buyer_id}-{index // 100}-{index % 100}"
        write_line(f"{purchase} {buy_product(purchase)}\n")


def install_breakpoints(directory: Path) -> None:
    """Suspend a leader before or after COMMIT, when the leader claims a file in `directory`."""
    wrapper_class = type(connections["default"])
    commit = wrapper_class._commit  # type: ignore[attr-defined]

    def stop_if_requested(position: str) -> None:
        with suppress(FileNotFoundError):
            (directory / position).rename(directory / f"stopped-{os.getpid()}")
            signal.raise_signal(signal.SIGSTOP)

    def commit_between_breakpoints(connection: object) -> None:
        stop_if_requested("before")
        commit(connection)
        stop_if_requested("after")

    wrapper_class._commit = commit_between_breakpoints  # type: ignore[attr-defined]


def main() -> None:
    install_breakpoints(Path(sys.argv[1]).parent)
    journal = os.open(sys.argv[1], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    for _ in range(THREAD_COUNT):
        threading.Thread(
            target=buy_repeatedly, args=[lambda line: os.write(journal, line.encode())]
        ).start()
    print("ready", flush=True)
