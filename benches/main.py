"""Measures softhca beside UCX, TCP and the machine's floors, as Markdown tables and SVG plots.

Every program of a table runs once a round, in an order that reverses each time, with its client and
its server on a core each. A run gives a mean; the table compares each side's best run.
"""

import argparse
import fnmatch
import os
import platform
import re
import sys
from pathlib import Path

from guest import run_in_guest
from measure import Results
from plots import SIZES, Plot
from programs import TARGET, BenchError, Way
from rows import EMULATED, PLOTS, TABLES
from tables import Table

PAGE = TARGET.parent / "docs/performance.md"
PLOT_ROUNDS = 2


def parse_arguments() -> argparse.Namespace:
    names = [row.name for table in [*TABLES, EMULATED] for row in table.rows]
    names += [f"plot-{plot.name}" for plot in PLOTS]
    parser = argparse.ArgumentParser(
        prog="scripts/bench", description=__doc__, epilog=f"rows: {', '.join(names)}"
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="only these rows; * is a wildcard")
    parser.add_argument("--way", choices=[str(way) for way in Way], help="only this way's rows")
    parser.add_argument("--rounds", type=int, help="default: 1 to 8, by table")
    parser.add_argument(
        "--cpus",
        type=int,
        nargs=2,
        metavar=("CLIENT", "SERVER"),
        default=sorted(os.sched_getaffinity(0))[-2:],
        help="default: the last two",
    )
    parser.add_argument("--quick", action="store_true", help="only see that everything runs")
    parser.add_argument("--verbose", action="store_true", help="show every run's figures")
    parser.add_argument(
        "--record",
        action="store_true",
        help="put the plots, and each table whose rows all ran, in docs/",
    )
    parser.add_argument(
        "--emulated",
        action="store_true",
        help="compare with Soft-RoCE instead (the rxe-* rows), both inside a QEMU guest",
    )
    parser.add_argument("--in-guest", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for pattern in arguments.rows:
        if not fnmatch.filter(names, pattern):
            parser.error(f"no row matches {pattern}; see --help")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if len(set(arguments.cpus)) != 2:
        parser.error("two CPUs are needed, because both sides spin")
    if arguments.quick and arguments.record:
        parser.error("the figures of --quick mean nothing, so they cannot be recorded")
    if arguments.quick:
        arguments.rounds = 1
    return arguments


def is_chosen(name: str, arguments: argparse.Namespace) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in arguments.rows or ["*"])


def record(name: str, markdown: str) -> None:
    """Replaces what lies between the page's two marks for `name`."""
    opening, closing = f"<!-- {name} -->\n", f"<!-- /{name} -->\n"
    before, _, rest = PAGE.read_text().partition(opening)
    _, found, after = rest.partition(closing)
    if not found:
        raise BenchError(f"{PAGE} has no place for {name}")
    PAGE.write_text(f"{before}{opening}\n{markdown}\n{closing}{after}")


def run_table(table: Table, arguments: argparse.Namespace, results: Results) -> None:
    every = [(row, way) for row in table.rows for way in row.ways]
    lines = [
        (row, way)
        for row, way in every
        if is_chosen(row.name, arguments) and arguments.way in (None, str(way))
    ]
    if not lines:
        return
    measurements = (each for row, way in lines for each in row.measurements(way))
    results.take(table.name, measurements, arguments.rounds or table.rounds, table.anywhere)
    markdown = table.markdown(lines, results)
    if not arguments.quick:
        print(f"\n{markdown}", flush=True)
    if arguments.record and lines == every:
        record(table.name, markdown)


def run_plot(plot: Plot, arguments: argparse.Namespace, results: Results) -> None:
    if arguments.way or not is_chosen(f"plot-{plot.name}", arguments):
        return
    sizes = SIZES[-1:] if arguments.quick else SIZES
    results.take(f"plot-{plot.name}", plot.measurements(sizes), arguments.rounds or PLOT_ROUNDS)
    svg = plot.svg(sizes, results)
    if not arguments.quick:
        file = (PAGE.parent if arguments.record else TARGET / "benches") / f"{plot.name}.svg"
        file.write_text(svg)
        print(f"Drew {file}", flush=True)


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    processor = model[1] if model else platform.machine()
    kernel = re.split(r"[^\d.]", platform.release())[0]
    return f"{processor}, {os.cpu_count()} CPUs, Linux {kernel}.\n"


def main() -> None:
    arguments = parse_arguments()
    results = Results(tuple(arguments.cpus), arguments.quick, arguments.verbose)
    if arguments.in_guest:
        run_table(EMULATED, arguments, results)
        return
    print(describe_machine(), flush=True)
    if arguments.emulated:
        run_in_guest(sys.argv[1:])
        return
    parts: list[Table | Plot] = [*TABLES, *PLOTS]
    failures = []
    for part in parts:
        try:
            if isinstance(part, Table):
                run_table(part, arguments, results)
            else:
                run_plot(part, arguments, results)
        except BenchError as error:
            failures.append(f"{part.name}: {error}")
    if arguments.record:
        record("machine", describe_machine())
    if failures:
        raise BenchError("\n".join(failures))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(f"scripts/bench: {error}")
