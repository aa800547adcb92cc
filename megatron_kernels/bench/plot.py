"""Plots percent of the limit against width, with a panel for each op."""

import io
import math
from collections.abc import Sequence

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from megatron_kernels.bench.measure import DIRECTIONS, OURS, Measurement

Curves = dict[tuple[str, str], list[tuple[int, float]]]  # by implementation and direction

_ACROSS = 3
_COLOURS = ("#0072b2", "#999999", "#e69f00", "#009e73", "#d55e00", "#cc79a7")  # Okabe and Ito's
_LOOKS: dict[str, dict] = {
    "forward": {"marker": "o", "markersize": 4},
    "backward": {"marker": "o", "markersize": 4, "linestyle": "--", "markerfacecolor": "white"},
}


def draw(results: Sequence[Measurement], title: str) -> Figure:
    panels: dict[str, Curves] = {}
    for result in results:
        if result.percent_of_limit is not None:
            curves = panels.setdefault(f"{result.op}, {result.dtype}", {})
            points = curves.setdefault((result.implementation, result.direction), [])
            points.append((result.shape[-1], result.percent_of_limit))
    names = dict.fromkeys([OURS, *(name for curves in panels.values() for name, _ in curves)])
    colours = {name: _COLOURS[number % len(_COLOURS)] for number, name in enumerate(names)}

    rows = math.ceil(len(panels) / _ACROSS)
    height = 1 + 2.8 * rows  # inches
    figure = Figure(figsize=(12, height))
    if panels:  # fixed margins, since an automatic layout doubles the time to draw
        figure.subplots_adjust(left=0.06, right=0.97, bottom=0.55 / height, top=1 - 1.1 / height)
        figure.subplots_adjust(wspace=0.22, hspace=0.45)
    figure.suptitle(title if panels else f"{title}. Nothing has been timed.", y=1 - 0.1 / height)
    for number, (name, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, min(_ACROSS, len(panels)), number)
        axes.set_title(name, size=10, y=1)
        _draw_panel(axes, curves, colours)
    key = [Line2D([], [], color=colour, label=name) for name, colour in colours.items()]
    key += [Line2D([], [], color="black", label=way, **_LOOKS[way]) for way in DIRECTIONS]
    below_title = (0.5, 1 - 0.55 / height)
    figure.legend(handles=key, loc="center", bbox_to_anchor=below_title, ncols=len(key))
    return figure


def svg(figure: Figure) -> str:
    text = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):  # labels stay text, which can be searched
        figure.savefig(text, format="svg")
    return text.getvalue()


def _draw_panel(axes: Axes, curves: Curves, colours: dict[str, str]) -> None:
    for (name, direction), points in reversed(curves.items()):  # ours on top
        look = {**_LOOKS[direction], "color": colours[name], "linewidth": 2 if name == OURS else 1}
        # An odd width takes another kernel than its neighbours, so no line leads to it.
        even = sorted(point for point in points if point[0] % 2 == 0)
        odd = [[point] for point in points if point[0] % 2]
        for joined in filter(None, [even, *odd]):
            axes.plot(*zip(*joined, strict=True), **look)
    axes.axhline(100, color="#666666", linewidth=0.8, zorder=1.8)  # over the grid
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(xlabel="row width", ylabel="% of the copy limit")
    axes.set_ylim(0, max(120, axes.get_ylim()[1]))
    axes.grid(color="#e5e5e5")
