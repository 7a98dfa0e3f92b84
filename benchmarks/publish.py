"""Writes the results, hardware and package versions to docs/internals/benchmarks.md."""

import os
import platform
import re
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from . import plot, report
from .results import Result

PAGE_PATH = Path(__file__).parent.parent / "docs" / "internals" / "benchmarks.md"
PLOT_PATH = PAGE_PATH.with_suffix(".png")
PACKAGES = (
    "Django",
    "redis",
    "hiredis",
    "psycopg",
    "gunicorn",
    "celery",
    "python-redis-lock",
    "pottery",
    "django-pglock",
    "celery-once",
    "celery-singleton",
)


def publish_results(results: Sequence[Result], server_versions: str) -> None:
    plot.plot_results(results, PLOT_PATH)
    parts = [
        f"Measured with `scripts/bench --publish` on {_describe_machine()}, "
        f"with {server_versions}, Python {platform.python_version()} and these packages: "
        f"{', '.join(f'{name} {version(name)}' for name in PACKAGES)}.",
        f"![Each row's first measure, for every contender]({PLOT_PATH.name})",
        report.format_docs_table(results),
    ]
    PAGE_PATH.write_text(report.replace_between_markers(PAGE_PATH.read_text(), "\n\n".join(parts)))


def _describe_machine() -> str:
    model = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"
