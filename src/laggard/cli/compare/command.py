"""`laggard compare`: gets each side's timings from its files, its collector or its baseline."""

import argparse
import json
import time
from pathlib import Path
from typing import NamedTuple

from laggard.cli.compare.baselines import baseline_path, read_baseline, write_baseline
from laggard.cli.compare.side import BASELINE_SUFFIX, Side, parse_side
from laggard.cli.compare.text import render_comparison, render_pin
from laggard.cli.files.opening import open_files
from laggard.cli.files.timings import timings_of_files
from laggard.cli.parser import settings_of
from laggard.cli.sources import collector_of, incomplete, wait_until_stored
from laggard.cli.terminal import say
from laggard.errors import LaggardError
from laggard.files.inputs import STANDARD_INPUT
from laggard.records.answers.comparing import CommandComparison, Pinned
from laggard.records.answers.completeness import Behind
from laggard.records.summary import TimeRange
from laggard.reports.comparing import verdict
from laggard.reports.lacking import behind_sentence
from laggard.reports.timings.causes import Charged, cause_times
from laggard.reports.timings.packing import unpack
from laggard.reports.timings.table import IN_MEMORY, PORTABLE, Limits, Timings
from laggard.runtime import units
from laggard.runtime.client import Client

FAILING = ("worse", "mixed")
MAX_DROPPED_SHARE = 0.001  # A tenth of the requests beyond P99.
DIAGNOSED = 1000  # Of more requests, only the tail and a sample are.


class _Source(NamedTuple):
    side: Side
    flags: argparse.Namespace  # As if the command had been given only this side.
    client: Client | None

    @property
    def span(self) -> TimeRange:
        return self.side.time or (units.since(units.DEFAULT_SINCE) if self.client else TimeRange())


def compare(args: argparse.Namespace) -> int:
    if (args.after is None) == (args.pin is None):
        raise LaggardError("give two sides to compare, or one side and --pin NAME; see `laggard compare --help`")
    sources = _sources(args)
    behind = wait_until_stored(args, [(each.client, each.span, each.side.selection) for each in sources if each.client])
    if behind and not args.allow_incomplete:
        raise incomplete(behind)
    if args.pin is not None:
        pinned = _pin(sources[0], args.pin, behind)
        print(json.dumps(pinned) if args.json else render_pin(pinned))
        return 0
    if all(STANDARD_INPUT in each.side.sources for each in sources):
        raise LaggardError("standard input can be read only once; give a file for one side")
    timings = _read("BEFORE", sources[0], IN_MEMORY), _read("AFTER", sources[1], IN_MEMORY)
    compared = verdict.compare(*timings)
    dropped = sum(side.dropped for side in timings if side.dropped > MAX_DROPPED_SHARE * side.total)
    summary = f"{behind_sentence(behind)} {compared['summary']}".strip()
    found: CommandComparison = {**compared, "summary": summary, "behind": behind, "complete": not (behind or dropped)}
    print(json.dumps(found) if args.json else render_comparison(found))
    if dropped and not args.allow_incomplete:
        raise incomplete([], dropped)
    return int(found["verdict"] in FAILING)


def _sources(args: argparse.Namespace) -> list[_Source]:
    texts, now_ns = [text for text in (args.before, args.after) if text is not None], time.time_ns()
    sides = [parse_side(text, now_ns) for text in texts]
    flags = [_flags_of(side, [file for each in sides for file in each.files], args) for side in sides]
    clients = [None if side.baseline else collector_of(own) for side, own in zip(sides, flags, strict=True)]
    # A range counts back from its collector's time, so each side is parsed again once that is known.
    clocks = {client.url: client.now_ns() for client in clients if client}
    nows_ns = [clocks[client.url] if client else now_ns for client in clients]
    return list(map(_Source, map(parse_side, texts, nows_ns), flags, clients))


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


def _of_files(source: _Source, limits: Limits) -> Timings:
    with open_files(source.flags) as files:
        timings, verdicts = timings_of_files(files, source.span, source.side.selection, limits, DIAGNOSED)
        if files.run is None and (runs := len(files.inputs.runs.names)) > 1:
            say(f"{source.side.files[0]} has {runs} runs, which are pooled; choose one by adding ,run=N")
    timings.causes = cause_times([Charged(n, each.latency_ms, each.causes, each.cause_ms) for each, n in verdicts])
    return timings
