"""Takes the measurements that tables and plots ask for, in alternating rounds."""

import enum
import sys
from collections.abc import Iterable
from dataclasses import dataclass

from programs import Job, Program, Way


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


class Results:
    """Every figure that each measurement has given."""

    def __init__(self, cpus: tuple[int, int], quick: bool, verbose: bool) -> None:
        self.cpus, self.quick, self.verbose = cpus, quick, verbose
        self.runs: dict[Measurement, list[list[float]]] = {}

    def take(self, title: str, measurements: Iterable[Measurement], rounds: int) -> None:
        order = [each for each in dict.fromkeys(measurements) if each not in self.runs]
        for number in range(1, rounds + 1):
            print(f"{title}: round {number} of {rounds}", file=sys.stderr)
            for each in order:
                figures = each.take(self.cpus, self.quick)
                self.runs.setdefault(each, []).append(figures)
                if self.verbose:
                    what = f"{each.program.name}, {each.iterations} x {each.size} B"
                    print(f"  {what:50} {each.way or ''!s:6}", *figures, file=sys.stderr)
            order.reverse()

    def figure(self, measurement: Measurement, unit: Unit, index: int = 0) -> float:
        return unit.pick([run[index] for run in self.runs[measurement]], measurement.size)
