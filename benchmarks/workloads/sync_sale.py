"""Measures a sale from single-threaded processes, with and without HTTP."""

import math
import selectors
import socket
from time import monotonic
from typing import cast

from django.http import HttpRequest

from scripts.lib.ports import HOST

from ..definitions import RedisEndpoint, Sample
from ..processes import ForkedProcess, context
from ..store.server import SYNC_PROCESS_COUNT, SyncServer, warm_up_view
from ..store.views import ViewFactory
from .sale import REQUEST, reset_store, summarize_sale

BUYER_COUNT = 64
WARM_UP_SALES = 5 * SYNC_PROCESS_COUNT


def measure_sync_sale(view_factory: ViewFactory, endpoint: RedisEndpoint, seconds: float) -> Sample:
    """Measure a sale on gunicorn's sync workers, which close the connection after each response.

    The client uses raw sockets, because asyncio streams would use as much CPU as the server.
    """
    reset_store()
    server = SyncServer(view_factory, endpoint, 2 * BUYER_COUNT)
    server.start()
    requests: list[list[float]] = []
    errors: list[str] = []
    selector, start = selectors.DefaultSelector(), math.inf

    def send_request() -> None:
        requests.append(request := [monotonic(), math.inf])
        client = socket.socket()
        client.connect((HOST, server.port))
        client.sendall(REQUEST)
        selector.register(client, selectors.EVENT_READ, request)

    for _ in range(BUYER_COUNT):
        send_request()
    while monotonic() < start + seconds:
        for key, _ in selector.select(0.1):
            with cast("socket.socket", key.fileobj) as client:
                selector.unregister(client)
                response = client.recv(4096)
            if response.startswith(b"HTTP/1.1 200"):
                key.data[1] = monotonic()
            else:
                errors.append(response.partition(b"\r\n")[0].decode())
            send_request()
        if start == math.inf and len(requests) >= BUYER_COUNT + WARM_UP_SALES:
            start = monotonic()
    return summarize_sale(start, seconds, requests, errors)


def measure_process_sale(
    view_factory: ViewFactory, endpoint: RedisEndpoint, seconds: float
) -> Sample:
    reset_store()
    start, warmed_up = context.RawValue("d", math.inf), context.Semaphore(0)
    mutex, barrier = context.Lock(), context.Barrier(SYNC_PROCESS_COUNT)

    def sell_repeatedly() -> tuple[list[list[float]], list[str]]:
        view, request = view_factory(endpoint), HttpRequest()
        warm_up_view(view, mutex)
        barrier.wait()
        requests: list[list[float]] = []
        errors: list[str] = []
        while (started_at := monotonic()) < start.value + seconds:
            if (status := view(request, 1).status_code) != 200:
                errors.append(f"status {status}")
            requests.append([started_at, monotonic() if status == 200 else math.inf])
            if len(requests) == WARM_UP_SALES // SYNC_PROCESS_COUNT:
                warmed_up.release()
        return requests, errors

    processes = [ForkedProcess(sell_repeatedly) for _ in range(SYNC_PROCESS_COUNT)]
    for _ in processes:
        warmed_up.acquire()
    start.value = monotonic()
    results = [process.get_result() for process in processes]
    requests = [request for requests, _ in results for request in requests]
    errors = [error for _, errors in results for error in errors]
    return summarize_sale(start.value, seconds, requests, errors)
