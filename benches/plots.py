"""Figures over message size, drawn as SVG with logarithmic axes."""

import math
from dataclasses import dataclass

from measure import Measurement, Results, Unit, show_size
from programs import Program, Ucx, Way

SIZES = [8, 64, 512, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20]

WIDTH, HEIGHT = 760, 360
LEFT, RIGHT, TOP, BOTTOM = 76, 590, 36, 316
LINE_HEIGHT = 15
END, MIDDLE = 'text-anchor="end"', 'text-anchor="middle"'

# Middle tones on a clear ground, which show on both light and dark pages.
INK = "#7d8590"
COLOURS = {Way.MAPPED: "#2f81f7", Way.COPIED: "#1f9d55", Way.WIRE: "#d9730d", None: INK}
DASHES = ["7 4", "2 4"]


@dataclass(frozen=True)
class Series:
    label: str
    program: Program
    way: Way | None = None

    def at(self, size: int) -> Measurement:
        # Some tens of milliseconds at each size: a message costs as much as so many more bytes.
        fast = self.way is Way.MAPPED or isinstance(self.program, Ucx)
        overhead = 2 << 10 if fast else 32 << 10
        return Measurement(self.program, size, (200 << 20) // (size + overhead), self.way)


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    unit: Unit
    series: list[Series]

    def measurements(self, sizes: list[int]) -> list[Measurement]:
        return [series.at(size) for size in sizes for series in self.series]

    def svg(self, sizes: list[int], results: Results) -> str:
        curves = [[results.figure(s.at(size), self.unit) for size in sizes] for s in self.series]
        low = math.floor(math.log10(min(map(min, curves))))
        high = math.floor(math.log10(max(map(max, curves)))) + 1

        def x(size: int) -> int:
            return round(LEFT + (RIGHT - LEFT) * math.log(size / SIZES[0], SIZES[-1] / SIZES[0]))

        def y(figure: float) -> int:
            return round(BOTTOM - (BOTTOM - TOP) * (math.log10(figure) - low) / (high - low))

        parts = [text(LEFT, 20, self.title, 'font-size="15" font-weight="bold"')]
        grid = ""
        for power in range(low, high + 1):
            number, unit = self.unit.show(10.0**power).split()
            grid += f"M{LEFT} {y(10**power)}H{RIGHT}"
            parts.append(text(LEFT - 8, y(10**power) + 4, f"{float(number):g} {unit}", END))
        for size in sizes:
            grid += f"M{x(size)} {TOP}V{BOTTOM}"
            parts.append(text(x(size), BOTTOM + 18, show_size(size), MIDDLE))
        parts.append(text((LEFT + RIGHT) // 2, BOTTOM + 38, "message size", MIDDLE))
        parts.append(f'<path d="{grid}" stroke="{INK}" opacity=".25"/>')

        dashes = iter(DASHES)
        label_heights = spread([y(curve[-1]) + 4 for curve in curves])
        for series, curve, height in zip(self.series, curves, label_heights, strict=True):
            colour = COLOURS[series.way]
            points = " ".join(f"{x(s)},{y(f)}" for s, f in zip(sizes, curve, strict=True))
            style = f'fill="none" stroke="{colour}" stroke-width="2"'
            if not series.way:
                style += f' stroke-dasharray="{next(dashes)}"'
            parts.append(f'<polyline points="{points}" {style}/>')
            parts.append(f'<path d="M{RIGHT + 8} {height - 4}h18" {style}/>')
            parts.append(text(RIGHT + 31, height, series.label, f'fill="{colour}"'))

        return "\n".join([
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{HEIGHT}"',
            f' viewBox="0 0 {WIDTH} {HEIGHT}"',
            f' font-family="sans-serif" font-size="12" fill="{INK}">',
            f"<title>{self.title}</title>",
            *parts,
            "</svg>\n",
        ])  # fmt: skip


def text(x: int, y: int, words: str, attributes: str) -> str:
    return f'<text x="{x}" y="{y}" {attributes}>{words}</text>'


def spread(heights: list[int]) -> list[int]:
    """Moves labels down until none covers another."""
    moved, free = list(heights), 0
    for index in sorted(range(len(heights)), key=heights.__getitem__):
        moved[index] = max(heights[index], free)
        free = moved[index] + LINE_HEIGHT
    return moved
