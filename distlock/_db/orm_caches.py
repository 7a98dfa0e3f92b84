"""django-cacheops and django-cachalot each keep a stack that mirrors Django's atomic blocks.

If a `LockError` left an entry on that stack, the thread would never invalidate the cache again.
"""

from importlib import import_module

from django.apps import apps

from .typed import Connection


def unwind_failed_entry(connection: Connection) -> None:
    unwind_failed_exit(connection)
    if apps.is_installed("cachalot"):
        stacks = import_module("cachalot.cache").cachalot_caches.atomic_caches
        del stacks[connection.alias][len(connection.atomic_blocks) :]


def unwind_failed_exit(connection: Connection) -> None:
    if apps.is_installed("cacheops"):
        stacks = import_module("cacheops.transaction").transaction_states
        del stacks[connection.alias][len(connection.atomic_blocks) :]
