"""Serves the shop with simulated traffic, so that the shop and admin pages show activity."""

import random
import secrets
import threading
import time
from typing import NoReturn

from django.contrib.auth.models import User
from django.urls import reverse

from distlock import Lock, LockError
from scripts.sale import seed, site
from scripts.sale.customer import Customer, UnexpectedResponseError
from shop.models import Product

CUSTOMER_COUNT = 3
REPORT_THREAD_COUNT = 3

_stop_event = threading.Event()


def serve_shop(item_count: int, sync_workers: int | None) -> NoReturn:
    products = [seed.create_sale_product(item_count), *seed.create_other_products(stock=5)]
    passwords = {name: secrets.token_urlsafe(9) for name in ("admin", "alice", "bob")}
    users = [User.objects.create_superuser("admin", password=passwords["admin"])]
    users += [User.objects.create_user(name, password=passwords[name]) for name in ("alice", "bob")]
    seed.fund_wallets(users)

    beat = site.create_celery_process("beat")
    beat.command.append(f"--schedule={beat.directory / 'schedule'}")
    with beat, site.run_site(sync_workers=sync_workers) as shop:
        for session_key in seed.create_sessions(CUSTOMER_COUNT):
            arguments = (Customer(shop.port, session_key), products)
            threading.Thread(target=_simulate_customer, args=arguments, daemon=True).start()
        for _ in range(REPORT_THREAD_COUNT):
            threading.Thread(target=_simulate_reports, daemon=True).start()

        print(f"\n  Shop   {shop.url}/")
        print(f"  Admin  {shop.url}{reverse('admin:index')}")
        print(f"  Locks  {shop.url}{reverse('admin:distlock_lock_changelist')}\n")
        for name, password in passwords.items():
            print(f"  Sign in as {name:<5} with {password}")
        print("\nCtrl-C stops everything.", flush=True)
        try:
            shop.web.process.wait()
        finally:
            _stop_event.set()
            beat.kill()
        raise SystemExit(f"gunicorn has stopped:\n{shop.web.read_output()[-2000:]}")


def _simulate_customer(customer: Customer, products: list[Product]) -> None:
    """Buy, pay for and refund `products` as `customer` in a loop. Refunds restore the stock."""
    while not _stop_event.is_set():
        try:
            product = random.choice(products)
            product.refresh_from_db()  # the price may have been changed in the admin
            order_id = customer.buy_product(product)
            for view_name in ("pay", "refund"):
                time.sleep(random.uniform(2, 5))
                if order_id:
                    customer.post_form(view_name, order_id)
        except (UnexpectedResponseError, OSError, Product.DoesNotExist) as error:
            _print_error(f"A simulated customer's request failed: {error}")


def _simulate_reports() -> None:
    """Repeatedly hold a lock for 5 to 10 s: the shop's holds are too brief to see in the admin."""
    while not _stop_event.is_set():
        try:
            with Lock("demo.sales-report", wait=None, using=None):
                time.sleep(random.uniform(5, 10))
        except LockError as error:
            _print_error(f"A simulated report failed: {error}")


def _print_error(message: str) -> None:
    if not _stop_event.wait(5):
        print(message, flush=True)
