"""Bypasses django-cacheops and django-cachalot under a lock.

A cached row can be stale even with prompt invalidation, and a cache hit would write no fence.
Neither library has a bypass that is task-local and leaves invalidation enabled.
"""

from functools import cache
from importlib import import_module
from types import ModuleType

from django.apps import apps
from django.db import DEFAULT_DB_ALIAS
from django.db.models.sql.compiler import SQLCompiler

from distlock._holds.scope import has_open_hold


@cache
def install() -> None:
    if apps.is_installed("cacheops"):
        _patch_cacheops(import_module("cacheops.transaction"))
    if apps.is_installed("cachalot"):
        _patch_cachalot(import_module("cachalot.monkey_patch"))


def _patch_cacheops(module: ModuleType) -> None:
    """cacheops neither reads nor fills its cache in a transaction for which `is_dirty` is true."""
    is_dirty, states = module.TransactionState.is_dirty, module.transaction_states

    def is_dirty_or_locked(state: object) -> bool:
        aliases = (alias for alias, other in states._states.items() if other is state)
        is_locked = has_open_hold() and has_open_hold(next(aliases, DEFAULT_DB_ALIAS))
        return is_locked or bool(is_dirty(state))

    module.TransactionState.is_dirty = is_dirty_or_locked


def _patch_cachalot(module: ModuleType) -> None:
    get_keys = module._get_table_cache_keys

    def get_keys_unless_locked(compiler: SQLCompiler) -> object:
        if has_open_hold(compiler.using):
            raise module.UncachableQuery
        return get_keys(compiler)

    vars(module)["_get_table_cache_keys"] = get_keys_unless_locked
