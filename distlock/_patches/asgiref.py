"""Makes the task that `async_to_sync` starts the same lock owner as its blocked caller.

asgiref reports which task called `sync_to_async`, but not the caller of `async_to_sync`.
`main_wrap` is called on the caller's thread and awaited by the new task, so it can record both.
"""

import asyncio
from collections.abc import Coroutine
from functools import cache
from typing import Any
from weakref import ref

from asgiref.sync import AsyncToSync

from distlock._holds.grant import Owner
from distlock._holds.scope import delegated_owners, get_current_owner


@cache
def install() -> None:
    main_wrap: Any = AsyncToSync.main_wrap

    def wrap_main(*args: object, **kwargs: object) -> Coroutine[object, None, None]:
        async def run_as_owner(owner: Owner) -> None:
            task: Owner = ref(asyncio.current_task())
            delegated_owners[task] = owner
            try:
                await main_wrap(*args, **kwargs)
            finally:
                del delegated_owners[task]

        return run_as_owner(get_current_owner())

    AsyncToSync.main_wrap = wrap_main  # type: ignore[method-assign]
