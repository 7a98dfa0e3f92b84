from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from django.core.cache import cache

from distlock import list_locks
from scripts.lib.waiting import wait_until
from tests.deployments.webservers import EARLY_MONKEY_PATCH, GEVENT, Gunicorn, Uvicorn, Uwsgi
from tests.testapp.models import Item

SYNC_AND_ASYNC = ["/add", "/aadd"]

# Django cannot run async views on gevent, whose greenlets share one thread's event loop.
SERVERS = {
    "sync": (Gunicorn, SYNC_AND_ASYNC),
    "gthread": (partial(Gunicorn, "--threads=4"), SYNC_AND_ASYNC),
    "gevent": (partial(Gunicorn, *GEVENT), ["/add"]),
    "preload": (partial(Gunicorn, "--preload", "--threads=4"), SYNC_AND_ASYNC),
    "gevent-preload": (partial(Gunicorn, "--preload", *GEVENT), ["/add"]),
    "gevent-preload-patched": (
        partial(Gunicorn, "--preload", *GEVENT, *EARLY_MONKEY_PATCH),
        ["/add"],
    ),
    "uvicorn": (Uvicorn, SYNC_AND_ASYNC),
    "uwsgi-preload": (Uwsgi, SYNC_AND_ASYNC),
    "uwsgi-preload-threads": (partial(Uwsgi, "--threads=4"), SYNC_AND_ASYNC),
}


@pytest.mark.parametrize("kind", SERVERS)
def test_workers_exclude_each_other(kind):
    create_server, paths = SERVERS[kind]
    responses = []
    with create_server() as server, ThreadPoolExecutor(8) as clients:

        def have_both_workers_served():
            responses.extend(clients.map(server.send_request, paths * 16))
            assert {status for status, _ in responses} == {200}, server.read_output()
            pids = [pid for _, pid in responses]
            return sum(pids.count(pid) >= 10 for pid in set(pids)) == 2

        wait_until(have_both_workers_served, 60)
        assert cache.get("count") == len(responses)

        if "preload" in kind:
            assert server.send_request("/master")[0] == 409
            [lock] = list_locks("master")
            assert [holder.pid for holder in lock.holders] == [server.pid]
        assert "Traceback" not in server.read_output()


@pytest.mark.parametrize("master", [True, False])
def test_uwsgi_forks_workers_while_background_thread_holds_gil(monkeypatch, master):
    """This fails if uWSGI drops the function or the option that `enable_fork_hooks` uses."""
    monkeypatch.setenv("OCCUPY_GIL_DURING_FORK", "1")
    with Uwsgi("--processes=6", master=master) as server:
        server.wait_for_output(r"(?s)(worker ready.*){6}", 20)
        assert server.send_request("/add")[0] == 200


def test_uwsgi_mule_starts_after_master_acquires_lock():
    with Uwsgi("--mule", "--hook-as-mule=print:mule ready") as server:
        server.wait_for_output("mule ready", 10)
        assert server.send_request("/master")[0] == 409


@pytest.mark.slow
def test_event_loop_per_request_opens_no_new_connections(lock_redis):
    def send_requests(request_count):
        assert {server.send_request("/nothing")[0] for _ in range(request_count)} == {200}
        return lock_redis.info("stats")["total_connections_received"]

    with Gunicorn(workers=1) as server:
        initial_count = send_requests(10)
        # A connection that times out on a busy machine is replaced.
        assert send_requests(1000) - initial_count <= 5


@pytest.mark.django_db(transaction=True)
@pytest.mark.slow
def test_gevent_holder_that_never_yields_fails_before_commit():
    modes = ["spin", "spin-after-saving"]
    with Gunicorn(*GEVENT, workers=1) as server:
        for mode in modes:
            item = Item.objects.create()
            status, _ = server.send_request(f"/hold/{item.pk}/{mode}")
            item.refresh_from_db()
            assert (status, item.stock) == (503, 0)

        assert server.send_request(f"/hold/{item.pk}/sleep")[0] == 200
        item.refresh_from_db()
        assert item.stock == 1


@pytest.mark.django_db(transaction=True)
def test_concurrent_posts_with_one_idempotency_key_create_one_order_per_user():
    def post_order(user):
        return server.send_request("/order", "POST", {"Idempotency-Key": "k", "User": user})

    with Gunicorn("--threads=25") as server, ThreadPoolExecutor(50) as clients:
        [(status, body)] = set(clients.map(post_order, ["alice"] * 50))
        assert (status, body) == (201, b"order %d" % Item.objects.get().pk)
        assert post_order("bob") == (201, b"order %d" % Item.objects.latest("pk").pk) != (201, body)
