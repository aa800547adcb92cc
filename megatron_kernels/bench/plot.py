"""The plot of svg.py as a PNG or PDF, through matplotlib."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from megatron_kernels.bench import svg
from megatron_kernels.bench.measure import OURS, Measurement

_PANELS_A_ROW = 3
_STYLES = {"forward": "o-", "backward": "x--"}


def draw(results: Sequence[Measurement], title: str, path: Path) -> None:
    panels = svg.panels(results)
    names = list(dict.fromkeys(name for lines in panels.values() for name, _ in lines))
    across = min(len(panels), _PANELS_A_ROW)
    down = -(-len(panels) // across)
    figure = Figure(figsize=(max(5 * across, 8), 3.5 * down + 1), layout="constrained")
    legend = {}
    for number, (panel, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(down, across, number, title=panel)
        axes.set(xlabel="row width", ylabel="% of the copy limit", ylim=(0, 110))
        axes.set_xscale("log", base=2)
        axes.axhline(100, color="grey", linewidth=0.5)
        for (name, direction), points in lines.items():
            (legend[f"{name} {direction}"],) = axes.plot(
                *zip(*points, strict=True),
                _STYLES[direction],
                color=f"C{names.index(name)}",
                linewidth=2.5 if name == OURS else 1,
            )
    figure.suptitle(title)
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(names))
    figure.savefig(path, dpi=120)
