"""The shop's settings, with the test database and shorter leases, timeouts and intervals."""

import os

os.environ["DATABASE_URL"] = os.environ["TEST_DATABASE_URL"]

from shop.config.settings import *  # noqa: F403
from shop.config.settings import CELERY_BEAT_SCHEDULE, DISTLOCK

DISTLOCK["LEASE"] = 3
for entry in CELERY_BEAT_SCHEDULE.values():
    entry["schedule"] = 0.5
CELERY_BROKER_TRANSPORT_OPTIONS = {"visibility_timeout": 0.1}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
# Without connection reuse, Celery opens two database connections per task.
CELERY_DB_REUSE_MAX = 10_000
