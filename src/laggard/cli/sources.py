"""Turns SOURCE arguments and time flags into something to read."""

import argparse
import re

from laggard.cli.extras import require_readers
from laggard.cli.parser import settings_of
from laggard.errors import LaggardError
from laggard.records.selection import KEYS, Selection, is_selector
from laggard.records.summary import TimeRange
from laggard.runtime import units
from laggard.runtime.client import Client
from laggard.runtime.config.loading import check_url


def is_url(source: str) -> bool:
    return bool(re.match(r"\w+://", source))


def collector_of(args: argparse.Namespace) -> Client | None:
    """None when the sources are files."""
    settings = settings_of(args)
    if args.sources and not any(map(is_url, args.sources)):
        require_readers()
        return None
    if len(args.sources) > 1:
        raise LaggardError("a collector cannot be joined with other sources; `laggard import` the files into it")
    if args.column or args.time_zone or args.run is not None:
        raise LaggardError("--column, --time-zone and --run are for files; give a file as the source")
    url = args.sources[0] if args.sources else settings.collector_url
    check_url(url, "the source")
    return Client(url, settings=settings)


def time_range(args: argparse.Namespace, client: Client | None = None, length_ns: int | None = None) -> TimeRange:
    """Without a `client`, it is a range of files. It is `length_ns` long, unless a flag says where it begins."""
    if args.since is not None and args.start:
        raise LaggardError("--since and --start both say where to begin; give one")
    start_ns, end_ns = 0, units.parse_time_ns(args.end) if args.end else TimeRange().end_ns
    if args.start:
        start_ns = units.parse_time_ns(args.start)
    elif args.since is not None:
        start_ns = units.since(args.since, client.now_ns() if client else None).start_ns
    elif client and length_ns:
        start_ns = max(0, (end_ns if args.end else client.now_ns()) - length_ns)
    elif client and not args.end:
        start_ns = units.since(units.DEFAULT_SINCE, client.now_ns()).start_ns
    if end_ns <= start_ns:
        raise LaggardError("the range ends before it starts; give a later --end")
    return TimeRange(start_ns, end_ns)


def selection_of(args: argparse.Namespace) -> Selection:
    pairs: dict[str, str] = {}
    for term in getattr(args, "only", None) or ():
        key, _, value = term.partition("=")
        if not is_selector(key) or not value or key in pairs:
            raise LaggardError(f"--only {term[:60]!r} is no filter; give a value, once, to one of {', '.join(KEYS)}")
        pairs[key] = value
    return Selection.from_pairs(pairs)
