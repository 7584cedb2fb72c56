"""The page's charts."""

from collections.abc import Iterable, Mapping
from datetime import timedelta
from typing import Literal

from laggard.records.answers.figures import LEVEL_NAMES, Figures, Latencies
from laggard.records.answers.report import Gpu, Report
from laggard.records.answers.tail import Tail, TailCause
from laggard.records.answers.timelines import GpuPoint, RequestPoint, Timeline
from laggard.records.groups import grouped
from laggard.records.latency import PHASES, TITLES
from laggard.records.verdicts import OWN_WORK, UNEXPLAINED
from laggard.reports.page.markup import Markup, aside, joined, tag
from laggard.reports.page.svg import COLOURS, Axis, Line, by_tens, from_zero, line_chart, stacked_bars
from laggard.reports.wording import gpu_name
from laggard.runtime.units import duration, utc

_TICKS_S = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10_800, 21_600, 43_200, 86_400)
_MOST_TICKS = 5
_BREAK_BUCKETS = 3  # A line is not drawn across more empty buckets than this.
_GPU_CHARTS: dict[Literal["sm_clock_mhz", "temperature_c", "power_w"], tuple[str, str]] = {
    "sm_clock_mhz": ("SM clock in MHz, lowest", ""),
    "temperature_c": ("Temperature, highest", "°C"),
    "power_w": ("Power, highest", "W"),
}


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
