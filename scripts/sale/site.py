"""Creates the shop's gunicorn and Celery processes."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from scripts.lib.child import Child
from scripts.lib.ports import HOST, find_free_port

WEB_PROCESSES = 4
THREADS = 8


@dataclass(frozen=True)
class Site:
    port: int
    web: Child
    workers: list[Child]

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


def create_celery_process(*arguments: str, env: Mapping[str, str] | None = None) -> Child:
    command = [sys.executable, "-m", "celery", "--app=shop.config", *arguments]
    return Child([*command, "--loglevel=INFO"], env=env)


def create_worker(name: str, processes: int = 2, env: Mapping[str, str] | None = None) -> Child:
    options = ["--without-gossip", "--without-heartbeat", "--without-mingle"]
    return create_celery_process(
        "worker", f"--hostname={name}", f"--concurrency={processes}", *options, env=env
    )


def create_gunicorn(
    port: int, env: Mapping[str, str] | None = None, sync_workers: int | None = None
) -> Child:
    options = [
        f"--bind={HOST}:{port}",
        f"--workers={sync_workers or WEB_PROCESSES}",
        f"--threads={1 if sync_workers else THREADS}",
        "--no-control-socket",
        "--preload",
    ]
    return Child([sys.executable, "-m", "gunicorn", *options, "shop.config.wsgi"], env=env)


@contextmanager
def run_site(
    env: Mapping[str, str] | None = None, sync_workers: int | None = None
) -> Iterator[Site]:
    """Start gunicorn and two Celery workers concurrently, and kill them when the block exits."""
    port = find_free_port()
    with ExitStack() as children:
        workers = [children.enter_context(create_worker(name, env=env)) for name in ("one", "two")]
        web = children.enter_context(create_gunicorn(port, env, sync_workers))
        web.wait_for_output(f"(?s)(Booting worker.*?){{{sync_workers or WEB_PROCESSES}}}")
        for child in workers:
            child.wait_for_output(r" ready\.")
        try:
            yield Site(port, web, workers)
        finally:
            # Skip graceful shutdown, which takes seconds: the processes' results are discarded.
            for child in (web, *workers):
                child.kill()
