"""`laggard compare`: reads each side from files, a collector or a baseline, and prints the result."""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from laggard.cli.baselines import BASELINE_SUFFIX, baseline_path, read_baseline, write_baseline
from laggard.cli.files import summaries
from laggard.cli.files.findings import timings_of_files
from laggard.cli.files.opening import open_files
from laggard.cli.parser import settings_of
from laggard.cli.sides import Side, parse_side
from laggard.cli.sources import collector_of, incomplete, wait_until_stored
from laggard.cli.terminal import clipped, paragraphs, say, table, wrapped
from laggard.errors import LaggardError
from laggard.files.inputs import STANDARD_INPUT
from laggard.records.answers.changes import SIDES, CauseChange, CommandComparison, Comparison, Pinned, SideCounts
from laggard.records.answers.engines import Change, Difference, LastChange, difference_text
from laggard.records.answers.health import Behind
from laggard.records.latency import TITLES
from laggard.records.own_figures import OnlySummary
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.reports.changes import around_last, changes_in
from laggard.reports.comparing import verdict
from laggard.reports.of_files.engines import LifeTally
from laggard.reports.timings.table import IN_MEMORY, PORTABLE, Charged, Limits, Timings, cause_times, unpack
from laggard.reports.wording import behind_sentence, change_time
from laggard.runtime import units
from laggard.runtime.client import Client
from laggard.runtime.escaping import plain
from laggard.runtime.units import number

MAX_DROPPED_SHARE = 0.001  # A tenth of the requests beyond P99.
DIAGNOSED = 1000  # With more requests than this, only the tail and a sample are diagnosed.
MAX_CAUSES = 5
MAX_DIFFERENCES = 12
_LOOK_BACK = "14d"  # For the last change. Nothing older is kept by default.
# How many sides are given, and whether --pin and --last-change are.
_FORMS = {(2, False, False), (1, True, False), (0, False, True), (1, False, True)}


class _Source(NamedTuple):
    side: Side
    flags: argparse.Namespace  # As if the command had been given only this side.
    client: Client | None

    @property
    def span(self) -> TimeRange:
        return self.side.time or (units.since(units.DEFAULT_SINCE) if self.client else TimeRange())


def compare(args: argparse.Namespace) -> int:
    given = sum(side is not None for side in (args.before, args.after))
    if (given, args.pin is not None, args.last_change) not in _FORMS:
        raise LaggardError("give two sides to compare, or one side and --pin NAME, or --last-change; see --help")
    change, sources = _around_last_change(args) if args.last_change else (None, _sources(args))
    behind = wait_until_stored(args, [(each.client, each.span, each.side.selection) for each in sources if each.client])
    if behind and not args.allow_incomplete:
        raise incomplete(behind)
    if args.pin is not None:
        pinned = _pin(sources[0], args.pin, behind)
        print(json.dumps(pinned) if args.json else render_pin(pinned))
        return 0
    if all(STANDARD_INPUT in each.side.sources for each in sources):
        raise LaggardError("standard input can be read only once; give a file for one side")
    before, after = map(_read_or_summary, ("BEFORE", "AFTER"), sources)
    if isinstance(before, OnlySummary) or isinstance(after, OnlySummary):
        return summaries.compare(before, after, args)
    timings = before, after
    compared = verdict.compare(*timings)
    dropped = sum(side.dropped for side in timings if side.dropped > MAX_DROPPED_SHARE * side.total)
    summary = f"{behind_sentence(behind)} {compared['summary']}".strip()
    found: CommandComparison = {
        **compared,
        "summary": summary,
        "behind": behind,
        "complete": not (behind or dropped),
        "change": change,
    }
    if change:
        found["summary"] += f" The change: {change['sentence']}, {change_time(change)}."
    print(json.dumps(found) if args.json else render_comparison(found))
    if dropped and not args.allow_incomplete:
        raise incomplete([], dropped)
    return int(found["verdict"] in verdict.FAILING)


def _sources(args: argparse.Namespace) -> list[_Source]:
    texts, now_ns = [text for text in (args.before, args.after) if text is not None], time.time_ns()
    sides = [parse_side(text, now_ns, quiet=True) for text in texts]
    flags = [_flags_of(side, [file for each in sides for file in each.files], args) for side in sides]
    clients = [None if side.baseline else collector_of(own) for side, own in zip(sides, flags, strict=True)]
    # A range counts back from its collector's time, so each side is parsed again once that is known.
    clocks = {client.url: client.now_ns() for client in clients if client}
    nows_ns = [clocks[client.url] if client else now_ns for client in clients]
    return list(map(_Source, map(parse_side, texts, nows_ns), flags, clients))


def _around_last_change(args: argparse.Namespace) -> tuple[Change, list[_Source]]:
    """The one side, or else the local collector, says where to look."""
    [source] = _sources(argparse.Namespace(**vars(args) | {"before": args.before or _LOOK_BACK}))
    side = source.side
    if source.client:
        span = side.time or units.since(_LOOK_BACK, source.client.now_ns())
        last: LastChange = source.client.get("last_change", **span._asdict(), **side.selection.pairs())
    elif side.baseline or STANDARD_INPUT in side.sources:
        raise LaggardError("--last-change reads its source again for each side; give a collector or a recording")
    else:
        with open_files(source.flags) as files:
            lives = LifeTally()
            for block, _ in files.parts(TimeRange()):
                lives.add(block.rows.others.processes)
        last = around_last(changes_in(lives.lives(), source.span, side.selection), side.selection)
    if not last["change"]:
        raise LaggardError("no recorded engine restarted or changed in that time; give two sides, like 2h..1h 1h")
    whole, sides = side.time or TimeRange(), []
    for name in SIDES:
        start_ns, end_ns = int(last[name]["start_ns"]), int(last[name].get("end_ns", whole.end_ns))
        time = TimeRange(max(start_ns, whole.start_ns), end_ns)
        sides.append(source._replace(side=replace(side, time=time, selection=Selection.from_pairs(last[name]))))
    return last["change"], sides


def _flags_of(side: Side, all_files: list[str], args: argparse.Namespace) -> argparse.Namespace:
    """The flags for files hold for both sides, less those that name a file of the other."""
    own = vars(args) | {"sources": side.sources, "run": side.run, "column": [], "time_zone": []}
    if side.files or not all_files:  # With no file on either side, `collector_of` refuses them.
        mine, named = ({name for file in each for name in (file, Path(file).name)} for each in (side.files, all_files))
        for flag, separator in (("column", ":"), ("time_zone", "=")):
            theirs = tuple(name + separator for name in named - mine)
            own[flag] = [value for value in getattr(args, flag) or () if not value.startswith(theirs)]
        own["run"] = side.run or args.run
    return argparse.Namespace(**own)


def _pin(source: _Source, name: str, behind: list[Behind]) -> Pinned:
    path = baseline_path(name, settings_of(source.flags).data_dir)
    if path.exists():  # A job that pinned anew after each run would learn a slow drift as normal.
        raise LaggardError(f"{path} is pinned already; give another name, or delete that file to move the pin")
    timings = _read("the side", source, PORTABLE)
    write_baseline(path, timings)
    name, sample = name if name.endswith(BASELINE_SUFFIX) else f"@{path.stem}", timings.sample_note() or None
    return {"baseline": name, "path": str(path), "requests": timings.total, "sample": sample, "behind": behind}


def _read(title: str, source: _Source, limits: Limits) -> Timings:
    side, flags, client = source
    if side.baseline:
        return read_baseline(baseline_path(side.baseline, settings_of(flags).data_dir))
    if client:
        timings = unpack(client.get("timings", **source.span._asdict(), **side.selection.pairs()), client.url)
    else:
        timings = _of_files(source, limits)
    if not timings.total:
        recent = f" in the last {units.DEFAULT_SINCE}" if client and not side.time else ""
        raise LaggardError(f"{title} has no requests{recent}; check its source and filters, or give a range like 30d")
    return timings


def _read_or_summary(title: str, source: _Source) -> Timings | OnlySummary:
    try:
        return _read(title, source, IN_MEMORY)
    except OnlySummary as summary:
        return summary


def _of_files(source: _Source, limits: Limits) -> Timings:
    with open_files(source.flags) as files:
        timings, verdicts = timings_of_files(files, source.span, source.side.selection, limits, DIAGNOSED)
        if files.run is None and (runs := len(files.inputs.runs.names)) > 1:
            say(f"{source.side.files[0]} has {runs} runs, which are pooled; choose one by adding ,run=N")
    timings.causes = cause_times([Charged(n, each.latency_ms, each.causes, each.cause_ms) for each, n in verdicts])
    return timings


def render_comparison(found: Comparison) -> str:
    opening = wrapped(found["summary"]) + [_counts(side.capitalize(), found[side]) for side in SIDES]
    notes = [line for note in found["notes"] for line in wrapped(note, "  ")]
    return paragraphs(opening, _differences(found["differences"]), _metrics(found), _causes(found["causes"]), notes)


def render_pin(pinned: Pinned) -> str:
    kept = f", keeping {pinned['sample']}" if pinned["sample"] else ""
    lines = [
        plain(behind_sentence(pinned["behind"])),
        f"Pinned {pinned['requests']:,} requests in {plain(pinned['path'])}{kept}.",
        f"Compare with it: laggard compare {plain(pinned['baseline'])} AFTER",
    ]
    return "\n".join(filter(None, lines))


def _differences(found: list[Difference]) -> list[str]:
    lines = [f"  {clipped(difference_text(each), 118)}" for each in found[:MAX_DIFFERENCES]]
    more = [f"  and {len(found) - MAX_DIFFERENCES} more, in --json"] if len(found) > MAX_DIFFERENCES else []
    return ["What differs", *lines, *more] if found else []


def _counts(name: str, side: SideCounts) -> str:
    return f"{name}: {side['requests']:,} completed, {side['failed']:,} failed, {side['cancelled']:,} cancelled"


def _metrics(found: Comparison) -> list[str]:
    reweighted = found["mix"]["reweighted"]
    headings = ["before", "after", "change", f"{found['confidence']:.0%} interval"]
    if reweighted:
        headings.append("as measured")
    rows, last = [["ms, at an equal mix" if reweighted else "ms", "", "", *headings]], None
    for row in found["metrics"]:
        cells = [TITLES[row["metric"]] if row["metric"] != last else "", row["percentile"].upper(), row["verdict"]]
        cells += [number(row["before_ms"]), number(row["after_ms"])]
        if row["change"] is None or row["change_interval"] is None:
            cells += ["-", "{:+,.2f} to {:+,.2f} ms".format(*row["change_interval_ms"])]
        else:
            cells += [_percent(row["change"]), " to ".join(map(_percent, row["change_interval"]))]
        if measured := row.get("as_measured"):
            cells.append(f"{number(measured['before_ms'])} → {number(measured['after_ms'])}")
        rows.append(cells)
        last = row["metric"]
    return table(rows, text_columns=3) if found["metrics"] else []


def _percent(change: float) -> str:
    return f"{change:+,.{1 if abs(change) < 0.1 else 0}%}"


def _causes(causes: list[CauseChange]) -> list[str]:
    rows = []
    for each in causes[:MAX_CAUSES]:
        times_ms = each["before_tail_ms"], each["after_tail_ms"], each["before_ms"], each["after_ms"]
        rows.append([each["cause"], each["change"], *map(number, times_ms)])
    headings = ["Causes, ms a request", "", "slowest before", "after", "all before", "after"]
    return table([headings, *rows], text_columns=2) if rows else []
