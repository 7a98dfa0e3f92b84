"""Times the Activity pages with a full week of data. Run by path with `scripts/test -n0 -s`."""

from time import perf_counter, process_time

from tests.activity.records import fill_all_intervals
from tests.admin.pages import get_links
from tests.admin.test_activity import ACTIVITY


def test_measure_activity_pages(admin_client, lock_redis):
    fill_all_intervals(lock_redis, names=100_000)
    size = sum(lock_redis.memory_usage(key, samples=0) for key in lock_redis.keys("*"))
    print(f"\n{size / 1e6:.1f} MB in Redis")
    urls = [f"{ACTIVITY}?period={period}" for period in ("hour", "day", "week")]
    urls.append(
        next(url for url in get_links(admin_client.get(urls[-1])).values() if "pattern" in url)
    )
    for url in urls * 2:
        started, cpu = perf_counter(), process_time()
        assert admin_client.get(url).status_code == 200
        print(f"{perf_counter() - started:.2f} s, {process_time() - cpu:.2f} s of CPU: {url}")
