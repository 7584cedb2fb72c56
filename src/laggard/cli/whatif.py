"""`laggard whatif`, and its layout for a terminal."""

import argparse
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from laggard.cli.extras import require_readers
from laggard.cli.replaying import basis_lines, figure_rows, sample_of, whole_engines
from laggard.cli.sources import collector_of, selection_of, tell_what_is_lacking, time_range
from laggard.cli.terminal import Progress, bullets, clipped, paragraphs, table, wrapped
from laggard.errors import LaggardError
from laggard.records.answers.changes import SHOWN, Cases, FanOut, Hedge, WhatIf, WithoutCause, WithoutTenant
from laggard.records.answers.replays import Replays
from laggard.records.latency import TITLES
from laggard.records.rows import Records
from laggard.records.summary import ALL_UP_TO, TimeRange
from laggard.runtime.units import duration, number

if TYPE_CHECKING:
    from laggard.diagnosis.replay.fleet import Change
    from laggard.diagnosis.replay.sample import Sample

_TOO_FEW = "* Too few requests support this percentile. The true one may be much higher."
_ESTIMATES = ("fan_out", "hedge", "without")
_BEYOND_FLAGS = ("load", "replicas", "cache", "long_prompts", "prefill_replicas", "tenant_rate")
_NO_ESTIMATES: WhatIf = {"requests": 0, "unjudged": None, "fan_out": [], "hedge": [], "without": [], "notes": []}
Sampled = Callable[[], "Sample"]


def whatif(args: argparse.Namespace) -> int:
    """If nothing is asked, it gives one estimate of each kind, and the replay's own error if it can."""
    estimates = any(getattr(args, name) for name in _ESTIMATES)
    replays = bool(args.set or args.recorded_with) or any(getattr(args, name) is not None for name in _BEYOND_FLAGS)
    change = _change_of(args) if replays else None
    if client := collector_of(args):
        tell_what_is_lacking(client, time_range(args, client), args, on_stdout=not args.json)
    found, replayed = _NO_ESTIMATES, None
    sampled: Sampled = partial(sample_of, args, client)
    if client and (estimates or not replays):
        asked = {name: "\n".join(getattr(args, name)) for name in _ESTIMATES}
        found = client.get("whatif", **time_range(args, client)._asdict(), **selection_of(args).pairs(), **asked)
    elif estimates or not replays:
        found, sampled = _of_files(args, with_sample=replays or not estimates)
    if replays:
        replayed = _replays(args, sampled, change)
        found = {**found, "requests": found["requests"] or replayed["replayed"]}
    elif not estimates and found["requests"]:
        try:
            replayed = _replays(args, sampled, None)
        except LaggardError as error:
            found["notes"] = [*found["notes"], f"There is no replay: {error}."]
    if args.json:
        print(json.dumps({**found, "replay_error": {}, "replays": [], **(replayed or {})}))
    else:
        shown = [render_replays(replayed)] if replayed else []
        print("\n\n".join([render_whatif(found)] * (estimates or not replays) + shown))
    return 0


def _change_of(args: argparse.Namespace) -> "Change":
    require_readers()
    from laggard.reports.replay.asking import parse_change

    return parse_change(**{name: getattr(args, name) for name in _BEYOND_FLAGS})


def _replays(args: argparse.Namespace, sampled: Sampled, change: "Change | None") -> Replays:
    whole_engines(args)
    sample = sampled()
    from laggard.reports.replay.asking import parse_flags
    from laggard.reports.replay.predict import Predictor

    with Progress() as progress:
        predictor = Predictor(sample, args.recorded_with)
        flags = parse_flags(args.set, predictor.scheduler)
        progress("replaying")
        return {**predictor.basis(), "replays": [predictor.predict(replace(change, flags=flags))] if change else []}


def _of_files(args: argparse.Namespace, with_sample: bool) -> tuple[WhatIf, Sampled]:
    """The estimates and the sample for a replay come from one reading, since a pipe cannot be read twice."""
    from laggard.cli.files.findings import timings_of_files
    from laggard.cli.files.opening import Files, open_files
    from laggard.diagnosis.blocks import RecordBlock
    from laggard.diagnosis.replay.sample import SampleBuilder
    from laggard.reports.timings.table import IN_MEMORY
    from laggard.reports.whatif import needs_verdicts, parse_asked, what_if

    asked, time = parse_asked(args.fan_out, args.hedge, args.without), time_range(args)
    builder, diagnosed = SampleBuilder(time.end_ns), ALL_UP_TO if needs_verdicts(asked) else 0

    class Sampling(Files):
        def parts(self, time: TimeRange, to_store: bool = False) -> Iterator[tuple[RecordBlock, Records]]:
            for part in super().parts(time, to_store):
                builder.take(*part)
                yield part

    with open_files(args) as files:
        watched = Sampling(*files) if with_sample else files
        timings = timings_of_files(watched, time, files.selection, IN_MEMORY, diagnosed, in_detail=True)
        return what_if(*timings, asked), builder.sample


def render_replays(found: Replays) -> str:
    blocks = []
    for replay in found["replays"]:
        blocks.append(wrapped(f"With {replay['change']}:"))
        if replay["latency_ms"]:
            blocks[-1] += table(figure_rows(replay["measured_ms"], replay["latency_ms"]))
        if then := replay["throughput"]:
            now, (low, high) = replay["measured_throughput"], map(number, then["output_tokens_per_s_range"])
            blocks[-1] += wrapped(
                f"Throughput: {number(then['output_tokens_per_s'])} output tokens/s ({low} to {high}), from "
                f"{number(now['output_tokens_per_s'])}; {number(then['requests_per_s'])} requests/s, from "
                f"{number(now['requests_per_s'])}."
            )
        blocks[-1] += wrapped(f"It declines to say. {replay['declined']}") if replay["declined"] else []
    notes = [*found["replay_notes"], *(note for replay in found["replays"] for note in replay["notes"])]
    hint = [] if found["replays"] else ["Try a change on it with --set FLAG=VALUE, --load or --replicas."]
    return paragraphs(*blocks, [*basis_lines(found), *bullets(notes), *hint])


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
