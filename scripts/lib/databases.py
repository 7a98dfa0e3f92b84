"""Temporary MySQL, MariaDB and PgBouncer servers on loopback, for `scripts/matrix`."""

import getpass
import os
import secrets
import shutil
import signal
from abc import ABC, abstractmethod
from pathlib import Path
from urllib.parse import urlsplit

from scripts.lib import programs
from scripts.lib.child import Child
from scripts.lib.ports import HOST, find_free_port
from scripts.lib.servers import PostgresServer


class BaseMySQLServer(Child, ABC):
    """A temporary MySQL-compatible server with one empty database, `tests`."""

    def __init__(self, program: str | Path) -> None:
        self.port = find_free_port()
        self._password = secrets.token_hex(16)
        super().__init__([], ready="ready for connections", stop_signal=signal.SIGKILL)
        self._common_options = [
            "--no-defaults",
            f"--user={getpass.getuser()}",
            f"--datadir={self.directory / 'data'}",
        ]
        init_file = self.directory / "set-up.sql"
        init_file.write_text(
            f"ALTER USER root@localhost IDENTIFIED BY '{self._password}';\n"
            "CREATE DATABASE IF NOT EXISTS tests CHARACTER SET utf8mb4;\n"
        )
        self.command = [
            program,
            *self._common_options,
            f"--init-file={init_file}",
            f"--bind-address={HOST}",
            f"--port={self.port}",
            f"--socket={self.directory / 'socket'}",
            "--innodb-flush-log-at-trx-commit=0",
            "--skip-log-bin",
        ]

    def get_url(self) -> str:
        return f"mysql://root:{self._password}@{HOST}:{self.port}/tests"

    def start(self) -> None:
        if not (self.directory / "data").exists():
            with Child(self._get_install_command()) as installer:
                if installer.process.wait() != 0:
                    raise RuntimeError(f"{installer.command[0]} failed:\n{installer.read_output()}")
        super().start()

    @abstractmethod
    def _get_install_command(self) -> list[str | Path]: ...


class MySQLServer(BaseMySQLServer):
    def __init__(self) -> None:
        super().__init__("mysqld")
        self.command.append("--mysqlx=off")  # the X Plugin would listen on every interface

    def _get_install_command(self) -> list[str | Path]:
        return ["mysqld", *self._common_options, "--initialize-insecure"]


class MariaDBServer(BaseMySQLServer):
    def __init__(self) -> None:
        # mariadb-install-db requires my_print_defaults.
        _find_system_program("my_print_defaults", package="mariadb-client-core")
        super().__init__(_find_system_program("mariadbd", package="mariadb-server-core"))

    def _get_install_command(self) -> list[str | Path]:
        return ["mariadb-install-db", *self._common_options, "--skip-test-db"]


class PgBouncer(Child):
    """A PgBouncer in round-robin transaction pooling mode, to expose reliance on session state."""

    def __init__(self, postgres: PostgresServer) -> None:
        self.port = find_free_port()
        self._target = target = urlsplit(postgres.get_url())
        super().__init__(
            [_find_system_program("pgbouncer", package="pgbouncer")], ready="process up"
        )
        users_file, config = self.directory / "users.txt", self.directory / "pgbouncer.ini"
        users_file.write_text(f'"{target.username}" "{target.password}"\n')
        config.write_text(
            f"[databases]\n* = host={HOST} port={postgres.port}\n"
            f"[pgbouncer]\nlisten_addr = {HOST}\nlisten_port = {self.port}\nunix_socket_dir =\n"
            f"auth_type = md5\nauth_file = {users_file}\n"
            "pool_mode = transaction\nserver_round_robin = 1\n"
            "default_pool_size = 50\nmax_client_conn = 500\n"
            "log_connections = 0\nlog_disconnections = 0\n"
        )
        self.command.append(config)
        if os.geteuid() == 0:  # PgBouncer cannot run as root
            shutil.chown(self.directory, "nobody")
            self.command.append("--user=nobody")

    def get_url(self) -> str:
        return self._target.geturl().replace(f":{self._target.port}/", f":{self.port}/")


def _find_system_program(name: str, package: str) -> str:
    # Debian installs servers in /usr/sbin, which is not on a non-root user's PATH.
    path = os.pathsep.join([os.environ["PATH"], "/usr/sbin"])
    return programs.require_program(package, lambda: shutil.which(name, path=path))
