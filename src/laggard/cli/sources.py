"""What a command asks about: its collector, time range and filters, and whether all of that is stored yet."""

import argparse
import re
import time
from collections.abc import Iterable
from datetime import tzinfo
from pathlib import Path

from laggard.cli.extras import require_readers
from laggard.cli.parser import settings_of
from laggard.cli.terminal import Progress, say, wrapped
from laggard.errors import LaggardError
from laggard.records.answers.health import Behind, Completeness
from laggard.records.objectives import Objective
from laggard.records.selection import KEYS, Selection, is_selector
from laggard.records.summary import TimeRange
from laggard.records.times import DAY, HOUR
from laggard.reports.wording import who_is_behind
from laggard.runtime import units
from laggard.runtime.client import Client
from laggard.runtime.config.loading import check_url
from laggard.runtime.config.objectives import parse_objective

ASK_EVERY_S = 0.5
_ENDS_IN_ZONE = re.compile(r"[T ].*(z|utc|[+-][0-9:]+) *$", re.IGNORECASE)
FIRST_HEARTBEAT_NS = 4 * 10**9  # How long a collector may take to hear of an agent, after either starts.


def is_url(source: str) -> bool:
    return bool(re.match(r"\w+://", source))


def has_a_pipe(args: argparse.Namespace) -> bool:
    return any(source == "-" or Path(source).is_fifo() for source in args.sources)


def objectives_of(args: argparse.Namespace) -> list[Objective]:
    return list(dict.fromkeys(map(parse_objective, settings_of(args).slo)))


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
    start_ns, end_ns = _typed_range(args, client)
    if args.since is not None:
        start_ns = units.since(args.since, client.now_ns() if client else None).start_ns
    elif client and length_ns and not args.start:
        start_ns = max(0, (end_ns if args.end else client.now_ns()) - length_ns)
    elif client and not (args.start or args.end):
        start_ns = units.since(units.DEFAULT_SINCE, client.now_ns()).start_ns
    if end_ns <= start_ns:
        raise LaggardError("the range ends before it starts; give a later --end")
    return TimeRange(start_ns, end_ns)


def _typed_range(args: argparse.Namespace, client: Client | None) -> TimeRange:
    """Worked out once, so that `--watch` keeps its range past midnight and says it only once."""
    if not hasattr(args, "typed_range"):
        zone, now_ns = None, time.time_ns()
        if not client and (zones := [flag for flag in args.time_zone or () if "=" not in flag]):
            from laggard.cli.files.opening import parse_zone

            zone = parse_zone(zones[-1])
        if any(units.is_time_of_day(text or "") for text in (args.start, args.end)):
            now_ns = client.now_ns() if client else _end_of_files(args) or now_ns
        start_ns = typed_ns(args.start, now_ns, zone) if args.start else 0
        # An end is the first such time after its start. Alone, it may lie a little past the last request.
        until_ns = start_ns + DAY if args.start else now_ns + HOUR
        args.typed_range = TimeRange(start_ns, typed_ns(args.end, until_ns, zone) if args.end else TimeRange().end_ns)
    found: TimeRange = args.typed_range
    return found


def typed_ns(text: str, now_ns: int, zone: tzinfo | None = None) -> int:
    """Says what it took for a time that lacks its zone or its day."""
    found = units.typed_time(text, now_ns, zone)
    if units.is_time_of_day(text) or not _ENDS_IN_ZONE.search(text):
        in_utc = f" ({units.time_of_day(units.epoch_ns(found))})" if found.utcoffset() else ""
        say(f"taking {text} as {found:%Y-%m-%d %H:%M:%S %Z}{in_utc}")
    return units.epoch_ns(found)


def _end_of_files(args: argparse.Namespace) -> int | None:
    """A time of day is on the files' own last day. That takes a pass of its own, which a pipe does not allow."""
    from laggard.cli.files.opening import open_files

    if has_a_pipe(args):
        return None
    with open_files(args) as files:
        ends_ns = (each.end_ns for block, _ in files.parts(TimeRange()) for each in block.rows.records.requests)
        return max(ends_ns, default=None)


def selection_of(args: argparse.Namespace) -> Selection:
    pairs: dict[str, str] = {}
    for term in getattr(args, "only", None) or ():
        key, _, value = term.partition("=")
        if not is_selector(key) or not value or key in pairs:
            raise LaggardError(f"--only {term[:60]!r} is no filter; give a value, once, to one of {', '.join(KEYS)}")
        pairs[key] = value
    return Selection.from_pairs(pairs)


def wait_until_stored(args: argparse.Namespace, ranges: Iterable[tuple[Client, TimeRange, Selection]]) -> list[Behind]:
    """Waits for the requests that had ended when the command began. Returns who is still behind after `--wait`."""
    deadline_ns = time.monotonic_ns() + (0 if args.wait.strip() in ("0", "0s") else units.parse_duration_ns(args.wait))
    began_ns: dict[str, int] = {}  # By collector, on its own clock.
    sources: dict[object, Behind] = {}  # Ranges may overlap, and each source is named once.
    for client, span, selection in ranges:
        if client.url not in began_ns:
            first: Completeness = client.get("completeness", since="1s")
            began_ns[client.url] = first["now_ns"]
            if not first["agents_heard"] and span.end_ns > first["now_ns"] - FIRST_HEARTBEAT_NS:
                time.sleep(max(0, min(FIRST_HEARTBEAT_NS, deadline_ns - time.monotonic_ns())) / 1e9)
        ended = {"start_ns": span.start_ns, "end_ns": min(span.end_ns, began_ns[client.url]), **selection.pairs()}
        with Progress() as progress:
            while (behind := client.get("completeness", **ended)["behind"]) and time.monotonic_ns() < deadline_ns:
                if behind[0]["behind_s"] > 10:
                    progress(f"waiting, since {who_is_behind(behind)}")
                time.sleep(ASK_EVERY_S)
        sources |= {(each["source"], each["name"], each["host"]): each for each in behind}
    return sorted(sources.values(), key=lambda each: each["stored_until_ns"])


def dropped_in(client: Client, span: TimeRange) -> int:
    """Ask after the wait, and of the whole range: a drop carries the time at which it was noticed."""
    return int(client.get("completeness", **span._asdict())["dropped_requests"])


def incomplete(behind: list[Behind], dropped_requests: int = 0) -> LaggardError:
    if behind:
        why = f"{who_is_behind(behind)}; try again later, give a longer --wait"
    else:
        why = f"the {dropped_requests:,} dropped requests could change the result; run the load again"
    return LaggardError(f"the data is incomplete: {why}, or accept it as it is with --allow-incomplete")


def tell_what_is_lacking(client: Client, span: TimeRange, args: argparse.Namespace, on_stdout: bool) -> None:
    """Warns of sources that are behind and of dropped requests, for a command that does not wait for them."""
    if not (said := client.get("completeness", **span._asdict(), **selection_of(args).pairs())["summary"]):
        return
    if on_stdout:
        print("\n".join(wrapped(said)) + "\n")
    else:
        say(said)
