"""Measures asyncio tasks on one event loop, each acquiring and releasing a distinct lock."""

import asyncio
from time import monotonic, process_time

from ..definitions import AsyncLibrary, AsyncLockFactory, RedisEndpoint, Sample
from ..meters import RedisMeter
from ..processes import format_error


def measure_distinct_names(
    task_count: int, library: AsyncLibrary, endpoint: RedisEndpoint, seconds: float
) -> Sample:
    return asyncio.run(_measure_tasks(task_count, library(endpoint), RedisMeter(endpoint), seconds))


async def _measure_tasks(
    task_count: int, create_lock: AsyncLockFactory, meter: RedisMeter, seconds: float
) -> Sample:
    errors: list[str] = []

    async def acquire_repeatedly(name: str, end: float) -> int:
        acquisition_count = 0
        while monotonic() < end:
            try:
                async with create_lock(name):
                    pass
                acquisition_count += 1
            except Exception as error:
                errors.append(format_error(error))
        return acquisition_count

    for duration in 0.1, seconds:  # the first pass opens the connections
        start, cpu_start = monotonic(), process_time() + meter.get_cpu_seconds()
        names = (f"task:{index}" for index in range(task_count))
        acquisition_count = sum(
            await asyncio.gather(*(acquire_repeatedly(name, start + duration) for name in names))
        )
    metrics = {
        "rate": acquisition_count / (monotonic() - start),
        "cpu": (process_time() + meter.get_cpu_seconds() - cpu_start) / acquisition_count * 1e6,
    }
    return Sample(metrics, errors, await _allows_second_holder(create_lock))


async def _allows_second_holder(create_lock: AsyncLockFactory) -> bool:
    async def acquire_lock() -> None:
        async with create_lock("shared"):
            pass

    async with create_lock("shared"):
        second_task = asyncio.create_task(acquire_lock())
        await asyncio.sleep(0.03)
        entered = second_task.done()
    await second_task
    return entered
