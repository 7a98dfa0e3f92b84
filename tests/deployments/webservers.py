import signal
import socket
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

from scripts.lib.child import Child
from scripts.lib.ports import HOST, find_free_port
from scripts.lib.waiting import wait_until

GEVENT = ["--worker-class=gevent"]
EARLY_MONKEY_PATCH = ["--config=python:tests.deployments.gevent_config"]


class WebServer(Child):
    def start(self):
        super().start()
        wait_until(self._is_listening)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def send_request(self, path, method="GET", headers=None):
        with closing(HTTPConnection(HOST, self.port, timeout=60)) as connection:
            connection.request(method, path, headers=headers or {})
            response = connection.getresponse()
            return response.status, response.read()


class Gunicorn(WebServer):
    def __init__(self, *options, workers=2):
        self.port = find_free_port()
        super().__init__(
            [
                *(sys.executable, "-m", "gunicorn", "tests.deployments.website:wsgi"),
                *(f"--bind={HOST}:{self.port}", f"--workers={workers}", "--timeout=90"),
                *("--no-control-socket", *options),
            ],
            ready="Booting worker",
            env={"LOCK_BEFORE_FORK": "1"} if "--preload" in options else {},
            stop_signal=signal.SIGKILL,
        )


class Uwsgi(WebServer):
    """uWSGI loads the site in its master process, and forks workers from C."""

    def __init__(self, *options, master=True):
        self.port = find_free_port()
        super().__init__(
            [
                Path(sys.executable).with_name("uwsgi"),
                *(f"--http-socket={HOST}:{self.port}", "--module=tests.deployments.website:wsgi"),
                *["--master"] * master,
                *("--processes=2", "--need-app", "--disable-logging", *options),
                "--hook-accepting=print:worker ready",
            ],
            ready="spawned uWSGI worker 2",
            env={"LOCK_BEFORE_FORK": "1"},
            stop_signal=signal.SIGKILL,
        )


class Uvicorn(WebServer):
    def __init__(self):
        self.port = find_free_port()
        super().__init__(
            [
                *(sys.executable, "-m", "uvicorn", "tests.deployments.website:asgi"),
                *(f"--host={HOST}", f"--port={self.port}", "--workers=2", "--lifespan=off"),
            ],
            ready="(?s)Started server process.*Started server process",
            stop_signal=signal.SIGKILL,
        )
