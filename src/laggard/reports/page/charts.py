"""The page's line charts and stacked bars. Colours come from the style sheet, so they follow dark mode."""

import math
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Literal, NamedTuple

from laggard.records.answers.figures import LEVEL_NAMES, Figures, Latencies
from laggard.records.answers.report import Gpu, Report, Tail, TailCause
from laggard.records.answers.timelines import GpuPoint, RequestPoint, Timeline
from laggard.records.groups import grouped
from laggard.records.latency import PHASES, TITLES
from laggard.records.verdicts import OWN_WORK, UNEXPLAINED
from laggard.reports.page.markup import Markup, aside, joined, tag
from laggard.reports.wording import gpu_name
from laggard.runtime.units import duration, utc

WIDTH, HEIGHT = 440, 210
LEFT, RIGHT, TOP, BOTTOM = 56, 26, 10, 24
COLOURS = 8
MAX_DOTS = 70  # A longer line gets a dot only where a point stands alone.

Line = Sequence[Sequence[tuple[float, float]]]  # Stretches of points, with a break between them.
_TICKS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)
_MOST_TICKS = 5
_BREAK_BUCKETS = 3  # A line is not drawn across more empty buckets than this.
_GPU_CHARTS: dict[Literal["sm_clock_mhz", "temperature_c", "power_w"], tuple[str, str]] = {
    "sm_clock_mhz": ("SM clock in MHz, lowest", ""),
    "temperature_c": ("Temperature, highest", "°C"),
    "power_w": ("Power, highest", "W"),
}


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


def percentile_curves(latency: Latencies) -> Markup:
    levels = [*LEVEL_NAMES, "max"]
    x = Axis(0, len(levels) - 1, {place: level.capitalize() for place, level in enumerate(levels)})
    charts = []
    for title, metrics in (("Whole requests", ("e2e", "ttft")), ("While streaming", ("max_gap", "tpot", "itl"))):
        values = {TITLES[name]: _curve(latency[name]) for name in metrics if name in latency}
        if values:
            y = by_tens([ms for own in values.values() for ms in own])
            charts.append(line_chart(title, {name: [list(enumerate(own))] for name, own in values.items()}, x, y))
    return _side_by_side(charts)


def _curve(figures: Figures) -> list[float]:
    return [*(figures[level] for level in LEVEL_NAMES), figures["max"]]


def cause_bars(causes: list[TailCause], tail: Tail) -> Markup:
    bars = {
        TITLES[metric]: {OWN_WORK: own} | {cause["cause"]: cause["shares"].get(metric, 0) for cause in causes}
        for metric, own in tail["own_shares"].items()
    }
    return stacked_bars(bars, grey=(OWN_WORK, UNEXPLAINED))


def phase_bars(report: Report) -> Markup:
    means = {"Average request": report["mean_ms"], "At or above P99": report["tail_mean_ms"]}
    bars = {
        f"{title}, {duration(ms['e2e'])}": {phase: ms[phase] / ms["e2e"] for phase in PHASES if phase in ms}
        for title, ms in means.items()
        if ms.get("e2e")
    }
    return stacked_bars(bars) if bars else Markup()


def request_charts(timeline: Timeline[RequestPoint], dated: bool) -> Markup:
    points = timeline["points"]
    if len(points) < 2:
        return Markup()
    times_ns, bucket_s = [point["t_ns"] for point in points], timeline["bucket_s"]
    x, bucket = _time_axis(times_ns, dated), f"{bucket_s:,.0f} s"

    def line(field: Literal["e2e_p50_ms", "e2e_p99_ms", "ttft_p50_ms", "ttft_p99_ms", "requests"]) -> Line:
        return _line(((point["t_ns"], point[field]) for point in points), bucket_s)

    charts = [
        _chart(TITLES["e2e"], {"P50": line("e2e_p50_ms"), "P99": line("e2e_p99_ms")}, x, "ms"),
        _chart(TITLES["ttft"], {"P50": line("ttft_p50_ms"), "P99": line("ttft_p99_ms")}, x, "ms"),
        _chart(f"Requests in each {bucket}", {"completed": line("requests")}, x, ""),
    ]
    clock = "UTC" if dated else "time since the first ended"
    note = f"By when requests ended ({clock}), in buckets of {bucket}. Where a bucket holds few, P99 is rough."
    return joined([_side_by_side(charts), aside(note)])


def gpu_charts(timeline: Timeline[GpuPoint], gpus: list[Gpu]) -> Markup:
    points = timeline["points"]
    if len(times_ns := sorted({point["t_ns"] for point in points})) < 2:
        return Markup()
    x, by_uuid = _time_axis(times_ns, dated=True), grouped(points, lambda point: point["uuid"])
    drawn = sorted(gpus, key=lambda gpu: -len(gpu["trouble"]))[:COLOURS]
    charts = []
    for field, (title, unit) in _GPU_CHARTS.items():
        values = {gpu_name(gpu): [(at["t_ns"], at[field]) for at in by_uuid.get(gpu["uuid"], ())] for gpu in drawn}
        charts.append(_chart(title, {name: _line(own, timeline["bucket_s"]) for name, own in values.items()}, x, unit))
    some = f" {len(drawn)} of the {len(gpus)} GPUs are drawn." if len(gpus) > len(drawn) else ""
    return joined([_side_by_side(charts), aside(f"UTC, in buckets of {timeline['bucket_s']:,.0f} s.{some}")])


def _side_by_side(charts: list[Markup]) -> Markup:
    return tag("div", *charts, class_="charts") if any(charts) else Markup()


def _chart(title: str, lines: Mapping[str, Line], x: Axis, unit: str) -> Markup:
    values = [value for line in lines.values() for stretch in line for _, value in stretch]
    return line_chart(title, lines, x, from_zero(max(values), unit)) if values else Markup()


def _line(points: Iterable[tuple[int, float | None]], bucket_s: float) -> Line:
    stretches: list[list[tuple[float, float]]] = []
    for t_ns, value in points:
        if value is not None:
            t_s = t_ns / 1e9
            if not stretches or t_s - stretches[-1][-1][0] > (_BREAK_BUCKETS + 1.5) * bucket_s:
                stretches.append([])
            stretches[-1].append((t_s, value))
    return stretches


def _time_axis(times_ns: list[int], dated: bool) -> Axis:
    """In seconds."""
    low, high = min(times_ns) // 10**9, max(times_ns) // 10**9
    days = (high - low) // (86_400 * _MOST_TICKS) + 1
    step = next((each for each in _TICKS_S if each * _MOST_TICKS >= high - low), days * 86_400)
    if not dated:
        return Axis(low, high, {t_s: str(timedelta(seconds=t_s - low)) for t_s in range(low, high + 1, step)})
    form = "%H:%M:%S" if step < 60 else "%H:%M" if step < 21_600 else "%b %d %H:%M" if step < 86_400 else "%Y-%m-%d"
    return Axis(low, high, {t_s: f"{utc(t_s * 10**9):{form}}" for t_s in range(low + -low % step, high + 1, step)})
