"""Wallet top-ups and transfers. Each is idempotent for a given `key` and values."""

from decimal import Decimal
from uuid import UUID

from django.contrib.auth.models import User

from shop.errors import RequestRejectedError
from shop.models import Wallet
from shop.once import submit_once_per_values


def get_wallet(customer: User) -> Wallet:
    return Wallet.objects.get_or_create(customer=customer)[0]


def top_up_wallet(customer: User, amount: Decimal, key: UUID) -> None:
    with get_wallet(customer).locked() as wallet:
        _post_entries_once(key, wallet, amount, "Top-up")


def transfer_funds(sender: User, recipient: User, amount: Decimal, key: UUID) -> None:
    if sender == recipient:
        raise RequestRejectedError("You cannot send money to yourself.")
    # Lock both wallets together: acquired separately, two opposite transfers could deadlock.
    with Wallet.get_many_locked([get_wallet(sender).pk, get_wallet(recipient).pk]) as wallets:
        _post_entries_once(
            key, wallets[sender.pk], -amount, f"Sent to {recipient}", target=wallets[recipient.pk]
        )


def _post_entries_once(
    key: UUID, wallet: Wallet, amount: Decimal, memo: str, target: Wallet | None = None
) -> None:
    def post_entries() -> None:
        wallet.post_entry(amount, memo)
        if target:
            target.post_entry(-amount, f"Received from {wallet.customer}")

    submit_once_per_values(wallet.customer, key, post_entries, values=(amount, memo))
