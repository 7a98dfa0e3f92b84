# Imported at Django startup, so that web processes publish tasks through this Celery app.
from shop.config.celery import app as celery_app

__all__ = ["celery_app"]
