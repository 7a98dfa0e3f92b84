"""Each experiment prints Markdown tables, and exits with 1 if distlock violates a guarantee."""

import argparse
import sys
from pathlib import Path

from scripts.faults import trial
from scripts.faults.checkout import run_checkout
from scripts.faults.experiments import (
    run_batches,
    run_chaos,
    run_crash,
    run_freeze,
    run_once_experiment,
    run_outage,
    run_queue,
    run_soak,
)
from scripts.lib.programs import MissingProgramError


def parse_positive_int(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    subparsers = parser.add_subparsers()

    def add_experiment(name: str, description: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(
            name,
            help=description,
            description=description,
            formatter_class=argparse.ArgumentDefaultsHelpFormatter,
        )

    run_parser = add_experiment(
        "run", "increment counters under faults, and check the history (the default)"
    )
    run_parser.set_defaults(experiment=run_chaos)
    run_parser.add_argument(
        "--faults", type=parse_positive_int, default=44, help="fault count per lock"
    )
    run_parser.add_argument(
        "--acquisitions", type=parse_positive_int, default=1000, help="minimum fault-free count"
    )
    run_parser.add_argument("--seed", type=int, default=1, help="seed of the fault sequence")
    run_parser.add_argument(
        "--locks", nargs="+", choices=trial.VARIANTS, default=trial.VARIANTS, help="lock variants"
    )
    run_parser.add_argument(
        "--cells", type=parse_positive_int, default=3, help="concurrent deployments"
    )
    run_parser.add_argument(
        "--keep", type=Path, help="a new output directory for the history and logs"
    )

    once_parser = add_experiment(
        "once", "deliver each order five times to workers that are killed and frozen"
    )
    once_parser.set_defaults(experiment=run_once_experiment)
    once_parser.add_argument(
        "--orders", type=parse_positive_int, default=1000, help="order count per variant"
    )

    checkout_parser = add_experiment(
        "checkout", "charge and fulfil orders over HTTP with faults in each component"
    )
    checkout_parser.set_defaults(experiment=run_checkout)
    checkout_parser.add_argument(
        "--orders", type=parse_positive_int, default=1000, help="order count, half async"
    )
    checkout_parser.add_argument(
        "--faults", type=parse_positive_int, default=42, help="fault count, of six kinds"
    )
    checkout_parser.add_argument(
        "--broker", choices=["redis", "rabbitmq"], default="redis", help="Celery broker"
    )
    checkout_parser.add_argument(
        "--sender", choices=["outbox", "on_commit"], default="outbox", help="on_commit is a control"
    )

    batches_parser = add_experiment(
        "batches", "sell in batches from processes that are killed and frozen"
    )
    batches_parser.set_defaults(experiment=run_batches)
    batches_parser.add_argument(
        "--purchases", type=parse_positive_int, default=100_000, help="minimum purchase count"
    )
    batches_parser.add_argument(
        "--stock", type=parse_positive_int, default=50_000, help="the product's initial stock"
    )

    add_experiment("queue", "stop a process that has 100 waiters").set_defaults(
        experiment=run_queue
    )
    crash_parser = add_experiment("crash", "kill holders, and time the takeover")
    crash_parser.set_defaults(experiment=run_crash)
    crash_parser.add_argument(
        "--kills", type=parse_positive_int, default=100, help="number of holders to kill"
    )

    add_experiment("freeze", "freeze a holder inside a transaction").set_defaults(
        experiment=run_freeze
    )
    add_experiment("outage", "disconnect a holder for 15 s").set_defaults(experiment=run_outage)

    soak_parser = add_experiment(
        "soak", "acquire many locks, and monitor memory, threads and connections"
    )
    soak_parser.set_defaults(experiment=run_soak)
    soak_parser.add_argument(
        "--acquisitions", type=parse_positive_int, default=1_000_000, help="total acquisition count"
    )
    soak_parser.add_argument(
        "--names", type=parse_positive_int, default=100_000, help="distinct lock names"
    )
    soak_parser.add_argument(
        "--retention", type=parse_positive_int, default=600, help="seconds to keep fence rows"
    )

    return parser.parse_args(sys.argv[1:] or ["run"])


if __name__ == "__main__":
    arguments = parse_arguments()
    try:
        sys.exit(0 if arguments.experiment(arguments) else "distlock violated a guarantee.")
    except (MissingProgramError, FileExistsError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
