"""This process's settings and runtime: built on first use, and again after a fork."""

import mmap
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from os import getpid

from django.apps import apps
from django.core.exceptions import ImproperlyConfigured
from django.core.signals import setting_changed
from django.dispatch import receiver

from distlock._core.runtime import Runtime
from distlock._redis.wakeups import is_uwsgi_master

from .clients import create_client_factory
from .settings import Settings, load_settings
from .test_runs import get_test_worker_name

_MADV_WIPEONFORK = 18


@dataclass(frozen=True, eq=False)
class Process:
    settings: Settings
    runtime: Runtime
    #: The settings that `runtime` depends on. Changes to other settings preserve the holds.
    address: tuple[object, ...] = field(repr=False)


_current: Process | None = None
_previous: Process | None = None
#: The mutexes of `_build_process()`, keyed by pid because a fork may copy a locked mutex.
_build_mutexes: dict[int, threading.Lock] = {}
#: Callbacks that run before each `load_settings()`.
pre_build_hooks: set[Callable[[], None]] = set()
#: Non-blocking callbacks that receive each new `Process` before its first use.
post_build_hooks: set[Callable[[Process], None]] = set()


def _create_fork_flag() -> mmap.mmap | bytearray:
    """Return a one-byte flag that Linux clears on fork, as a faster check than `getpid()`."""
    if sys.platform == "linux":
        with suppress(OSError):
            page = mmap.mmap(-1, 1, flags=mmap.MAP_PRIVATE)
            page.madvise(_MADV_WIPEONFORK)
            return page
    return bytearray(1)  # never set, so the pid is always compared


_is_unforked = _create_fork_flag()


def get_process() -> Process:
    process = _current
    is_current = process and (_is_unforked[0] or process.runtime.pid == getpid())
    return process if process and is_current else _build_process()


def get_running_runtime() -> Runtime | None:
    """Return this process's runtime, or `None` if no runtime has been built."""
    detect_fork()
    return _previous.runtime if _previous and _previous.runtime.pid == getpid() else None


def detect_fork() -> None:
    """Disown an inherited runtime. Entry points call this function, as uWSGI skips fork hooks."""
    if not _is_unforked[0] and (process := _previous) and process.runtime.pid != getpid():
        process.runtime.discard_after_fork()


def _build_process() -> Process:
    global _current, _previous
    for callback in pre_build_hooks:
        callback()
    # A test's `available_apps` can omit distlock, whose models and hooks remain registered.
    if not (apps.is_installed("distlock") or apps.all_models.get("distlock")):
        raise ImproperlyConfigured('Add "distlock" to INSTALLED_APPS, then run manage.py migrate.')
    config = load_settings()
    if worker := get_test_worker_name():
        config = replace(config, prefix=f"{config.prefix}:{worker}")
    client_factory = create_client_factory(config)
    address = (config.source, config.target, config.prefix, config.replicas)
    detect_fork()
    old = _previous if _previous and _previous.runtime.pid == getpid() else None
    if old and old.address == address:
        runtime = old.runtime
    else:
        runtime = Runtime(client_factory, config.prefix, config.replicas, is_uwsgi_master())
    # Starting threads yields under gevent, so build outside the mutex and retire unused runtimes.
    with _build_mutexes.setdefault(getpid(), threading.Lock()):
        if _current is None or _current.runtime.pid != getpid():
            process = Process(config, runtime, address)
            for hook in post_build_hooks:
                hook(process)
            _current = _previous = process
        built, _is_unforked[0] = _current, isinstance(_is_unforked, mmap.mmap)
    for unused in {runtime, old.runtime if old else runtime} - {built.runtime}:
        unused.close_when_idle()
    return built


@receiver(setting_changed)
def _reset_process(setting: str, **kwargs: object) -> None:
    global _current, _previous
    if setting == "DISTLOCK":
        _current = None
    elif setting == "CACHES" and _previous and _previous.settings.source == "CACHE_ALIAS":
        _previous.runtime.close_when_idle()
        _current = _previous = None


def _handle_fork() -> None:
    _is_unforked[0] = False  # an emulator may accept MADV_WIPEONFORK without effect
    detect_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_handle_fork)
