"""Times the change list for the benchmarks page. Not collected: run by path with `pytest -s`."""

from statistics import median
from time import perf_counter, process_time

import pytest

from tests.admin.pages import LIST, get_text

RUN_COUNT = 7


@pytest.mark.django_db
@pytest.mark.timeout(600)
def test_measure_change_list(admin_client, lock_redis, acquire_lock):
    def read_clocks():
        cpu = lock_redis.info("cpu")
        return perf_counter(), process_time(), cpu["used_cpu_sys"] + cpu["used_cpu_user"]

    acquire_lock("model", lease=3600)
    copy = lock_redis.dump("distlock:lock:model")
    renewed = acquire_lock("renewed", lease=5)  # listing must not delay the renewals of this lease

    for count in (1_000, 10_000, 100_000):
        with lock_redis.pipeline(transaction=False) as pipeline:
            for i in range(len(lock_redis.keys("*:lock:*")), count):
                pipeline.restore(f"distlock:lock:shop.order:{i}", 3_600_000, copy)
            pipeline.execute()
        assert f" {count} locks" in get_text(admin_client.get(LIST))
        runs = []
        for _ in range(RUN_COUNT):
            before = read_clocks()
            admin_client.get(LIST)
            runs.append(
                [1000 * (end - start) for start, end in zip(before, read_clocks(), strict=True)]
            )
        wall, django, redis = map(median, zip(*runs, strict=True))
        print(
            f"\n{count:,} locks: {wall:.0f} ms; CPU: Django {django:.0f} ms, Redis {redis:.0f} ms"
        )
        renewed.check()
