"""Line charts and stacked bars. Colours come from the style sheet, so they follow dark mode."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from laggard.reports.page.markup import Markup, tag

WIDTH, HEIGHT = 440, 210
LEFT, RIGHT, TOP, BOTTOM = 56, 26, 10, 24
COLOURS = 8
MAX_DOTS = 70  # A longer line gets a dot only where a point stands alone.

Line = Sequence[Sequence[tuple[float, float]]]  # Stretches of points, with a break between them.


class Axis(NamedTuple):
    low: float
    high: float
    ticks: Mapping[float, str]
    logarithmic: bool = False

    def share(self, value: float) -> float:
        if self.logarithmic:
            return math.log(max(value, self.low) / self.low) / math.log(self.high / self.low)
        return (value - self.low) / (self.high - self.low)


def from_zero(most: float, unit: str) -> Axis:
    most = most or 1
    power = 10 ** math.floor(math.log10(most / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= most)
    values = [step * count for count in range(math.ceil(most / step) + 1)]
    return Axis(0, values[-1], {value: _amount(value, unit) for value in values})


def by_tens(values_ms: Sequence[float]) -> Axis:
    positive = [ms for ms in values_ms if ms > 0] or [1]
    low = math.floor(math.log10(min(positive)))
    high = max(math.ceil(math.log10(max(positive))), low + 1)
    return Axis(10**low, 10**high, {10**n: _amount(10**n, "ms") for n in range(low, high + 1)}, logarithmic=True)


def _amount(value: float, unit: str) -> str:
    if unit == "ms" and value >= 1000:
        value, unit = value / 1000, "s"
    return f"{value:,.10g} {unit if value else ''}".strip()


def line_chart(title: str, lines: Mapping[str, Line], x: Axis, y: Axis) -> Markup:
    def across(value: float) -> float:
        return round(LEFT + x.share(value) * (WIDTH - LEFT - RIGHT), 1)

    def up(value: float) -> float:
        return round(HEIGHT - BOTTOM - y.share(value) * (HEIGHT - TOP - BOTTOM), 1)

    parts = []
    for value, label in y.ticks.items():
        parts.append(tag("path", d=f"M{LEFT} {up(value)}H{WIDTH - RIGHT}", class_="grid"))
        parts.append(tag("text", label, x=LEFT - 6, y=round(up(value) + 4), text_anchor="end"))
    for value, label in x.ticks.items():
        parts.append(tag("path", d=f"M{across(value)} {HEIGHT - BOTTOM}v4", class_="grid"))
        parts.append(tag("text", label, x=across(value), y=HEIGHT - 6, text_anchor="middle"))
    for number, line in enumerate(lines.values()):
        stretches = [[f"{across(a)} {up(b)}" for a, b in stretch] for stretch in line]
        few = sum(map(len, stretches)) <= MAX_DOTS
        dots = "".join(f"M{point}h0" for stretch in stretches if few or len(stretch) == 1 for point in stretch)
        path = "".join("M" + "L".join(stretch) for stretch in stretches)
        parts += [tag("path", d=path, class_=f"line {_colour(number)}")]
        parts += [tag("path", d=dots, class_=f"dots {_colour(number)}")]
    picture = tag("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title), picture, _legend({name: _colour(n) for n, name in enumerate(lines)}))


def stacked_bars(bars: Mapping[str, Mapping[str, float]], grey: Sequence[str] = ()) -> Markup:
    """Each bar's parts are shares of 1. The first name in `grey` is drawn pale, the second darker."""
    names = list(dict.fromkeys(name for parts in bars.values() for name, share in parts.items() if share >= 0.005))
    coloured = [name for name in names if name not in grey]
    colours = {name: f"g{grey.index(name)}" if name in grey else _colour(coloured.index(name)) for name in names}
    rows = []
    for title, parts in bars.items():
        pieces = [
            tag(
                "span",
                f"{share:.0%}" if share >= 0.05 else "",
                class_=colours[name],
                style=f"width:{share:.1%}",
                title=f"{name}: {share:.1%}",
            )
            for name in names
            if (share := parts.get(name, 0))
        ]
        rows += [tag("div", title), tag("div", *pieces, class_="bar")]
    return tag("figure", tag("div", *rows, class_="bars"), _legend(colours))


def _colour(number: int) -> str:
    return f"c{number % COLOURS}"


def _legend(colours: Mapping[str, str]) -> Markup:
    keys = (tag("span", tag("i", class_=colour), name) for name, colour in colours.items())
    return tag("div", *keys, class_="legend")
