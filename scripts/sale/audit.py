"""Compares the database's state after a sale with the expected values."""

from collections import defaultdict
from dataclasses import dataclass
from decimal import Decimal

from django.db.models import Count, Max, Min, Sum

from shop.models import LedgerEntry, Order, OrderLine, Parcel, Product, Wallet


@dataclass(frozen=True)
class AuditCheck:
    label: str
    value: int
    expected: int

    @property
    def is_satisfied(self) -> bool:
        return self.value == self.expected


def run_checks(product: Product, buyer_count: int, item_count: int) -> list[AuditCheck]:
    expected_sales = min(buyer_count, item_count)
    product.refresh_from_db()
    fulfilled_count = Order.objects.filter(status=Order.Status.FULFILLED).count()
    # Count carrier requests, not parcels: the idempotency key would mask overlapping runs.
    bookings = Parcel.objects.values("reference").annotate(request_count=Sum("requests"))
    return [
        AuditCheck("Sold", count_sold_units(product), expected_sales),
        AuditCheck("Left", product.stock, item_count - expected_sales),
        AuditCheck("Orders fulfilled", fulfilled_count, expected_sales),
        AuditCheck("Orders fulfilled twice", bookings.filter(request_count__gt=1).count(), 0),
        AuditCheck("Wallets off their ledger", len(find_unbalanced_wallets()), 0),
    ]


def count_sold_units(product: Product) -> int:
    lines = OrderLine.objects.filter(product=product, order__status__in=Order.LIVE)
    return int(lines.aggregate(units=Sum("quantity", default=0))["units"])


def find_unbalanced_wallets() -> list[Wallet]:
    # Sum in Python, because SQLite sums decimals as floats.
    totals: defaultdict[int, Decimal] = defaultdict(Decimal)
    for wallet, amount in LedgerEntry.objects.values_list("wallet", "amount"):
        totals[wallet] += amount
    return [wallet for wallet in Wallet.objects.all() if wallet.balance != totals[wallet.pk]]


def compute_sales_rate() -> float | None:
    """Return sales per second between the first and last orders, or `None` for under two orders."""
    span = Order.objects.aggregate(count=Count("pk"), first=Min("placed_at"), last=Max("placed_at"))
    if span["count"] < 2:
        return None
    return float((span["count"] - 1) / (span["last"] - span["first"]).total_seconds())
