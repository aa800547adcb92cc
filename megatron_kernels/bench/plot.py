"""Draws percent of the limit against width, a panel for each op."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from megatron_kernels.bench.measure import OURS, Measurement

_PANELS_A_ROW = 3


def draw(results: Sequence[Measurement], title: str, path: Path) -> None:
    timed = [result for result in results if result.percent_of_limit is not None]
    panels = list(dict.fromkeys((result.op, result.dtype) for result in timed))
    names = list(dict.fromkeys(result.implementation for result in timed))
    across = min(len(panels), _PANELS_A_ROW)
    down = -(-len(panels) // across)
    figure = Figure(figsize=(max(5 * across, 8), 3.5 * down + 1), layout="constrained")
    lines = {}
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(down, across, number, title=", ".join(panel))
        axes.set(xlabel="row width", ylabel="% of the copy limit", ylim=(0, 110))
        axes.set_xscale("log", base=2)
        axes.axhline(100, color="grey", linewidth=0.5)
        for colour, name in enumerate(names):
            for direction, style in (("forward", "o-"), ("backward", "x--")):
                points = sorted(
                    (r.shape[-1], r.percent_of_limit or 0)
                    for r in timed
                    if (r.op, r.dtype, r.implementation, r.direction) == (*panel, name, direction)
                )
                if points:
                    (lines[f"{name} {direction}"],) = axes.plot(
                        *zip(*points, strict=True),
                        style,
                        color=f"C{colour}",
                        linewidth=2.5 if name == OURS else 1,
                    )
    figure.suptitle(title)
    figure.legend(lines.values(), lines.keys(), loc="outside lower center", ncols=len(names))
    figure.savefig(path, dpi=120)
