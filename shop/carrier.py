"""A fake carrier API, which adds latency and commits independently of the caller."""

import time
from uuid import UUID

from django.db import transaction
from django.db.models import F

from shop.models import Parcel

LATENCY_SECONDS = 0.02


def book_parcel(*, reference: str, idempotency_key: UUID) -> str:
    """Book a parcel, at most once per `idempotency_key`, and return its tracking number."""
    with transaction.atomic(durable=True):
        parcel, _ = Parcel.objects.update_or_create(
            idempotency_key=idempotency_key,
            create_defaults={"reference": reference},
            defaults={"requests": F("requests") + 1},
        )
    time.sleep(LATENCY_SECONDS)
    return str(parcel)
