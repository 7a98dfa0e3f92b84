"""Records runs in Redis, where every process can read them."""

import os
import time
from functools import cache

from django.conf import settings
from redis import Redis


@cache
def get_report_client():
    return Redis.from_url(f"{settings.REDIS_URL}/3", socket_timeout=60)


def record_run(key, is_gated=False, duration=0):
    client = get_report_client()
    client.rpush(f"{key}:concurrency", client.incr(f"{key}:running"))
    run_number = client.rpush(f"{key}:pids", os.getpid())
    if is_gated:
        client.blpop([f"{key}:gate"], 30)
    time.sleep(duration)
    client.decr(f"{key}:running")
    return run_number
