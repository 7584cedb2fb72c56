"""Lays a report out for one screen. What does not fit is counted, and is all in `--json`."""

import textwrap
from collections.abc import Sequence

from laggard.cli.flows_text import flow_lines
from laggard.cli.terminal import clipped, plain, table
from laggard.client import Json
from laggard.records.latency import PHASES, TITLES
from laggard.records.shapes import shape_label
from laggard.records.summary import LEVELS
from laggard.units import duration, number, time_span

WIDTH = 100
MAX_SHAPES, MAX_RANKS, MAX_GPUS, MAX_NOTES = 4, 4, 4, 5
MAX_CAUSES = 4


def render_report(report: Json) -> str:
    blocks = [
        _heading(report),
        _causes(report),
        flow_lines(report["flows"]),
        _percentiles(report),
        _gpus(report["gpus"]) + _slowest(report["slowest"]) + _notes(report["not_visible"]),
    ]
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _wrapped(text: str, indent: str = "") -> list[str]:
    return textwrap.wrap(plain(text), WIDTH, subsequent_indent=indent, break_on_hyphens=False)


def _heading(report: Json) -> list[str]:
    lines = _wrapped(report["summary"])
    if report["requests"] or report["failed"] or report["cancelled"]:
        counts = [f"{report['requests']:,} completed"]
        counts += [f"{report[outcome]:,} {outcome}" for outcome in ("failed", "cancelled", "running")]
        when = f" · {time_span(report['first_ns'], report['last_ns'])}" if report["first_ns"] else ""
        lines.append(", ".join(counts) + when)
    if report["recording"]:
        lines += _wrapped(f"This is a recording, not live traffic: {report['recording']}")
    return lines


def _percentiles(report: Json) -> list[str]:
    rows = [["ms", "count", *(f"{level.upper()} " for level in LEVELS), "P99/P50"]]
    for metric, figures in report["latency_ms"].items():
        title = TITLES[metric] + (f" ({report['network']})" if metric == "network" else "")
        rows.append(_row(f"  {title}" if metric in (*PHASES, "collective") else title, figures))
    shapes = sorted(report["shapes"], key=lambda shape: -shape["latency_ms"]["e2e"]["p99"])
    rows += _section("By prompt × output", "slowest", len(shapes), MAX_SHAPES)
    for shape in shapes[:MAX_SHAPES]:
        rows.append(_row(f"  {shape_label(shape)}", shape["latency_ms"]["e2e"]))
    rows += _ranks(report["ranks"])
    if len(rows) == 1:
        return []
    if any(cell.endswith("*") for row in rows for cell in row[2:]):
        rows[0][0] += " (* rough: too few values)"
    return table(rows)


def _section(title: str, which: str, count: int, most: int) -> list[list[str]]:
    title += f", {which} {most}/{count}" if count > most else ""
    return [[title, *[""] * (len(LEVELS) + 2)]] if count else []


def _row(title: str, figures: Json | None) -> list[str]:
    if figures is None:
        return [f"{title}: not measured", *[""] * (len(LEVELS) + 2)]
    cells = [number(figures[level]) + ("*" if level in figures["too_few"] else " ") for level in LEVELS]
    ratio = figures["p99_over_p50"]
    return [title, f"{figures['count']:,}", *cells, "-" if ratio is None else f"{ratio:.1f}×"]


def _ranks(ranks: list[Json]) -> list[list[str]]:
    rows = _section("Steps by rank", "slowest", len(ranks), MAX_RANKS)
    several = len({rank["replica"] for rank in ranks}) > 1
    if len(ranks) > MAX_RANKS:
        ranks = sorted(ranks, key=lambda rank: -(rank["step_ms"] or {"p99": 0})["p99"])
    for rank in ranks[:MAX_RANKS]:
        name = f"  {clipped(rank['replica'], 20)} rank {rank['rank']}" if several else f"  rank {rank['rank']}"
        if rank["collective_ms"] and rank["collective_ms"]["max"]:
            name += f" (collectives: P50 {number(rank['collective_ms']['p50'])})"
        rows.append(_row(name, rank["step_ms"]))
    return rows


def _gpus(gpus: list[Json]) -> list[str]:
    def span(reading: Json | None) -> str:
        return f"{reading['min']:,.0f}–{reading['max']:,.0f}" if reading else "-"

    if len(gpus) > MAX_GPUS:
        gpus = sorted(gpus, key=lambda gpu: (-len(gpu["trouble"]), -(gpu["temperature_c"] or {"max": 0})["max"]))
    title = f"GPUs (worst {MAX_GPUS} of {len(gpus)})" if len(gpus) > MAX_GPUS else "GPUs"
    rows = [[title, "rank", "throttling, errors", "SM MHz", "°C", "W"]]
    for gpu in gpus[:MAX_GPUS]:
        name = f"  {plain(gpu['uuid'][:12])} {clipped(gpu['name'], 22)}"
        noted = clipped(", ".join(gpu["trouble"]), 28) or ("-" if gpu["throttle_reasons"] is None else "none")
        readings = [span(gpu[reading]) for reading in ("sm_clock_mhz", "temperature_c", "power_w")]
        rows.append([name, ",".join(map(str, gpu["ranks"])) or "-", noted, *readings])
    return table(rows, text_columns=3) if gpus else []


def _slowest(requests: list[Json]) -> list[str]:
    rows = [["Slowest (`laggard explain`)", "tenant", "mostly", "total"]]
    for request in requests:
        main = request["main_cause"] or {"cause": "-"}
        who = [f"  {clipped(request['id'], 50)}", clipped(request["tenant"] or "-", 12)]
        rows.append([*who, plain(main["cause"]), duration(request["latency_ms"]["e2e"])])
    return table(rows, text_columns=3) if requests else []


def _causes(report: Json) -> list[str]:
    def percent(share: float | None) -> str:
        return "-" if share is None else f"{share:.0%}"

    metrics, tail = ("e2e", "ttft", "max_gap"), report["tail"]
    if not tail:
        return []
    rows = [["Time of requests above P99", "culprit", "end to end", "TTFT", "longest gap", "P99 without (est.)"]]
    rows.append(["  own work", "", *(percent(tail["own_shares"].get(metric)) for metric in metrics), ""])
    shown = sorted(report["causes"], key=lambda cause: -max(cause["shares"].values()))[:MAX_CAUSES]
    for cause in (cause for cause in report["causes"] if cause in shown):
        without = cause["p99_without_ms"].get("e2e")
        who = [f"  {plain(cause['cause'])}", clipped(cause["culprit"] or "", 24)]
        rows.append(
            [*who, *(percent(cause["shares"].get(metric)) for metric in metrics), duration(without) if without else ""]
        )
    lines = table(rows, text_columns=2)
    for each in report["stragglers"][:2]:
        gpu = f" on {each['gpu'][:12]}" if each["gpu"] else ""
        why = f", behind it {each['why']}" if each["why"] else ""
        lines += _wrapped(f"Rank {each['rank']}{gpu} cost requests {duration(each['lost_ms'])} ({each['basis']}{why}).")
    if apart := "; ".join(each["sentence"] for each in tail["sets_apart"][:2]):
        lines += _wrapped(f"What sets the slowest apart: {apart}.")
    return lines


def _notes(notes: Sequence[str]) -> list[str]:
    lines = [line for note in notes[:MAX_NOTES] for line in _wrapped(f"- {note}", "  ")]
    more = [f"- and {len(notes) - MAX_NOTES} more, in --json"] if len(notes) > MAX_NOTES else []
    return ["Not visible", *lines, *more] if notes else []
