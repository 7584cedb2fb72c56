"""`laggard compare`."""

import argparse
import json
import time

from laggard.cli.compare.side import parse_side
from laggard.cli.completeness import incomplete
from laggard.cli.sources import require_readers
from laggard.errors import LaggardError
from laggard.records.answers.comparing import CommandComparison
from laggard.reports.lacking import behind_sentence

FAILING = ("worse", "mixed")
MAX_DROPPED_SHARE = 0.001  # A tenth of the requests beyond P99.


def compare(args: argparse.Namespace) -> int:
    if (args.after is None) == (args.pin is None):
        raise LaggardError("give two sides to compare, or one side and --pin NAME; see `laggard compare --help`")
    texts, now_ns = [text for text in (args.before, args.after) if text is not None], time.time_ns()
    sides = [parse_side(text, now_ns) for text in texts]
    require_readers()
    from laggard.cli.compare import reading
    from laggard.cli.compare import text as compare_text
    from laggard.reports.comparing import verdict

    # A range counts back from its collector's time.
    clients = reading.collectors_of(sides, args)
    clocks = {client.url: client.now_ns() for client in clients if client}
    nows_ns = [clocks[client.url] if client else now_ns for client in clients]
    sides = list(map(parse_side, texts, nows_ns))
    behind = reading.wait_for(sides, clients, args)
    if behind and not args.allow_incomplete:
        raise incomplete(behind)
    if args.pin is not None:
        pinned = reading.pin(sides[0], args, behind)
        print(json.dumps(pinned) if args.json else compare_text.render_pin(pinned))
        return 0
    timings = reading.read_sides(sides, args)
    compared = verdict.compare(*timings)
    dropped = sum(side.dropped for side in timings if side.dropped > MAX_DROPPED_SHARE * side.total)
    summary = f"{behind_sentence(behind)} {compared['summary']}".strip()
    found: CommandComparison = {**compared, "summary": summary, "behind": behind, "complete": not (behind or dropped)}
    print(json.dumps(found) if args.json else compare_text.render_comparison(found))
    if dropped and not args.allow_incomplete:
        raise incomplete([], dropped)
    return int(found["verdict"] in FAILING)
