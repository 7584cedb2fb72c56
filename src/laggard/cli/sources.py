"""Turns SOURCE arguments and time flags into something to read."""

import argparse
import re
from pathlib import Path

from laggard import units
from laggard.cli.extras import require
from laggard.cli.parser import settings_of
from laggard.cli.terminal import Progress
from laggard.client import Client
from laggard.errors import LaggardError
from laggard.records.rows import Records, Request, Verdict
from laggard.records.summary import TimeRange
from laggard.settings import check_url


def is_url(source: str) -> bool:
    return bool(re.match(r"\w+://", source))


def open_sources(args: argparse.Namespace) -> Client | Records:
    settings = settings_of(args)
    if args.sources and not any(map(is_url, args.sources)):
        return read_files(args.sources)
    if len(args.sources) > 1:
        raise LaggardError("a collector cannot be joined with other sources; `laggard import` the files into it")
    url = args.sources[0] if args.sources else settings.collector_url
    check_url(url, "the source")
    return Client(url)


def read_files(sources: list[str]) -> Records:
    require("collector", "msgspec", "numpy")
    from laggard.recording.read import read_recordings

    with Progress() as progress:
        return read_recordings([Path(source) for source in sources], progress)


def verdicts_on(records: Records, requests: list[Request]) -> list[Verdict]:
    from laggard.diagnosis import diagnose

    verdicts = []
    with Progress() as progress:
        for verdict in diagnose(records, requests):
            verdicts.append(verdict)
            progress(f"diagnosing: {len(verdicts):,} of {len(requests):,} requests")
    return verdicts


def add_verdicts(records: Records, keep_current: bool = False) -> None:
    """With `keep_current`, verdicts of this version that came with the files stand."""
    from laggard.diagnosis import VERSION

    kept = {(each.end_ns, each.id): each for each in records.verdicts if keep_current and each.version == VERSION}
    requests = [request for request in records.requests if (request.end_ns, request.id) not in kept]
    records.verdicts = [kept[key] for each in records.requests if (key := (each.end_ns, each.id)) in kept]
    records.verdicts += verdicts_on(records, requests)
    records.verdicts.sort(key=lambda verdict: (verdict.end_ns, verdict.id))


def time_range(args: argparse.Namespace, of_files: bool = False) -> TimeRange:
    if args.since is not None and args.start:
        raise LaggardError("--since and --start both say where to begin; give one")
    time = TimeRange()
    if args.start:
        time = TimeRange(units.parse_time_ns(args.start))
    elif args.since is not None or not (of_files or args.end):
        time = units.since(units.DEFAULT_SINCE if args.since is None else args.since)
    if args.end:
        time = time._replace(end_ns=units.parse_time_ns(args.end))
    if time.end_ns <= time.start_ns:
        raise LaggardError("the range ends before it starts; give a later --end")
    return time
