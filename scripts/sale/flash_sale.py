"""Runs a flash sale with concurrent buyers and limited stock, and audits the result."""

import math
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass

from tqdm import tqdm

from scripts.lib.waiting import wait_until
from scripts.sale import audit, seed, site
from scripts.sale.audit import AuditCheck
from scripts.sale.customer import Customer, UnexpectedResponseError
from shop.config import celery_app
from shop.models import Product

CONCURRENCY = site.WEB_PROCESSES * site.THREADS
DELIVERIES_PER_ORDER = 2


@dataclass(frozen=True)
class PurchaseResult:
    order_id: int | None
    seconds: float


def run_sale(buyer_count: int, item_count: int, sync_workers: int | None) -> bool:
    """Run the sale, print the audit, and return whether the audit passed."""
    product = seed.create_sale_product(item_count)
    session_keys = seed.create_sessions(buyer_count)
    workers = f"{sync_workers} sync" if sync_workers else f"{site.WEB_PROCESSES} threaded"
    with site.run_site(sync_workers=sync_workers) as shop:
        print(
            f"{buyer_count:,} buyers, {CONCURRENCY} at a time, want {item_count:,} items from "
            f"{workers} gunicorn processes. {len(shop.workers)} Celery workers get "
            "every fulfilment twice.",
            flush=True,
        )
        purchases, errors = _run_customers(
            [Customer(shop.port, key) for key in session_keys], product
        )
        delivery_count = DELIVERIES_PER_ORDER * sum(
            purchase.order_id is not None for purchase in purchases
        )
        _wait_for_task_runs(shop, delivery_count)
        checks = [
            *audit.run_checks(product, buyer_count, item_count),
            AuditCheck("Fulfilment messages handled", _count_task_runs(shop), delivery_count),
            AuditCheck("Failed requests", len(errors), 0),
        ]
        passed = all(check.is_satisfied for check in checks)
        if not passed:
            logs = [child.read_output()[-2000:] for child in (shop.web, *shop.workers)]
            print(*logs, *errors[:5], sep="\n", file=sys.stderr)
    _print_report(checks, purchases)
    print("\nThe audit passed." if passed else "\nThe audit FAILED.")
    return passed


def _buy_and_pay(customer: Customer, product: Product) -> PurchaseResult:
    start_time = time.perf_counter()
    order_id = customer.buy_product(product)
    seconds = time.perf_counter() - start_time
    if order_id is not None:
        customer.post_form("pay", order_id)
        # Simulate a broker redelivery with send_task(), because delay() would drop the duplicate.
        celery_app.send_task("shop.tasks.fulfil", [order_id])
    return PurchaseResult(order_id, seconds)


def _run_customers(
    customers: list[Customer], product: Product
) -> tuple[list[PurchaseResult], list[Exception]]:
    purchases: list[PurchaseResult] = []
    errors: list[Exception] = []
    pool = ThreadPoolExecutor(CONCURRENCY)
    try:
        futures = [pool.submit(_buy_and_pay, customer, product) for customer in customers]
        for future in tqdm(as_completed(futures), "Buyers", len(futures), unit="", ncols=80):
            try:
                purchases.append(future.result())
            except (UnexpectedResponseError, OSError) as error:
                errors.append(error)
    finally:
        # On KeyboardInterrupt, cancel the purchases that have not started.
        pool.shutdown(cancel_futures=True)
    return purchases, errors


def _count_task_runs(shop: site.Site) -> int:
    logs = "".join(worker.read_output() for worker in shop.workers)
    return len(re.findall(r"shop\.tasks\.fulfil\[\S+\] succeeded", logs))


def _wait_for_task_runs(shop: site.Site, expected_count: int) -> None:
    # Ignore the timeout: the audit reports the missing runs.
    with suppress(TimeoutError):
        wait_until(
            lambda: _count_task_runs(shop) >= expected_count, timeout=60 + expected_count / 10
        )


def _print_report(checks: list[AuditCheck], purchases: list[PurchaseResult]) -> None:
    print()
    for check in checks:
        status = "ok" if check.is_satisfied else f"WRONG, expected {check.expected:,}"
        print(f"  {check.label:<28}{check.value:>7,}  {status}")
    print()
    if rate := audit.compute_sales_rate():
        print(f"  {'Sales per second':<28}{rate:>7.0f}")
    for label, latencies in {
        "Answer to a sale": sorted(purchase.seconds for purchase in purchases if purchase.order_id),
        'Answer of "sold out"': sorted(
            purchase.seconds for purchase in purchases if not purchase.order_id
        ),
    }.items():
        if latencies:
            p50, p99 = (
                1000 * latencies[math.ceil(len(latencies) * quantile) - 1]
                for quantile in (0.5, 0.99)
            )
            print(f"  {label:<28}p50 {p50:.0f} ms, p99 {p99:.0f} ms")
