"""Measures threads in several processes that contend for one lock name."""

import math
import os
import threading
from contextlib import nullcontext
from dataclasses import dataclass, field
from time import monotonic, process_time, sleep

from ..definitions import Library, LockFactory, RedisEndpoint, Sample
from ..meters import RedisMeter
from ..processes import ForkedProcess, context, format_error, sleep_until
from ..results import compute_percentile, compute_wait_times

#: An empty block is too short to detect overlaps, so initial acquisitions hold the lock for
#: `PROBE_HOLD_TIME` seconds.
PROBE_SECONDS, PROBE_HOLD_TIME = 0.1, 0.001
#: Seconds between thread starts, so that each thread has time to connect and enqueue.
ARRIVAL_INTERVAL = 0.001
POOL_POLL_INTERVAL, MAX_POOL_POLLS = 0.25, 8


@dataclass(frozen=True)
class Load:
    process_count: int
    thread_count: int
    hold_time: float = 0
    pause_time: float = 0.001
    count_requests: bool = False


@dataclass
class ProcessStats:
    #: The request time and grant time of each acquisition. A pending grant's time is `math.inf`.
    acquisitions: list[list[float]] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    overlaps: int = 0
    cpu_seconds: float = 0


def measure_contention(
    load: Load, library: Library, endpoint: RedisEndpoint, seconds: float
) -> Sample:
    return ContentionTrial(load, seconds).run(library, endpoint)


class ContentionTrial:
    """A contention trial. `_holder` is in shared memory, so overlap checks need no round trip."""

    def __init__(self, load: Load, seconds: float) -> None:
        self._load = load
        self._seconds = seconds
        self._holder = context.RawValue("q")
        self._end = context.RawValue("d", math.inf)
        #: Synchronizes three phases: threads ready, threads started, and measurement started.
        self._barrier = context.Barrier(load.process_count + 1)

    def run(self, library: Library, endpoint: RedisEndpoint) -> Sample:
        load, meter = self._load, RedisMeter(endpoint)
        children = [
            ForkedProcess(lambda: self._run_process(library(endpoint)))
            for _ in range(load.process_count)
        ]
        self._barrier.wait()
        self._barrier.wait()
        _wait_for_stable_pools(meter)
        start = monotonic()
        self._end.value = end = start + self._seconds
        self._barrier.wait()
        cpu_seconds = -meter.get_cpu_seconds()
        with meter.count_requests() if load.count_requests else nullcontext():
            sleep_until(end)
        cpu_seconds += meter.get_cpu_seconds()
        connection_count = meter.count_connections()
        all_stats = [child.get_result() for child in children]

        acquisitions = [acquisition for stats in all_stats for acquisition in stats.acquisitions]
        errors = [error for stats in all_stats for error in stats.errors]
        grant_count = sum(start <= granted_at < end for _, granted_at in acquisitions)
        waits = compute_wait_times(start, end, acquisitions)
        metrics = {
            "rate": grant_count / self._seconds,
            "p99": compute_percentile(waits, 99) * 1e3,
            "worst": max(waits) * 1e3,
            "connections": connection_count,
        }
        if grant_count:
            metrics["cpu"] = (
                (cpu_seconds + sum(stats.cpu_seconds for stats in all_stats)) / grant_count * 1e6
            )
            metrics["requests"] = round(meter.request_count / grant_count, 1)
        else:
            errors.append("no lock was granted in the measurement window")
        return Sample(metrics, errors, sum(stats.overlaps for stats in all_stats))

    def _run_process(self, create_lock: LockFactory) -> ProcessStats:
        stats, prepared, start_signal = (
            ProcessStats(),
            threading.Semaphore(0),
            threading.Semaphore(0),
        )

        def run_thread() -> None:
            # Warm up imports, Lua scripts and connections, one thread at a time.
            with create_lock(f"warm-up:{os.getpid()}"):
                pass
            prepared.release()
            start_signal.acquire()
            self._acquire_repeatedly(create_lock, stats, start_time + PROBE_SECONDS)

        for _ in range(self._load.thread_count):
            threading.Thread(target=run_thread, daemon=True).start()
            prepared.acquire()
        self._barrier.wait()
        start_time = monotonic()
        # Stagger the starts: waking thousands of threads at once causes seconds of GIL contention.
        for index in range(self._load.thread_count):
            sleep_until(start_time + index * self._load.process_count * ARRIVAL_INTERVAL)
            start_signal.release()
        self._barrier.wait()
        self._barrier.wait()
        cpu_seconds = process_time()
        sleep_until(self._end.value)
        cpu_seconds = process_time() - cpu_seconds
        # Do not join the waiting threads: a polling lock's queue is slow to drain.
        return ProcessStats(stats.acquisitions[:], stats.errors[:], stats.overlaps, cpu_seconds)

    def _acquire_repeatedly(
        self, create_lock: LockFactory, stats: ProcessStats, probe_end: float
    ) -> None:
        thread_id, holder, load = threading.get_native_id(), self._holder, self._load
        while (requested_at := monotonic()) < self._end.value:
            stats.acquisitions.append(acquisition := [requested_at, math.inf])
            try:
                with create_lock("hot"):
                    acquisition[1] = granted_at = monotonic()
                    holder.value = thread_id
                    if hold_time := PROBE_HOLD_TIME if granted_at < probe_end else load.hold_time:
                        sleep(hold_time)
                    if holder.value != thread_id:
                        stats.overlaps += 1
            except Exception as error:
                stats.errors.append(format_error(error))
            if load.pause_time:
                sleep(load.pause_time)


def _wait_for_stable_pools(meter: RedisMeter) -> None:
    """Poll `meter` until the connection count is stable, so that no connection setup is timed."""
    for _ in range(MAX_POOL_POLLS):
        previous_count = meter.count_connections()
        sleep(POOL_POLL_INTERVAL)
        if meter.count_connections() <= previous_count * 1.1:
            return
