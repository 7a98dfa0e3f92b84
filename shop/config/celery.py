import os
from typing import Any

from celery import Celery
from celery.signals import task_prerun
from django.db import close_old_connections

os.environ.setdefault("DJANGO_SETTINGS_MODULE", "shop.config.settings")

app = Celery("shop")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.autodiscover_tasks()


@task_prerun.connect
def close_stale_connections(task: Any, **kwargs: Any) -> None:
    """Close expired or broken database connections, as Django does before each request."""
    if task.app is app and not task.request.is_eager:
        close_old_connections()
