"""Concurrent requests for one row, through two gunicorn processes."""

import json
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection
from uuid import uuid4

import pytest

from scripts.lib.child import Child
from scripts.lib.ports import HOST, find_free_port
from tests.testapp.models import Item, Specimen

pytestmark = [pytest.mark.django_db(transaction=True), pytest.mark.postgres]


@pytest.fixture(scope="module")
def send_request(django_db_setup):
    port = find_free_port()

    def send_request(method, path, data=None):
        with closing(HTTPConnection(HOST, port, timeout=60)) as connection:
            connection.request(
                method, path, json.dumps(data or {}), {"Content-Type": "application/json"}
            )
            return connection.getresponse().status

    command = [
        *(sys.executable, "-m", "gunicorn", "tests.rest_framework.wsgi", f"--bind={HOST}:{port}"),
        *("--workers=2", "--threads=4", "--preload", "--no-control-socket"),
    ]
    with Child(command, ready="Booting worker", stop_signal=signal.SIGKILL):
        yield send_request


@pytest.mark.parametrize("lookup", ["pk", "uuid", "slug"])
def test_concurrent_patch_action_and_delete_lose_no_update(send_request, lookup):
    specimen = Specimen.objects.create(uuid=uuid4(), slug="kettle")
    aliases = {"pk": f"0{specimen.pk}", "uuid": specimen.uuid.hex.upper(), "slug": "kettle"}
    updates = [
        ("PATCH", f"/{lookup}/{getattr(specimen, lookup)}/", {"add": 1}),
        ("POST", f"/{lookup}/{aliases[lookup]}/increment/"),
        ("POST", f"/pk/{specimen.pk}/increment/"),
    ]
    deletions = [("DELETE", updates[0][1])] * 3
    requests = [*updates * 6, *deletions, *updates]
    with ThreadPoolExecutor(8) as pool:
        statuses = list(pool.map(lambda request: send_request(*request), requests))
    assert set(statuses) <= {200, 204, 404}
    assert statuses.count(204) == 1
    assert Item.objects.get().stock == statuses.count(200) >= 10
    assert not Specimen.objects.exists()
