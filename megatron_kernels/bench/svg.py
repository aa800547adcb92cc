"""Draws percent of the limit against width, a panel for each op. It needs no plotting library."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from megatron_kernels.bench.measure import OURS, Measurement

Points = list[tuple[int, float]]  # widths in order, each with its percent of the limit
Lines = dict[tuple[str, str], Points]  # by implementation and direction

_ACROSS = 3
_PANEL_WIDTH, _PANEL_HEIGHT = 400, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 60, 375, 30, 215  # of the axes, in a panel
_HEADER = 70
_HIGHEST = 120  # percent
_COLOURS = ("#0072b2", "#999999", "#e69f00", "#009e73", "#d55e00", "#cc79a7")  # Okabe and Ito's
_DASHES = {"forward": "none", "backward": "5 3"}


def panels(results: Sequence[Measurement]) -> dict[str, Lines]:
    """By title."""
    found: dict[str, Lines] = {}
    for result in results:
        if result.percent_of_limit is not None:
            lines = found.setdefault(f"{result.op}, {result.dtype}", {})
            points = lines.setdefault((result.implementation, result.direction), [])
            points.append((result.shape[-1], result.percent_of_limit))
            points.sort()
    return found


def draw(results: Sequence[Measurement], title: str) -> str:
    drawn = panels(results)
    names = dict.fromkeys([OURS, *(name for lines in drawn.values() for name, _ in lines)])
    colours = {name: _COLOURS[number % len(_COLOURS)] for number, name in enumerate(names)}
    width = _ACROSS * _PANEL_WIDTH
    height = _HEADER + math.ceil(len(drawn) / _ACROSS) * _PANEL_HEIGHT
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        _text(width / 2, 24, title, 'font-size="16"'),
        *(_legend(colours) if drawn else [_text(width / 2, 50, "Nothing has been timed.")]),
    ]
    for number, (name, lines) in enumerate(drawn.items()):
        row, column = divmod(number, _ACROSS)
        corner = f"{column * _PANEL_WIDTH} {_HEADER + row * _PANEL_HEIGHT}"
        parts += [f'<g transform="translate({corner})">', *_panel(name, lines, colours), "</g>"]
    return "\n".join([*parts, "</svg>\n"])


def _legend(colours: dict[str, str]) -> Iterator[str]:
    entries = [(name, colour, "forward") for name, colour in colours.items()]
    entries += [(direction, "black", direction) for direction in _DASHES]
    x = _LEFT
    for label, colour, direction in entries:
        yield from _series([(x, 50), (x + 20, 50)], colour, direction, label == OURS)
        yield _text(x + 28, 54, label, anchor="start")
        x += 60 + 7 * len(label)


def _panel(title: str, lines: Lines, colours: dict[str, str]) -> Iterator[str]:
    widths = sorted({width for points in lines.values() for width, _ in points})
    low, high = math.log2(widths[0]) - 0.3, math.log2(widths[-1]) + 0.3

    def x(width: int) -> float:
        return _LEFT + (_RIGHT - _LEFT) * (math.log2(width) - low) / (high - low)

    def y(percent: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * min(percent, _HIGHEST) / _HIGHEST

    middle = (_LEFT + _RIGHT) / 2
    yield _text(middle, _TOP - 8, title, 'font-weight="bold"')
    yield _text(middle, _BOTTOM + 32, "row width")
    yield _text(-(_TOP + _BOTTOM) / 2, 22, "% of the copy limit", 'transform="rotate(-90)"')
    for percent in range(0, _HIGHEST + 1, 20):
        colour = "#666666" if percent in (0, 100) else "#e5e5e5"
        yield f'<path d="M{_LEFT} {y(percent):.1f}H{_RIGHT}" stroke="{colour}"/>'
        yield _text(_LEFT - 6, y(percent) + 4, str(percent), anchor="end")
    labelled = -math.inf
    for width in sorted(widths, key=lambda width: width + 2 * (width % 2)):  # 2048 before 2047
        if x(width) - labelled > 40:
            labelled = x(width)
            yield _text(labelled, _BOTTOM + 16, str(width))
    for (name, direction), points in reversed(lines.items()):  # ours on top
        # An odd width takes another kernel than its neighbours, so no line leads to it.
        even = [point for point in points if point[0] % 2 == 0]
        for joined in (even, *([point] for point in points if point not in even)):
            places = [(x(width), y(percent)) for width, percent in joined]
            yield from _series(places, colours[name], direction, name == OURS)


def _series(
    places: Sequence[tuple[float, float]], colour: str, direction: str, bold: bool
) -> Iterator[str]:
    points = " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
    yield (
        f'<polyline points="{points}" fill="none" stroke="{colour}" '
        f'stroke-width="{2.5 if bold else 1}" stroke-dasharray="{_DASHES[direction]}"/>'
    )
    fill = colour if direction == "forward" else "white"
    for x, y in places:
        yield f'<circle cx="{x:.1f}" cy="{y:.1f}" r="3" fill="{fill}" stroke="{colour}"/>'


def _text(x: float, y: float, text: str, attributes: str = "", anchor: str = "middle") -> str:
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"'
    return f"<text {place} {attributes}>{escape(text)}</text>"
