import argparse
import gc
from dataclasses import replace
from pathlib import Path
from time import monotonic

from . import plot, report
from .definitions import DISTLOCK
from .environment import start_environment
from .publish import publish_results
from .results import Result
from .rows import ROWS


def main() -> int:
    rows = {row.name: row for row in ROWS}
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description="Measure distlock against its peers.",
        epilog="rows:\n" + "\n".join(f"  {row.name:15}{row.title}" for row in ROWS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="the rows to run (default: all)")
    parser.add_argument("--quick", action="store_true", help="one short round, for tuning")
    parser.add_argument("--alone", action="store_true", help="skip the peer libraries, for tuning")
    parser.add_argument("--plot", type=Path, metavar="FILE.png", help="also draw the results")
    parser.add_argument(
        "--publish", action="store_true", help="write to docs/internals/benchmarks.md"
    )
    options = parser.parse_args()
    if options.publish and (options.rows or options.quick or options.alone):
        parser.error("--publish replaces every result, so it excludes ROW, --quick and --alone.")
    if unknown_names := [name for name in options.rows if name not in rows]:
        parser.error(f"unknown row {unknown_names[0]!r}. Choose from {', '.join(rows)}.")

    # Freeze the heap, or each forked trial would copy every page at its first full collection.
    gc.freeze()
    results = []
    with start_environment() as environment:
        for name in options.rows or rows:
            row = rows[name]
            if options.alone:
                row = replace(
                    row,
                    entries=[
                        entry for entry in row.entries if entry.kind in ("distlock", "reference")
                    ],
                )
            start_time = monotonic()
            results.append(Result(row, environment.run_row(row, options.quick)))
            print(
                f"{report.format_details(results[-1])}\n\nTook {monotonic() - start_time:.0f} s.\n",
                flush=True,
            )
        versions = environment.get_versions()
    print(report.format_summary(results))
    if options.plot:
        plot.plot_results(results, options.plot)
    if options.publish:
        publish_results(results, versions)
    return 0 if all(result.is_valid(DISTLOCK) for result in results) else 1
