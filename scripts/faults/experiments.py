"""Each experiment prints Markdown tables, and returns whether distlock's guarantees held."""

import argparse
import json
import math
import statistics
import sys
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from scripts.faults import deliveries, faults, purchases, scenarios, trial
from scripts.faults.cell import LEASE
from scripts.faults.launch import create_database, create_site_process
from scripts.lib.child import Child
from scripts.lib.servers import PostgresServer, RedisServer

MAX_EXTRA_DELAY = 2
MAX_TAKEOVER_TIME = 3
DEFAULT_WAIT = 5
MAX_MEMORY_GROWTH_KIB = 4096


def run_chaos(arguments: argparse.Namespace) -> bool:
    steps = faults.plan_steps(arguments.faults, arguments.seed)
    fault_count = sum(len(step.faults) for step in steps)
    results = {}
    with PostgresServer() as postgres:
        for lock in arguments.locks:
            output_directory = arguments.keep and arguments.keep.resolve() / lock
            if output_directory:
                output_directory.mkdir(parents=True)
            with tqdm(desc=lock, total=fault_count, unit="fault", disable=None) as progress_bar:
                results[lock] = trial.run_trial(
                    lock,
                    steps,
                    postgres,
                    cell_count=arguments.cells,
                    increments_per_step=math.ceil(arguments.acquisitions / len(steps)),
                    log_directory=output_directory,
                    report_progress=progress_bar.update,
                )
    print_table(
        {
            lock: {
                "Faults": fault_count,
                "Acquisitions": result.check_result.acquisitions,
                **result.count_violations(),
            }
            for lock, result in results.items()
        }
    )
    if not (distlock_result := results.get("distlock")):
        return True
    recoveries = {
        name: distlock_result.recoveries[name]
        for name in faults.FAULT_NAMES
        if name in distlock_result.recoveries
    }
    print_table(
        {
            heading: {name: measure(durations) for name, durations in recoveries.items()}
            for heading, measure in (
                ("Faults", len),
                ("Median recovery, s", statistics.median),
                ("Longest, s", max),
            )
        }
    )
    max_recovery = max(map(max, recoveries.values()))
    return (
        not any(distlock_result.count_violations().values())
        and max_recovery <= LEASE + MAX_EXTRA_DELAY
    )


def run_once_experiment(arguments: argparse.Namespace) -> bool:
    rows = ["Kills", "Freezes", "Flushes", "Restarts", "Never", "Once", "More than once"]
    with PostgresServer() as postgres:
        once_counts, control_counts = (
            deliveries.deliver_orders(variant, arguments.orders, postgres)
            for variant in ("lock_once", "lock alone")
        )
    columns = {"lock_once": once_counts, "The lock alone": control_counts}
    print_table({title: {row: counts[row] for row in rows} for title, counts in columns.items()})
    return bool(once_counts["Once"] == arguments.orders and control_counts["More than once"])


def run_batches(arguments: argparse.Namespace) -> bool:
    with PostgresServer() as postgres:
        columns = {
            title: purchases.run_purchases(
                arguments.purchases, arguments.stock, postgres, distributed
            )
            for title, distributed in (("Distributed batches", True), ("Local batches", False))
        }
    print_table(columns)
    return not any(counts[name] for counts in columns.values() for name in purchases.VIOLATIONS)


def run_queue(arguments: argparse.Namespace) -> bool:
    delays = {
        f"{scenarios.WAITER_COUNT} waiters {fault_name}": max(
            scenarios.measure_queue_delay(stop) for _ in range(5)
        )
        for fault_name, stop in (("killed", Child.kill), ("frozen", Child.pause))
    }
    print_table({"Longest delay of 5, s": delays})
    return max(delays.values()) <= MAX_EXTRA_DELAY


def run_crash(arguments: argparse.Namespace) -> bool:
    with ThreadPoolExecutor(3) as pool:
        durations = list(pool.map(scenarios.measure_takeover, range(arguments.kills)))
    metrics = {
        "Kills": len(durations),
        "Median, s": statistics.median(durations),
        "Longest, s": max(durations),
    }
    print_table({"Takeover": metrics})
    return max(durations) < MAX_TAKEOVER_TIME


def run_freeze(arguments: argparse.Namespace) -> bool:
    seconds = scenarios.measure_frozen_takeover()
    print_table(
        {"Frozen in a transaction": {"Lease, s": scenarios.LEASE, "Replaced after, s": seconds}}
    )
    return seconds <= scenarios.LEASE + DEFAULT_WAIT


def run_outage(arguments: argparse.Namespace) -> bool:
    with ThreadPoolExecutor(len(scenarios.OUTAGES)) as pool:
        results = list(pool.map(scenarios.is_lock_retained, scenarios.OUTAGES.values()))
    heading = f"After {scenarios.OUTAGE_DURATION} s"
    outcomes = ("kept" if is_retained else "LOST" for is_retained in results)
    print_table({heading: dict(zip(scenarios.OUTAGES, outcomes, strict=True))})
    return all(results)


def run_soak(arguments: argparse.Namespace) -> bool:
    sizes = (arguments.acquisitions, arguments.names, arguments.retention)
    with (
        PostgresServer() as postgres,
        RedisServer() as redis,
        create_site_process(
            "soak", *sizes, database_url=create_database(postgres), redis_url=redis.get_url()
        ) as process,
    ):
        if process.process.wait():
            sys.exit(process.read_output())
        stages = dict(
            json.loads(line) for line in process.read_output().splitlines() if line[0] == "["
        )
    warm_stage, *_, final_stage, idle_stage = stages
    print_table({stage: stages[stage] for stage in (warm_stage, final_stage, idle_stage)})
    first, last, idle = stages[warm_stage], stages[final_stage], stages[idle_stage]
    growth = {metric: last[metric] - first[metric] for metric in first}
    return bool(
        growth["Peak memory, KiB"] <= MAX_MEMORY_GROWTH_KIB
        and growth["Threads"] <= 0
        # Connections open lazily, so allow a growth of two connections after the first stage.
        and max(growth["Open files and sockets"], growth["Redis connections"]) <= 2
        and max(idle["Redis keys"], idle["Fence rows"]) <= 1
    )


def print_table(columns: Mapping[str, Mapping[str, object]]) -> None:
    def print_row(cells: Iterable[object]) -> None:
        formats = {int: ",", float: ".2f"}
        print("|", " | ".join(format(cell, formats.get(type(cell), "")) for cell in cells), "|")

    print_row(["", *columns])
    print_row(["---", *["--:"] * len(columns)])
    for row in next(iter(columns.values())):
        print_row([row, *(column[row] for column in columns.values())])
    print(flush=True)
