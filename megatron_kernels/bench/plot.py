"""Plots percent of the limit against width, with a panel for each op.

The plot is laid out once, as lines, dots and labels. SVG needs no library, so that `report` works
wherever torch does. matplotlib paints the same shapes into a PNG or a PDF.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import NamedTuple

from megatron_kernels.bench.measure import OURS, Measurement

Place = tuple[float, float]  # in points from the top left corner
Curves = dict[tuple[str, str], list[tuple[int, float]]]  # by implementation and direction

_ACROSS = 3
_PANEL_WIDTH, _PANEL_HEIGHT = 400, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 375, 30, 215  # of the axes, in a panel
_HEADER = 70
_HIGHEST = 120  # percent
_COLOURS = ("#0072b2", "#999999", "#e69f00", "#009e73", "#d55e00", "#cc79a7")  # Okabe and Ito's


class Line(NamedTuple):
    places: Sequence[Place]
    colour: str
    thickness: float = 1
    dashed: bool = False


class Dot(NamedTuple):
    place: Place
    colour: str
    fill: str


class Label(NamedTuple):
    place: Place
    text: str
    anchor: str = "middle"
    size: int = 12


Shape = Line | Dot | Label


@dataclass(frozen=True)
class Plot:
    width: int
    height: int
    shapes: list[Shape]

    def svg(self) -> str:
        size = f'width="{self.width}" height="{self.height}"'
        head = (
            f'<svg xmlns="http://www.w3.org/2000/svg" {size} '
            f'viewBox="0 0 {self.width} {self.height}" font-family="sans-serif">'
        )
        background = f'<rect {size} fill="white"/>'
        return "\n".join([head, background, *map(_element, self.shapes), "</svg>\n"])

    def save(self, path: Path) -> None:
        if path.suffix.lower() == ".svg":
            path.write_text(self.svg(), encoding="utf-8")
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(self.width / 72, self.height / 72))
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, self.width), ylim=(self.height, 0))
        axes.set_axis_off()
        for shape in self.shapes:
            match shape:
                case Line(places, colour, thickness, dashed):
                    style = "--" if dashed else "-"
                    axes.plot(*zip(*places, strict=True), style, color=colour, linewidth=thickness)
                case Dot(place, colour, fill):
                    axes.plot(*place, "o", color=colour, markerfacecolor=fill)
                case Label(place, text, anchor, size):
                    side = {"start": "left", "middle": "center", "end": "right"}[anchor]
                    axes.text(*place, text, horizontalalignment=side, size=size)
        figure.savefig(path, dpi=100)


def _element(shape: Shape) -> str:
    match shape:
        case Line(places, colour, thickness, dashed):
            points = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
            return (
                f'<polyline points="{points}" fill="none" stroke="{colour}" '
                f'stroke-width="{thickness}" stroke-dasharray="{"5 3" if dashed else "none"}"/>'
            )
        case Dot((x, y), colour, fill):
            return f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{fill}" stroke="{colour}"/>'
    (x, y), text, anchor, size = shape
    look = f'text-anchor="{anchor}" font-size="{size}"'
    return f'<text x="{x:.1f}" y="{y:.1f}" {look}>{escape(text)}</text>'


def draw(results: Sequence[Measurement], title: str) -> Plot:
    panels: dict[str, Curves] = {}
    for result in results:
        if result.percent_of_limit is not None:
            curves = panels.setdefault(f"{result.op}, {result.dtype}", {})
            points = curves.setdefault((result.implementation, result.direction), [])
            points.append((result.shape[-1], result.percent_of_limit))
    names = dict.fromkeys([OURS, *(name for curves in panels.values() for name, _ in curves)])
    colours = {name: _COLOURS[number % len(_COLOURS)] for number, name in enumerate(names)}
    width = _ACROSS * _PANEL_WIDTH
    shapes: list[Shape] = [Label((width / 2, 24), title, size=16)]
    shapes += _legend(colours) if panels else [Label((width / 2, 50), "Nothing has been timed.")]
    for number, (name, curves) in enumerate(panels.items()):
        row, column = divmod(number, _ACROSS)
        corner = column * _PANEL_WIDTH, _HEADER + row * _PANEL_HEIGHT
        shapes += _panel(corner, name, curves, colours)
    return Plot(width, _HEADER + math.ceil(len(panels) / _ACROSS) * _PANEL_HEIGHT, shapes)


def _legend(colours: dict[str, str]) -> Iterator[Shape]:
    entries = [(name, colour, "forward") for name, colour in colours.items()]
    entries += [(direction, "black", direction) for direction in ("forward", "backward")]
    x = _LEFT
    for label, colour, direction in entries:
        yield from _series([(x, 50), (x + 20, 50)], colour, direction, label == OURS)
        yield Label((x + 28, 54), label, "start")
        x += 60 + 7 * len(label)


def _panel(corner: Place, title: str, curves: Curves, colours: dict[str, str]) -> Iterator[Shape]:
    left, right = corner[0] + _LEFT, corner[0] + _RIGHT
    top, bottom = corner[1] + _TOP, corner[1] + _BOTTOM
    widths = sorted({width for points in curves.values() for width, _ in points})
    low, high = math.log2(widths[0]) - 0.3, math.log2(widths[-1]) + 0.3

    def x(width: int) -> float:
        return left + (right - left) * (math.log2(width) - low) / (high - low)

    def y(percent: float) -> float:
        return bottom - (bottom - top) * min(percent, _HIGHEST) / _HIGHEST

    yield Label(((left + right) / 2, top - 8), title, size=14)
    yield Label(((left + right) / 2, bottom + 32), "% of the copy limit, by row width")
    for percent in range(0, _HIGHEST + 1, 20):
        colour = "#666666" if percent in (0, 100) else "#e5e5e5"
        yield Line([(left, y(percent)), (right, y(percent))], colour)
        yield Label((left - 6, y(percent) + 4), f"{percent}%", "end")
    labelled = -math.inf
    for width in sorted(widths, key=lambda width: width + 2 * (width % 2)):  # 2048 before 2047
        if x(width) - labelled > 40:
            labelled = x(width)
            yield Label((labelled, bottom + 16), str(width))
    for (name, direction), points in reversed(curves.items()):  # ours on top
        # An odd width takes another kernel than its neighbours, so no line leads to it.
        even = sorted(point for point in points if point[0] % 2 == 0)
        for joined in (even, *([point] for point in points if point not in even)):
            places = [(x(width), y(percent)) for width, percent in joined]
            yield from _series(places, colours[name], direction, name == OURS)


def _series(places: Sequence[Place], colour: str, direction: str, bold: bool) -> Iterator[Shape]:
    is_backward = direction == "backward"
    if len(places) > 1:
        yield Line(places, colour, 2.5 if bold else 1, is_backward)
    yield from (Dot(place, colour, "white" if is_backward else colour) for place in places)
