"""System checks. Only `--deploy` checks query Redis, and only `--database` checks a database."""

from . import _databases, _server  # noqa: F401 (importing a check registers it)
