"""Runs a sequence of faults against one lock variant, in several cells concurrently."""

import math
import queue
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from subprocess import TimeoutExpired

from scripts.faults import history
from scripts.faults.cell import Cell, run_cell
from scripts.faults.faults import Step
from scripts.faults.launch import create_database
from scripts.lib.servers import PostgresServer

VARIANTS = ("distlock", "unfenced", "cache.lock", "python-redis-lock")


@dataclass(frozen=True)
class Result:
    check_result: history.CheckResult
    #: Recovery times in seconds, keyed by fault name.
    recoveries: dict[str, list[float]]
    #: The number of workers that did not exit, plus the number of recoveries that timed out.
    hang_count: int

    def count_violations(self) -> dict[str, int]:
        violations = self.check_result.count_violations()
        return {**violations, "Hangs": violations["Hangs"] + self.hang_count}


def run_trial(
    variant: str,
    steps: Iterable[Step],
    postgres: PostgresServer,
    *,
    cell_count: int,
    increments_per_step: int,
    log_directory: Path | None = None,
    report_progress: Callable[[int], object] = lambda faults: None,
) -> Result:
    """Run `steps`, with `increments_per_step` fault-free increments before each step."""
    url = create_database(postgres)
    with ExitStack() as stack:
        output_directory = log_directory or Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cells = [
            stack.enter_context(run_cell(variant, url, output_directory, seed=str(index)))
            for index in range(cell_count)
        ]
        idle_cells: queue.SimpleQueue[Cell] = queue.SimpleQueue()
        for cell in cells:
            for worker in cell.workers:
                worker.wait_for_output("ready")
            idle_cells.put(cell)

        recoveries = defaultdict(list)
        pool = ThreadPoolExecutor(cell_count)
        stack.callback(pool.shutdown, cancel_futures=True)
        pending = {
            pool.submit(run_step, step, idle_cells, increments_per_step, output_directory): step
            for step in steps
        }
        for future in as_completed(pending):
            for fault in pending[future].faults:
                recoveries[fault].append(future.result())
            report_progress(len(pending[future].faults))

        hang_count = sum(times.count(math.inf) for times in recoveries.values())
        hang_count += stop_workers(cells, output_directory)
        database = cells[0].database
        committed = {row[0] for row in database.execute("SELECT operation FROM site_increment")}
        [(total,)] = database.execute("SELECT sum(value + unlocked_value) FROM site_counter")
        return Result(
            history.check_history(history.read_records(output_directory), committed, total),
            recoveries,
            hang_count,
        )


def run_step(
    step: Step,
    idle_cells: queue.SimpleQueue[Cell],
    increments_per_step: int,
    output_directory: Path,
) -> float:
    """Inject the faults of `step` into an idle cell, and return the recovery time in seconds."""
    cell = idle_cells.get()
    try:
        cell.wait_for_increments(increments_per_step)
        started_at = time.monotonic()
        with ExitStack() as faults:
            for fault in step.faults:
                faults.enter_context(step.inject_fault(fault, cell))
            time.sleep(step.seconds)
        ended_at = time.monotonic()
        recovery = cell.measure_recovery_time()
        with (output_directory / "faults.log").open("a") as log:
            log.write(
                f"{started_at:.6f} to {ended_at:.6f} +{recovery:.2f} {cell.counter_ids} {step}\n"
            )
        cell.proxy.requests.clear()
        return recovery
    finally:
        idle_cells.put(cell)


def stop_workers(cells: list[Cell], output_directory: Path) -> int:
    """Send SIGTERM to the workers of `cells`, and return how many exceed `HANG_TIMEOUT`."""
    workers = [worker for cell in cells for worker in cell.workers]
    for worker in workers:
        worker.wait_for_output("ready")
        worker.process.terminate()
    hang_count = 0
    for index, worker in enumerate(workers):
        with suppress(TimeoutExpired):
            worker.process.wait(history.HANG_TIMEOUT)
        hang_count += worker.is_running
        worker.kill()
        (output_directory / f"worker-{index}.log").write_bytes(worker.log.read_bytes())
    return hang_count
