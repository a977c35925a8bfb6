"""Takes the measurements that tables and plots ask for, in alternating rounds."""

import enum
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass

from programs import Job, Own, Program, Way


def scaled(figure: float, step: int, units: list[str]) -> str:
    """With three digits, in the largest unit that leaves a whole part."""
    while abs(figure) >= step and len(units) > 1:
        figure, units = figure / step, units[1:]
    digits = f"{figure:.0f}" if abs(figure) >= 99.95 else f"{figure:#.3g}"
    return f"{digits if figure else 0} {units[0]}".strip()


def show_size(size: int) -> str:
    power = min((size.bit_length() - 1) // 10, 3)
    return f"{size / 1024**power:g} {['B', 'KiB', 'MiB', 'GiB'][power]}"


class Unit(enum.Enum):
    TIME = enum.auto()
    BANDWIDTH = enum.auto()
    RATE = enum.auto()
    MEMORY = enum.auto()
    CPU = enum.auto()
    COUNT = enum.auto()

    def pick(self, figures: list[float], size: int) -> float:
        """Noise only adds to a time, so the least counts. Of anything else, the most does."""
        match self:
            case Unit.TIME:
                return min(figures)
            case Unit.BANDWIDTH:
                return size / min(figures)
            case Unit.RATE:
                return 1e3 / min(figures)
            case _:
                return max(figures)

    def show(self, figure: float) -> str:
        match self:
            case Unit.TIME:
                return scaled(figure, 1000, ["ns", "µs", "ms", "s"])
            case Unit.BANDWIDTH:
                return scaled(figure * 1e6, 1000, ["kB/s", "MB/s", "GB/s"])
            case Unit.RATE:
                return scaled(figure * 1000, 1000, ["k/s", "M/s"])
            case Unit.MEMORY:
                return scaled(figure, 1024, ["B", "KiB", "MiB", "GiB"])
            case Unit.CPU:
                return f"{figure * 100:.2f}% CPU"
            case Unit.COUNT:
                return f"{figure:.0f}"

    @property
    def more_is_better(self) -> bool:
        return self in (Unit.BANDWIDTH, Unit.RATE)


@dataclass(frozen=True)
class Measurement:
    """Rows that need the same measurement share it."""

    program: Program
    size: int
    iterations: int
    way: Way | None

    @staticmethod
    def of(program: Program, size: int, iterations: int, way: Way) -> "Measurement":
        return Measurement(program, size, iterations, way if program.on_device else None)

    def take(self, cpus: tuple[int, int], quick: bool) -> list[float]:
        # perftest wants at least five.
        iterations = max(self.iterations // 1000, 5) if quick else self.iterations
        return self.program.run(Job(self.size, iterations, cpus, self.way))


PROBE = Measurement(Own("floors", "cache_line", on_device=False), 8, 20_000, None)


@dataclass(frozen=True)
class Run:
    figures: list[float]
    # What a cache line took to cross between the CPUs, just before and just after.
    distances: tuple[float, float]

    def was_at(self, distance: float) -> bool:
        return all(is_alike(each, distance) for each in self.distances)


def is_alike(first: float, second: float) -> bool:
    return max(first, second) <= 1.6 * min(first, second)


class Results:
    """The runs of each measurement.

    A hypervisor moves virtual CPUs apart and together, which can treble a figure. Unless
    `anywhere`, runs count only if the CPUs were as close as for those they are compared with.
    """

    def __init__(self, cpus: tuple[int, int], quick: bool, verbose: bool) -> None:
        self.cpus, self.quick, self.verbose, self.anywhere = cpus, quick, verbose, False
        self.runs: dict[Measurement, list[Run]] = {}

    def distance(self) -> float:
        return 0 if self.anywhere else PROBE.take(self.cpus, quick=False)[0]

    def run(self, each: Measurement) -> None:
        before, figures, after = self.distance(), each.take(self.cpus, self.quick), self.distance()
        self.runs[each].append(Run(figures, (before, after)))
        if self.verbose:
            what = f"{each.program.name}, {each.iterations} x {each.size} B, {each.way or 'bare'}:"
            shown = " ".join(f"{figure:.1f}" for figure in figures)
            where = "" if self.anywhere else f"  (cache line: {before:.0f}, {after:.0f})"
            say(f"  {what:60} {shown:>12}{where}")

    def take(
        self, title: str, measurements: Iterable[Measurement], rounds: int, anywhere: bool = False
    ) -> None:
        self.anywhere = anywhere or self.quick
        self.runs = {each: [] for each in measurements}
        order, start = list(self.runs), time.monotonic()
        for number in range(1, rounds + 1):
            say(f"{title}: round {number} of {rounds}")
            for each in order:
                self.run(each)
            order.reverse()
        self.keep_comparable(title, patience=(time.monotonic() - start) / 4)

    def keep_comparable(self, title: str, patience: float) -> None:
        """Keeps the runs at the closest distance that was usual, and makes up those missing."""
        distances = sorted(max(run.distances) for runs in self.runs.values() for run in runs)
        usual, deadline = distances[len(distances) // 5], time.monotonic() + patience
        for each, runs in self.runs.items():
            while not any(run.was_at(usual) for run in runs) and time.monotonic() < deadline:
                if is_alike(self.distance(), usual):
                    self.run(each)
            if comparable := [run for run in runs if run.was_at(usual)]:
                self.runs[each] = comparable
            else:
                say(f"{title}: WARNING: the CPUs had moved in every run of {each.program.name}")
        if usual:
            say(f"{title}: a cache line took {usual:.0f} ns to cross")

    def figure(self, measurement: Measurement, unit: Unit, index: int = 0) -> float:
        return unit.pick([run.figures[index] for run in self.runs[measurement]], measurement.size)


def say(line: str) -> None:
    print(line, file=sys.stderr)
