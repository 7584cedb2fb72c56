"""`laggard whatif`, and its layout for a terminal."""

import argparse
import json
from collections.abc import Mapping
from typing import NamedTuple

from laggard.cli.sources import collector_of, tell_what_is_lacking, time_range
from laggard.cli.terminal import bullets, clipped, paragraphs, table, wrapped
from laggard.records.answers.changes import SHOWN, Cases, FanOut, Hedge, WhatIf, WithoutCause, WithoutTenant
from laggard.records.latency import TITLES
from laggard.records.selection import Selection
from laggard.runtime.units import duration, number

_TOO_FEW = "* Too few requests support this percentile. The true one may be much higher."


def whatif(args: argparse.Namespace) -> int:
    if client := collector_of(args):
        asked = {name: "\n".join(getattr(args, name)) for name in ("fan_out", "hedge", "without")}
        span = time_range(args, client)._asdict()
        tell_what_is_lacking(client, span, on_stdout=not args.json)
        found: WhatIf = client.get("whatif", **span, **asked)
    else:
        found = _of_files(args)
    print(json.dumps(found) if args.json else render_whatif(found))
    return 0


def _of_files(args: argparse.Namespace) -> WhatIf:
    from laggard.cli.files.findings import timings_of_files
    from laggard.cli.files.opening import open_files
    from laggard.records.summary import ALL_UP_TO
    from laggard.reports.timings.table import IN_MEMORY
    from laggard.reports.whatif import needs_verdicts, parse_asked, what_if

    asked, time = parse_asked(args.fan_out, args.hedge, args.without), time_range(args)
    with open_files(args) as files:
        diagnosed = ALL_UP_TO if needs_verdicts(asked) else 0
        return what_if(*timings_of_files(files, time, Selection(), IN_MEMORY, diagnosed, in_detail=True), asked)


class _Section(NamedTuple):
    rows: list[list[str]]
    text_columns: int
    sentences: list[str]
    assumptions: list[str]

    def lines(self) -> list[str]:
        return [*table(self.rows, self.text_columns), *self.sentences, "Assumes:", *bullets(self.assumptions)]


def render_whatif(found: WhatIf) -> str:
    opening = [f"From {found['requests']:,} completed requests."]
    if found["unjudged"]:
        lacking = f"{found['unjudged']:,} requests have no verdict, so a P99 that depends on their causes is not given."
        opening.insert(0, lacking)
    sections = [*map(_fan_out, found["fan_out"]), *map(_hedge, found["hedge"]), *map(_without, found["without"])]
    notes = [line for note in found["notes"] for line in wrapped(note, "  ")]
    if any(cell.endswith("*") for each in sections for row in each.rows for cell in row[each.text_columns :]):
        notes.insert(0, _TOO_FEW)
    return paragraphs(opening, *(section.lines() for section in sections), notes)


def _figure(ms: float | None, too_few: bool) -> str:
    return "- " if ms is None else number(ms) + ("*" if too_few else " ")


def _fan_out(found: FanOut) -> _Section:
    rows = _percentiles(f"Slowest of {found['calls']:,} calls, ms", found["latency_ms"])
    return _Section(rows, 2, [], found["assumptions"])


def _hedge(found: Hedge) -> _Section:
    delay = found["percentile"] or duration(next(iter(found["latency_ms"].values()))["delay_ms"])
    costs = []
    for metric, each in found["latency_ms"].items():
        cost = f"{each['extra_requests']:.1%} more requests"
        if metric == "e2e" and each["extra_time"] is not None:
            cost += f" and {each['extra_time']:.1%} more time in them"
        costs.append(f"{TITLES[metric]}: a copy after {duration(each['delay_ms'])} costs {cost}.")
    return _Section(_percentiles(f"Hedged after {delay}, ms", found["latency_ms"]), 2, costs, found["assumptions"])


def _percentiles(title: str, by_metric: Mapping[str, Cases]) -> list[list[str]]:
    rows = [[title, "", *(f"{level.upper()} " for level in SHOWN)]]
    for metric, cases in by_metric.items():
        for heading, name, own in (
            (TITLES[metric], "one call, as measured", cases["measured"]),
            ("", "independent", cases["independent"]),
            ("", "close in time", cases["close_in_time"]),
        ):
            figures = [_figure(own[level], level in own["too_few"]) if own else "- " for level in SHOWN]
            rows.append([heading, name, *figures])
    return rows


def _without(found: WithoutCause | WithoutTenant) -> _Section:
    if "cause" in found:
        gone = found["cause"]
    else:
        gone = f"tenant {clipped(found['tenant'], 40)} ({found['share_of_requests']:.1%} of requests)"
    rows = [[f"Without {gone}, ms", "P99 now ", "P99 then "]]
    for metric, p99 in found["p99_ms"].items():
        rows.append([TITLES[metric], _figure(p99["measured"], p99["too_few"]), _figure(p99["without"], p99["too_few"])])
    return _Section(rows, 1, [], found["assumptions"])
