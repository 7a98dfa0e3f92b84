"""Finds the programs that the scripts require, and installs any missing program."""

import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

INSTALL_COMMANDS = {
    "apt-get": [
        "apt-get update -qq",
        "env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends {}",
    ],
    "dnf": ["dnf install -y {}"],
    "pacman": ["pacman -S --noconfirm {}"],
    "apk": ["apk add {}"],
    "brew": ["brew install {}"],
}

# Package names that differ from the program name, keyed by package manager and program.
PACKAGE_NAMES = {
    ("apt-get", "chromium"): "chromium-headless-shell",
    ("apt-get", "firefox"): "firefox-esr",
    ("apt-get", "redis"): "redis-server",
    ("dnf", "postgresql"): "postgresql-server",
}


class MissingProgramError(Exception):
    """A required program is missing and could not be installed."""


def find_redis() -> str:
    if configured_path := os.environ.get("DISTLOCK_TEST_REDIS_SERVER"):
        if path := shutil.which(configured_path):
            return os.path.abspath(path)
        raise MissingProgramError(
            f"DISTLOCK_TEST_REDIS_SERVER is {configured_path!r}, which is not an executable."
        )
    return require_program(
        "redis", lambda: shutil.which("redis-server") or shutil.which("valkey-server")
    )


def find_postgres() -> str:
    def find_binary() -> str | None:
        # Debian installs the postgres binary outside PATH.
        debian_paths = Path("/usr/lib/postgresql").glob("*/bin/postgres")
        newest = max(debian_paths, key=lambda path: float(path.parts[-3]), default=None)
        return shutil.which(newest or "postgres")

    return require_program("postgresql", find_binary)


def find_chromium() -> str:
    # Prefer the headless shell, which uses 40% less CPU time than the full browser.
    names = "chromium-headless-shell", "chromium", "chromium-browser"
    return require_program("chromium", lambda: next(filter(None, map(shutil.which, names)), None))


def find_firefox() -> str:
    return require_program(
        "firefox", lambda: shutil.which("firefox-esr") or shutil.which("firefox")
    )


def require_program(package: str, find: Callable[[], str | None]) -> str:
    if not find():
        _install_package(package)
    if path := find():
        return os.fspath(path)
    raise MissingProgramError(f"{package} is installed, but its program is not on PATH.")


def _install_package(package: str) -> None:
    manager = next(filter(shutil.which, INSTALL_COMMANDS), None)
    if manager is None:
        raise MissingProgramError(f"Install {package}: no supported package manager was found.")
    sudo = ["sudo"] if os.geteuid() != 0 and manager != "brew" else []
    for template in INSTALL_COMMANDS[manager]:
        command = sudo + template.format(PACKAGE_NAMES.get((manager, package), package)).split()
        print("+", shlex.join(command), file=sys.stderr, flush=True)
        try:
            subprocess.run(command, check=True, stdout=sys.stderr)
        except (OSError, subprocess.CalledProcessError) as error:
            raise MissingProgramError(
                f"Install {package}: automatic installation failed: {error}"
            ) from error


if __name__ == "__main__":
    finders = {
        "redis": find_redis,
        "postgres": find_postgres,
        "chromium": find_chromium,
        "firefox": find_firefox,
    }
    for name in sys.argv[1:]:
        print(finders[name]())
