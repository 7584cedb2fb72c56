"""Gets the timings of a side from its files, its collector or its baseline."""

import argparse
from pathlib import Path

from laggard.cli.compare.baselines import baseline_path, check_unused, read_baseline, write_baseline
from laggard.cli.compare.side import BASELINE_SUFFIX, Side
from laggard.cli.completeness import Waiting, combined
from laggard.cli.files.opening import open_files
from laggard.cli.files.timings import timings_of_files
from laggard.cli.parser import settings_of
from laggard.cli.sources import collector_of
from laggard.cli.terminal import say
from laggard.errors import LaggardError
from laggard.files.inputs import STANDARD_INPUT
from laggard.records.answers.comparing import Pinned
from laggard.records.answers.completeness import Behind
from laggard.records.summary import TimeRange
from laggard.reports.timings.causes import Charged, cause_times
from laggard.reports.timings.packing import unpack
from laggard.reports.timings.table import IN_MEMORY, PORTABLE, Limits, Timings
from laggard.runtime import units
from laggard.runtime.client import Client

DIAGNOSED = 1000  # Of more requests, only the tail and a sample are.


def collectors_of(sides: list[Side], args: argparse.Namespace) -> list[Client | None]:
    files = [file for side in sides for file in side.files]
    return [None if side.baseline or side.files else collector_of(_flags_of(side, files, args)) for side in sides]


def wait_for(sides: list[Side], clients: list[Client | None], args: argparse.Namespace) -> list[Behind]:
    """The sources that are still behind after the wait."""
    waiting, pairs = Waiting(args), zip(sides, clients, strict=True)
    lacks = [waiting.until_stored(client, _time_of(side), side.selection.pairs()) for side, client in pairs if client]
    return combined(lacks)["behind"]


def _time_of(side: Side) -> TimeRange:
    return side.time or units.since(units.DEFAULT_SINCE)


def read_sides(sides: list[Side], args: argparse.Namespace) -> list[Timings]:
    if all(STANDARD_INPUT in side.sources for side in sides):
        raise LaggardError("standard input can be read only once; give a file for one side")
    before, after = sides
    return [_read("BEFORE", before, after.files, args, IN_MEMORY), _read("AFTER", after, before.files, args, IN_MEMORY)]


def pin(side: Side, args: argparse.Namespace, behind: list[Behind]) -> Pinned:
    path = baseline_path(args.pin, settings_of(args).data_dir)
    check_unused(path)
    timings = _read("the side", side, [], args, PORTABLE)
    write_baseline(path, timings)
    name = args.pin if args.pin.endswith(BASELINE_SUFFIX) else f"@{path.stem}"
    return {
        "baseline": name,
        "path": str(path),
        "requests": timings.total,
        "sample": timings.sample_note() or None,
        "behind": behind,
    }


def _read(title: str, side: Side, other_files: list[str], args: argparse.Namespace, limits: Limits) -> Timings:
    if side.baseline:
        return read_baseline(baseline_path(side.baseline, settings_of(args).data_dir))
    own = _flags_of(side, other_files, args)
    if client := collector_of(own):
        timings = unpack(client.get("timings", **_time_of(side)._asdict(), **side.selection.pairs()), client.url)
    else:
        timings = _of_files(side, own, limits)
    if not timings.total:
        recent = f" in the last {units.DEFAULT_SINCE}" if client and not side.time else ""
        raise LaggardError(f"{title} has no requests{recent}; check its source and filters, or give a range like 30d")
    return timings


def _flags_of(side: Side, other_files: list[str], args: argparse.Namespace) -> argparse.Namespace:
    """The flags for files hold for both sides, less those that name a file of the other."""
    mine, theirs = ({name for file in files for name in (file, Path(file).name)} for files in (side.files, other_files))

    def own(flags: list[str] | None, separator: str) -> list[str]:
        not_mine = tuple(name + separator for name in theirs - mine) if side.files or not other_files else ("",)
        return [flag for flag in flags or () if not flag.startswith(not_mine)]

    run = side.run or (args.run if side.files or not other_files else None)
    changed = {"sources": side.sources, "run": run, "column": own(args.column, ":")}
    return argparse.Namespace(**vars(args) | changed | {"time_zone": own(args.time_zone, "=")})


def _of_files(side: Side, args: argparse.Namespace, limits: Limits) -> Timings:
    with open_files(args) as files:
        timings, verdicts = timings_of_files(files, side.time or TimeRange(), side.selection, limits, DIAGNOSED)
        if args.run is None and (runs := len(files.inputs.runs.names)) > 1:
            say(f"{side.files[0]} has {runs} runs, which are pooled; choose one by adding ,run=N")
    timings.causes = cause_times([Charged(n, each.latency_ms, each.causes, each.cause_ms) for each, n in verdicts])
    return timings
