"""Temporary Redis and PostgreSQL servers on loopback."""

import os
import pwd
import secrets
import signal
import subprocess
from pathlib import Path
from typing import Any

from redis import Redis

from scripts.lib import programs
from scripts.lib.child import Child
from scripts.lib.ports import HOST, find_free_port


class RedisServer(Child):
    """A Redis server without persistence. A restart keeps the port and discards all keys.

    `arguments` are command-line arguments, such as `"--maxmemory", "2mb"`. `config` is appended
    to the configuration file, which Sentinel requires for its settings.
    """

    def __init__(self, *arguments: str, config: str = "") -> None:
        self.port = find_free_port()
        super().__init__([programs.find_redis()], ready="(?i)ready to accept conn|Sentinel ID is")
        config_file = self.directory / "redis.conf"
        config_file.write_text(
            f'bind {HOST}\nport {self.port}\ndir "{self.directory}"\nsave ""\n{config}\n'
        )
        self.command += [config_file, *arguments]

    def get_url(self, db: int = 0) -> str:
        return f"redis://{HOST}:{self.port}/{db}"

    def create_client(self, db: int = 0, **options: Any) -> Redis:
        return Redis(HOST, self.port, db, **options)


def make_certificate(directory: Path) -> Path:
    """Create a PEM file in `directory`, with a private key and a self-signed certificate."""
    certificate = directory / "self-signed.pem"
    subprocess.run(
        [
            *("openssl", "req", "-x509", "-nodes", "-days", "2", "-subj", "/CN=test"),
            *("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"),
            *("-addext", f"subjectAltName=IP:{HOST}", "-keyout", certificate, "-out", certificate),
        ],
        check=True,
        capture_output=True,
    )
    return certificate


def create_tls_config(port: int, certificate: Path) -> str:
    """Return the `RedisServer` configuration for a TLS listener on `port`, with `certificate`."""
    files = "".join(f'tls-{kind}-file "{certificate}"\n' for kind in ("cert", "key", "ca-cert"))
    return f"tls-port {port}\n{files}"


class PostgresServer(Child):
    """A new cluster with one empty database. `settings` are server parameters, as in `fsync="on"`.

    If `primary` is a running server, this server is its streaming replica.
    """

    def __init__(self, primary: PostgresServer | None = None, /, **settings: str | int) -> None:
        self._primary = primary
        self.port = find_free_port()
        self._program = Path(programs.find_postgres()).resolve()
        # Require a password: other local users can connect, and a superuser can execute programs.
        self._password: str = primary._password if primary else secrets.token_hex(16)
        self._account = _get_unprivileged_account()
        settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "max_connections": 300,
            "shared_buffers": "32MB",
            "fsync": "off",
            "full_page_writes": "off",
            **settings,
        }
        super().__init__(
            [self._program, *(f"--{name}={value}" for name, value in settings.items())],
            ready="ready to accept (read.only )?connections",
            # SIGQUIT is immediate shutdown. SIGTERM would wait for all clients to disconnect.
            stop_signal=signal.SIGQUIT,
            cwd="/",
            **self._account,
        )
        self._data = self.directory / "data"
        self.command += ["-D", self._data]

    def get_url(self, database: str = "postgres") -> str:
        return f"postgres://postgres:{self._password}@{HOST}:{self.port}/{database}"

    def start(self) -> None:
        if not self._data.exists():
            self._create_cluster()
        super().start()

    def _create_cluster(self) -> None:
        if self._primary:
            self._copy_primary(self._primary)
            return
        password_file = self.directory / "password"
        password_file.write_text(self._password)
        if self._account:
            for path in (self.directory, password_file):
                os.chown(path, self._account["user"], self._account["group"])
        command: list[str | Path] = [
            self._program.with_name("initdb"),
            f"--pgdata={self._data}",
            f"--pwfile={password_file}",
            "--username=postgres",
            # SCRAM's key stretching would add milliseconds to every connection.
            "--auth=md5",
            "--encoding=UTF8",
            "--locale=C",
            "--no-sync",
        ]
        self._run_command(command)

    def _copy_primary(self, primary: PostgresServer) -> None:
        if self._account:
            os.chown(self.directory, self._account["user"], self._account["group"])
        options = ["--write-recovery-conf", "--no-sync", "--checkpoint=fast"]
        program = self._program.with_name("pg_basebackup")
        self._run_command(
            [program, f"--pgdata={self._data}", f"--dbname={primary.get_url()}", *options]
        )

    def _run_command(self, command: list[str | Path]) -> None:
        with Child(command, cwd="/", **self._account) as child:
            if child.process.wait() != 0:
                raise RuntimeError(f"{Path(command[0]).name} failed:\n{child.read_output()}")


def _get_unprivileged_account() -> dict[str, Any]:
    """Return `Popen` options that drop root privileges, as PostgreSQL cannot run as root."""
    if os.geteuid() != 0:
        return {}
    nobody = pwd.getpwnam("nobody")
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
