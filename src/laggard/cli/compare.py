"""`laggard compare`."""

import argparse
import json
import time

from laggard.cli.compare_side import parse_side
from laggard.cli.sources import require_readers
from laggard.errors import LaggardError

FAILING = ("worse", "mixed")


def compare(args: argparse.Namespace) -> int:
    if (args.after is None) == (args.pin is None):
        raise LaggardError("give two sides to compare, or one side and --pin NAME; see `laggard compare --help`")
    now_ns = time.time_ns()
    sides = [parse_side(text, now_ns) for text in (args.before, args.after) if text is not None]
    require_readers()
    from laggard.cli import compare_reading, compare_text
    from laggard.reports.comparing import verdict

    if args.pin is not None:
        pinned = compare_reading.pin(sides[0], args)
        print(json.dumps(pinned) if args.json else compare_text.render_pin(pinned))
        return 0
    found = verdict.compare(*compare_reading.read_sides(sides, args))
    print(json.dumps(found) if args.json else compare_text.render_comparison(found))
    return int(found["verdict"] in FAILING)
