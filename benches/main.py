"""Measures softhca beside UCX and the machine's floors, and prints a Markdown table of ratios.

Every program runs once a round, in an order that reverses each time, with its client and its server
on a core each. A run gives a mean; the table compares each side's best run.
"""

import argparse
import fnmatch
import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path

from programs import BenchError, Job, Program, Way
from rows import ROWS, Load, Row, Unit

HEADINGS = ["row", "program", "bytes", "way", "softhca", "against", "", "ratio", "target", ""]


@dataclass(frozen=True)
class Measurement:
    """Rows that need the same measurement share it."""

    program: Program
    load: Load
    way: Way | None

    @staticmethod
    def of(program: Program, load: Load, way: Way) -> "Measurement":
        return Measurement(program, load, way if program.on_device else None)

    def take(self, cpus: list[int], quick: bool) -> float:
        iterations = self.load.iterations
        # A system call for each small message is far slower: keep the runs alike in length.
        if self.way is Way.COPIED and self.load.unit is not Unit.BANDWIDTH:
            iterations //= 5
        if quick:
            iterations //= 100
        launchers = self.way.launchers() if self.way else [[], []]
        return self.program.run(Job(self.load.size, iterations, cpus[0], cpus[1], *launchers))


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog=f"rows: {', '.join(row.name for row in ROWS)}",
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="only these rows; * is a wildcard")
    parser.add_argument("--way", choices=[str(way) for way in Way], help="only this way")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument(
        "--cpus",
        type=int,
        nargs=2,
        metavar=("CLIENT", "SERVER"),
        default=sorted(os.sched_getaffinity(0))[-2:],
        help="default: the last two",
    )
    parser.add_argument("--quick", action="store_true", help="one short round, to see that it runs")
    parser.add_argument("--verbose", action="store_true", help="show every run's figure")
    arguments = parser.parse_args()
    for pattern in arguments.rows:
        if not fnmatch.filter([row.name for row in ROWS], pattern):
            parser.error(f"no row matches {pattern}; see --help")
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if len(set(arguments.cpus)) != 2:
        parser.error("two CPUs are needed, because both sides spin")
    if arguments.quick:
        arguments.rounds = 1
    return arguments


def measure(
    lines: list[tuple[Row, Way]], arguments: argparse.Namespace
) -> dict[Measurement, float]:
    """Returns the best figure of each measurement that the lines of the table need."""
    figures: dict[Measurement, list[float]] = {
        Measurement.of(program, row.load, way): []
        for row, way in lines
        for program in (row.ours, row.against)
        if program
    }
    order = list(figures)
    for round_number in range(1, arguments.rounds + 1):
        print(f"round {round_number} of {arguments.rounds}", file=sys.stderr)
        for each in order:
            figure = each.take(arguments.cpus, arguments.quick)
            figures[each].append(figure)
            if arguments.verbose:
                shown = show(each.load.unit.convert(figure, each.load.size), each.load.unit)
                print(f"  {each.program.name:18} {each.way or ''!s:6} {shown}", file=sys.stderr)
        order.reverse()
    return {
        each: each.load.unit.convert(min(runs), each.load.size) for each, runs in figures.items()
    }


def show(figure: float, unit: Unit) -> str:
    decimals = 0 if figure >= 100 else 1 if figure >= 10 else 2
    return f"{figure:,.{decimals}f} {unit.value}"


def cells(row: Row, way: Way, best: dict[Measurement, float]) -> list[str]:
    unit = row.load.unit
    judged = ours = best[Measurement.of(row.ours, row.load, way)]
    comparison = ["", "", ""]
    if row.against:
        theirs = best[Measurement.of(row.against, row.load, way)]
        judged = ours / theirs
        comparison = [row.against.name, show(theirs, unit), f"{judged:.2f}"]

    verdict = ["", ""]
    if (target := row.target(way)) is not None:
        sign, met = (">=", judged >= target) if unit.more_is_better else ("<=", judged <= target)
        verdict = [f"{sign} {target:g}", "met" if met else "MISSED"]

    traffic = [str(row.load.size), str(way)] if row.load.size else ["", ""]
    return [row.name, row.ours.name, *traffic, show(ours, unit), *comparison, *verdict]


def print_table(table: list[list[str]]) -> None:
    widths = [max(3, *map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    for line in table:
        print("|", " | ".join(map(str.ljust, line, widths)), "|")


def describe_machine() -> str:
    model = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return f"{model[1] if model else platform.machine()}, Linux {platform.release()}"


def main() -> None:
    arguments = parse_arguments()
    lines = [
        (row, way)
        for row in ROWS
        if any(fnmatch.fnmatch(row.name, pattern) for pattern in arguments.rows or ["*"])
        for way in row.ways
        if arguments.way in (None, str(way))
    ]
    try:
        best = measure(lines, arguments)
    except BenchError as error:
        sys.exit(f"scripts/bench: {error}")

    client, server = arguments.cpus
    print(f"\n{describe_machine()}; CPUs {client} and {server}; best of {arguments.rounds}.")
    if arguments.quick:
        print("These runs were too short for their figures to mean anything.")
    print()
    print_table([HEADINGS, *(cells(row, way, best) for row, way in lines)])


if __name__ == "__main__":
    main()
