import asyncio

from asgiref.sync import sync_to_async
from django.db import connections

from tests.batching.shop import count_queued_calls
from tests.support.locks import hold_in_thread


def run_async(main):
    async def run_and_close():
        try:
            async with asyncio.timeout(30):
                return await main()
        finally:
            await sync_to_async(connections.close_all)()

    return asyncio.run(run_and_close())


async def await_condition(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def enqueue_tasks(*calls):
    tasks = []
    with hold_in_thread("item:1"):
        for call in calls:
            tasks.append(asyncio.create_task(call))
            await await_condition(lambda: count_queued_calls() == len(tasks))
    return tasks
