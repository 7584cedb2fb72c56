"""Lays what-ifs out for a terminal."""

from laggard.cli.terminal import clipped, table, wrapped
from laggard.records import Json
from laggard.records.latency import TITLES
from laggard.runtime.units import duration, number

_CASES = {"measured": "one call, as measured", "independent": "independent", "close_in_time": "close in time"}
_TOO_FEW = "* Too few requests support this percentile. The true one may be much higher."


def render_whatif(found: Json) -> str:
    blocks = [[f"From {found['requests']:,} completed requests."]]
    if found["unjudged"]:
        lacking = f"{found['unjudged']:,} requests have no verdict, so a P99 that depends on their causes is not given."
        blocks[0].insert(0, lacking)
    for kind, layout in (("fan_out", _fan_out), ("hedge", _hedge), ("without", _without)):
        for each in found[kind]:
            assumptions = [line for text in each["assumptions"] for line in wrapped(f"- {text}", "  ")]
            blocks.append([*layout(each), "Assumes:", *assumptions])
    starred = any("*" in line for block in blocks for line in block)
    blocks.append([_TOO_FEW] * starred + [line for note in found["notes"] for line in wrapped(note, "  ")])
    return "\n\n".join("\n".join(block) for block in blocks if block)


def _fan_out(found: Json) -> list[str]:
    return _percentiles(f"Slowest of {found['calls']:,} calls, ms", found["latency_ms"])


def _hedge(found: Json) -> list[str]:
    delay = found["percentile"] or duration(next(iter(found["latency_ms"].values()))["delay_ms"])
    costs = [
        f"{TITLES[metric]}: a copy after {duration(each['delay_ms'])} costs {each['extra_requests']:.1%} more requests"
        + (
            "."
            if metric != "e2e" or each["extra_time"] is None
            else f" and {each['extra_time']:.1%} more time in them."
        )
        for metric, each in found["latency_ms"].items()
    ]
    return _percentiles(f"Hedged after {delay}, ms", found["latency_ms"]) + costs


def _percentiles(title: str, by_metric: Json) -> list[str]:
    levels = [name for name in next(iter(by_metric.values()))["measured"] if name != "too_few"]
    rows = [[title, "", *(f"{level.upper()} " for level in levels)]]
    for metric, cases in by_metric.items():
        for case, name in _CASES.items():
            figures = cases[case] or {"too_few": []}
            cells = [_cell(figures.get(level), level in figures["too_few"]) for level in levels]
            rows.append([TITLES[metric] if case == "measured" else "", name, *cells])
    return table(rows, text_columns=2)


def _without(found: Json) -> list[str]:
    gone = found.get("cause") or f"tenant {clipped(found['tenant'], 40)} ({found['share_of_requests']:.1%} of requests)"
    rows = [
        [TITLES[metric], *(_cell(each[key], each["too_few"]) for key in ("measured", "without"))]
        for metric, each in found["p99_ms"].items()
    ]
    return table([[f"Without {gone}, ms", "P99 now ", "P99 then "], *rows])


def _cell(ms: float | None, too_few: bool) -> str:
    return "- " if ms is None else number(ms) + ("*" if too_few else " ")
