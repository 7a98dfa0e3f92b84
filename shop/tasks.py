import logging

from django.db import OperationalError
from django.utils import timezone

from distlock import LockBusy, LockError
from distlock.celery import LockedTask
from shop import orders
from shop.config import celery_app
from shop.models import Order

logger = logging.getLogger(__name__)


@celery_app.task(
    base=LockedTask,
    lock="shop.order:{order_id}",
    lock_unique="until_finished",
    # The task is idempotent, so redeliver its message if the worker crashes.
    acks_late=True,
    reject_on_worker_lost=True,
    autoretry_for=(LockError, OperationalError),
    retry_backoff=True,
    max_retries=None,  # a paid order must be fulfilled
)
def fulfil(order_id: int) -> None:
    orders.fulfil_order(order_id)


# Skip overlapping runs. The lock only avoids duplicate work, so `using=None` disables fencing.
@celery_app.task(base=LockedTask, lock_on_busy="skip", lock_options={"using": None})
def lapse_unpaid() -> None:
    overdue = Order.objects.filter(status=Order.Status.RESERVED, expires_at__lte=timezone.now())
    for order in overdue:
        try:
            orders.expire_order(order)
        except LockBusy as error:
            logger.warning("Skipped order %s until the next sweep: %s", order.pk, error)
