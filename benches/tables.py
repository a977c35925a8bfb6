"""The two kinds of table: softhca against something else, and against itself at a larger size."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from measure import Measurement, Results, Unit, show_size
from programs import Program, Way

LOCAL = (Way.MAPPED, Way.COPIED)


@dataclass(frozen=True)
class Load:
    unit: Unit
    size: int
    iterations: int
    # Where a system call for each message is far slower, fewer keep the runs alike in length.
    copied_iterations: int | None = None
    # Which of the program's figures.
    index: int = 0


@dataclass(frozen=True)
class Row:
    """softhca's figure, on each way, over that of `against`."""

    HEADINGS: ClassVar = "row|program|size|way|softhca|against||ratio|target|"

    name: str
    load: Load
    ours: Program
    against: Program | None = None
    # The worst ratio that meets the goal; with nothing to compare with, the worst figure.
    target: float | None = None
    # The same, for one way alone.
    mapped: float | None = None
    copied: float | None = None
    ways: tuple[Way, ...] = LOCAL

    def measurements(self, way: Way) -> list[Measurement]:
        load = self.load
        fewer = load.copied_iterations if way is Way.COPIED else None
        return [
            Measurement.of(
                each, load.size, fewer if fewer and each.on_device else load.iterations, way
            )
            for each in (self.ours, self.against)
            if each
        ]

    def cells(self, way: Way, results: Results) -> list[str]:
        unit, size = self.load.unit, self.load.size
        figures = [results.figure(each, unit, self.load.index) for each in self.measurements(way)]
        judged, comparison = figures[0], ["", "", ""]
        if self.against:
            judged /= figures[1]
            comparison = [self.against.name, unit.show(figures[1]), show_ratio(judged)]

        verdict = ["", ""]
        target = {Way.MAPPED: self.mapped, Way.COPIED: self.copied}.get(way) or self.target
        if target is not None:
            sign, met = ("≥", judged >= target) if unit.more_is_better else ("≤", judged <= target)
            verdict = [f"{sign} {target if self.against else unit.show(target)}", show_verdict(met)]

        traffic = [show_size(size), str(way)] if size else ["", ""]
        return [self.name, self.ours.name, *traffic, unit.show(figures[0]), *comparison, *verdict]


@dataclass(frozen=True)
class Growth:
    """The time and the memory of a job at two sizes, and how the cost of one item changes."""

    HEADINGS: ClassVar = "row|way|count|time|memory|count|time|memory|time each|memory each|"
    # A cost that grows as the count does gives 1. The rest is for noise, and for caches.
    TARGET: ClassVar = 1.25

    name: str
    program: Program
    counts: tuple[int, int]
    what: str
    ways: tuple[Way, ...] = LOCAL
    # All to all, the items are the pairs.
    pairs: bool = False

    def measurements(self, way: Way) -> list[Measurement]:
        return [Measurement.of(self.program, 8, count, way) for count in self.counts]

    def cells(self, way: Way, results: Results) -> list[str]:
        cells, each = [self.name, str(way)], []
        for count, run in zip(self.counts, self.measurements(way), strict=True):
            time, memory = results.figure(run, Unit.TIME), results.figure(run, Unit.MEMORY, 1)
            cells += [f"{count:,} {self.what}", Unit.TIME.show(time), Unit.MEMORY.show(memory)]
            items = count * (count - 1) if self.pairs else count
            each.append((time / items, max(memory, 1) / items))
        ratios = [large / small for small, large in zip(*each, strict=True)]
        return [*cells, *map(show_ratio, ratios), show_verdict(max(ratios) <= self.TARGET)]


@dataclass(frozen=True)
class Table:
    """`name` marks its place in docs/performance.md."""

    name: str
    rounds: int
    rows: Sequence[Row] | Sequence[Growth]
    # Whether its figures hold however far apart the CPUs are.
    anywhere: bool = False

    def markdown(self, lines: Sequence[tuple[Row | Growth, Way]], results: Results) -> str:
        table = [self.rows[0].HEADINGS.split("|"), *(row.cells(way, results) for row, way in lines)]
        columns = []
        for heading, *cells in zip(*table, strict=True):
            if any(cells):
                width = max(3, len(heading), *map(len, cells))
                columns.append([cell.ljust(width) for cell in (heading, "-" * width, *cells)])
        return "".join(f"| {' | '.join(line)} |\n" for line in zip(*columns, strict=True))


def show_ratio(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 10 else 1 if ratio < 100 else 0}f}"


def show_verdict(met: bool) -> str:
    return "met" if met else "MISSED"
