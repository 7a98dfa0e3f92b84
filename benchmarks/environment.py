"""Starts the servers, and runs each row's trials in interleaved rounds."""

import os
import resource
import socket
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dj_database_url
import psycopg
from django.conf import settings
from django.core.management import call_command
from django.db import connection
from django.test import override_settings

from scripts.lib.ports import HOST, find_free_port
from scripts.lib.servers import PostgresServer, RedisServer, create_tls_config, make_certificate

from . import delay_proxy
from .definitions import Entry, RedisEndpoint, Row, Sample
from .processes import ProcessFailedError, fork_process_group
from .store.models import Product

#: Seconds allowed for a trial's startup and shutdown before the trial times out.
GRACE_PERIOD = 60


@dataclass(frozen=True)
class Environment:
    redis: RedisServer
    postgres: PostgresServer
    synced_postgres: PostgresServer
    tls_port: int
    certificate: Path
    #: Maps each server's port to the port of its delay proxy.
    proxy_ports: dict[int, int]

    def run_row(self, row: Row, quick: bool) -> dict[str, list[Sample]]:
        round_count, seconds = (1, row.quick_seconds) if quick else (row.rounds, row.seconds)
        samples: dict[str, list[Sample]] = {entry.label: [] for entry in row.entries}
        for round_index in range(round_count):
            # Rotate the order in each round, so that performance drift affects all entries equally.
            offset = round_index * len(row.entries) // round_count
            order = [*row.entries[offset:], *row.entries[:offset]]
            for batch in [order] if row.concurrent else [[entry] for entry in order]:
                for entry, sample in zip(batch, self._run_trials(row, batch, seconds), strict=True):
                    samples[entry.label].append(sample)
        return samples

    def get_versions(self) -> str:
        with (
            self.redis.create_client() as client,
            psycopg.connect(self.postgres.get_url()) as database,
        ):
            major, minor = divmod(database.info.server_version, 10_000)
            return f"Redis {client.info()['redis_version']}, PostgreSQL {major}.{minor}"

    def _run_trials(self, row: Row, entries: Sequence[Entry], seconds: float) -> list[Sample]:
        with self.redis.create_client() as client:
            client.flushall()
        samples = []
        with ExitStack() as stack:
            trials = [partial(self._run_trial, row, entry, seconds) for entry in entries]
            for child in [stack.enter_context(fork_process_group(trial)) for trial in trials]:
                try:
                    samples.append(child.get_result(seconds + GRACE_PERIOD))
                except ProcessFailedError as error:
                    samples.append(Sample({}, errors=[str(error)]))
        return samples

    def _run_trial(self, row: Row, entry: Entry, seconds: float) -> Sample:
        cores = sorted(os.sched_getaffinity(0))
        client_cores, server_cores = {
            "any": (cores, cores),
            "same": (cores[:1], cores[:1]),
            "separate": (cores[:1], cores[-1:]),
        }[row.cores]
        os.sched_setaffinity(0, client_cores)
        for server in self.redis, self.postgres, self.synced_postgres:
            os.sched_setaffinity(server.pid, server_cores)
        return entry.trial(self._configure_django(row), seconds)

    def _configure_django(self, row: Row) -> RedisEndpoint:
        postgres = self.synced_postgres if row.synced else self.postgres
        redis_port, postgres_port = (
            self.proxy_ports[server.port] if row.delayed else server.port
            for server in (self.redis, postgres)
        )
        endpoint = RedisEndpoint(redis_port=redis_port, direct_redis_port=self.redis.port)
        if row.tls:
            endpoint = RedisEndpoint(self.tls_port, self.redis.port, self.certificate)
        wait_setting = {"WAIT": GRACE_PERIOD} if row.long_queue else {}
        override_settings(DISTLOCK={"URL": endpoint.redis_url, **wait_setting}).enable()
        database: Any = {**dj_database_url.parse(postgres.get_url()), "PORT": postgres_port}
        settings.DATABASES["default"].update(database)
        return endpoint

    def _create_tables(self, synced: bool) -> None:
        self._configure_django(Row("", "", [], [], synced=synced))
        call_command("migrate", run_syncdb=True, verbosity=0)
        Product.objects.create(pk=1, stock=0)
        connection.close()


@contextmanager
def start_environment() -> Iterator[Environment]:
    # Raise the descriptor limit: some peers open a connection for each of 10,000 waiters.
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    with ExitStack() as stack:
        certificate = make_certificate(Path(stack.enter_context(TemporaryDirectory())))
        redis_arguments, tls_port = (
            ["--maxclients", "15000", "--tcp-backlog", "4096"],
            find_free_port(),
        )
        redis = stack.enter_context(
            RedisServer(*redis_arguments, config=create_tls_config(tls_port, certificate))
        )
        synced_postgres = stack.enter_context(PostgresServer(fsync="on", full_page_writes="on"))
        postgres = stack.enter_context(PostgresServer(max_connections=400))
        proxy_ports = {}
        for port in redis.port, postgres.port:
            with socket.create_server((HOST, 0), backlog=4096) as listener:
                stack.enter_context(
                    fork_process_group(partial(delay_proxy.run_proxy, listener, port))
                )
                proxy_ports[port] = listener.getsockname()[1]
        environment = Environment(
            redis, postgres, synced_postgres, tls_port, certificate, proxy_ports
        )
        for is_synced in False, True:
            with fork_process_group(partial(environment._create_tables, is_synced)) as child:
                child.get_result()
        yield environment
