"""Creates products, and authenticated customers with funded wallets."""

from decimal import Decimal

from django.contrib.auth.models import User
from django.db import transaction
from django.test import Client

from shop.models import LedgerEntry, Product, Wallet

OTHER_PRODUCTS = [
    ("Key cabinet", "48.00", "Oiled oak, with twenty numbered hooks and a door that shuts."),
    ("Cable lock", "19.50", "Two metres of braided steel, enough for a bicycle and a friend's."),
    ("Strongbox", "129.00", "Keeps papers dry, flat and out of reach."),
    ("Door bolt", "12.25", "Cast iron. Either open or shut, and never both."),
    ("Leather key fob", "8.00", "Stitched along the edge, and hard to lose."),
]


def create_sale_product(stock: int) -> Product:
    description = "A numbered run in solid brass. When they are gone, they are gone."
    return Product.objects.create(
        name="Brass padlock", description=description, price=Decimal("24.90"), stock=stock
    )


def create_other_products(stock: int) -> list[Product]:
    return Product.objects.bulk_create(
        Product(name=name, description=description, price=Decimal(price), stock=stock)
        for name, price, description in OTHER_PRODUCTS
    )


@transaction.atomic
def fund_wallets(users: list[User], amount: Decimal = Decimal(500)) -> None:
    wallets = Wallet.objects.bulk_create(Wallet(customer=user, balance=amount) for user in users)
    LedgerEntry.objects.bulk_create(
        LedgerEntry(wallet=wallet, amount=amount, memo="Opening balance") for wallet in wallets
    )


@transaction.atomic
def create_sessions(count: int) -> list[str]:
    """Create `count` customers (buyer0 onwards, no password), and return their session keys."""
    users = User.objects.bulk_create(User(username=f"buyer{n}", password="!") for n in range(count))
    fund_wallets(users)
    keys = []
    for user in users:
        client = Client()
        client.force_login(user)
        keys.append(client.cookies["sessionid"].value)
    return keys
