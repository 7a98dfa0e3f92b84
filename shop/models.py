from decimal import Decimal
from uuid import uuid4

from django.conf import settings
from django.core.validators import MinValueValidator
from django.db import models
from django.urls import reverse
from django.utils import timezone

from distlock.models import LockableMixin
from shop.errors import RequestRejectedError


class Product(LockableMixin, models.Model):
    name = models.CharField(max_length=100)
    description = models.TextField(blank=True)
    price = models.DecimalField(max_digits=8, decimal_places=2, validators=[MinValueValidator(0)])
    stock = models.PositiveIntegerField(default=0)

    def __str__(self) -> str:
        return self.name

    def get_absolute_url(self) -> str:
        return reverse("shop:product", args=[self.pk])


class Line(models.Model):
    """The abstract base of cart and order lines: a `quantity` of one `product`."""

    product = models.ForeignKey(Product, models.PROTECT, related_name="%(class)ss")
    quantity = models.PositiveIntegerField()

    class Meta:
        abstract = True

    def __str__(self) -> str:
        return f"{self.quantity} \N{MULTIPLICATION SIGN} {self.product}"


class CartLine(Line):
    customer = models.ForeignKey(settings.AUTH_USER_MODEL, models.CASCADE, related_name="+")

    class Meta:
        constraints = [
            models.UniqueConstraint(fields=["customer", "product"], name="shop_one_cart_line")
        ]

    @property
    def total(self) -> Decimal:
        return self.product.price * self.quantity


class Order(LockableMixin, models.Model):
    class Status(models.TextChoices):
        RESERVED = "reserved"
        PAID = "paid"
        SHIPPING = "shipping"
        FULFILLED = "fulfilled"
        LAPSED = "lapsed"
        CANCELLED = "cancelled"
        REFUNDED = "refunded"

    AWAITING_FULFILMENT = (Status.PAID, Status.SHIPPING)
    # The statuses in which an order's quantities are deducted from `Product.stock`.
    LIVE = (Status.RESERVED, *AWAITING_FULFILMENT, Status.FULFILLED)

    customer = models.ForeignKey(settings.AUTH_USER_MODEL, models.PROTECT, related_name="+")
    key = models.UUIDField(help_text="From the customer's form: sent again, it finds this order.")
    status = models.CharField(max_length=10, choices=Status, default=Status.RESERVED)
    total = models.DecimalField(max_digits=14, decimal_places=2)
    placed_at = models.DateTimeField(default=timezone.now)
    expires_at = models.DateTimeField()
    shipping_key = models.UUIDField(
        default=uuid4, help_text="For the carrier: sent again, it finds the same parcel."
    )
    tracking_number = models.CharField(max_length=40, blank=True)

    class Meta:
        constraints = [models.UniqueConstraint(fields=["customer", "key"], name="shop_one_order")]
        indexes = [models.Index(fields=["status", "expires_at"])]

    def __str__(self) -> str:
        return f"Order {self.pk}"

    def get_absolute_url(self) -> str:
        return reverse("shop:order", args=[self.pk])

    @property
    def is_overdue(self) -> bool:
        return self.status == self.Status.RESERVED and self.expires_at <= timezone.now()

    @property
    def is_refundable(self) -> bool:
        return self.status in (self.Status.PAID, self.Status.FULFILLED)


class OrderLine(Line):
    """An immutable line of an order, read without a lock to determine which products to lock."""

    order = models.ForeignKey(Order, models.CASCADE, related_name="lines")
    total = models.DecimalField(max_digits=14, decimal_places=2)


class Wallet(LockableMixin, models.Model):
    customer = models.OneToOneField(
        settings.AUTH_USER_MODEL, models.PROTECT, primary_key=True, related_name="+"
    )
    balance = models.DecimalField(max_digits=14, decimal_places=2, default=Decimal("0.00"))

    def __str__(self) -> str:
        return f"Wallet of {self.customer}"

    def post_entry(self, amount: Decimal, memo: str) -> None:
        """Add `amount` to `balance` and create a ledger entry. Requires this wallet's lock."""
        if self.balance + amount < 0:
            raise RequestRejectedError(
                f"That takes ${-amount:,.2f}, and your wallet has ${self.balance:,.2f}."
            )
        self.balance += amount
        self.save()
        self.entries.create(amount=amount, memo=memo)


class LedgerEntry(models.Model):
    """One change to a wallet. The `amount` values of a wallet's entries sum to its `balance`."""

    wallet = models.ForeignKey(Wallet, models.PROTECT, related_name="entries")
    amount = models.DecimalField(max_digits=14, decimal_places=2)
    memo = models.CharField(max_length=200)
    posted_at = models.DateTimeField(default=timezone.now)

    class Meta:
        verbose_name_plural = "ledger entries"

    def __str__(self) -> str:
        return f"{self.memo}: {self.amount:+}"


class Parcel(models.Model):
    """A booking record of the fake carrier, in place of a real carrier's own database."""

    idempotency_key = models.UUIDField(unique=True)
    reference = models.CharField(max_length=40)
    requests = models.PositiveIntegerField(default=1)

    def __str__(self) -> str:
        return f"PX{self.pk:08}"
