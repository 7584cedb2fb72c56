"""`laggard report`."""

import argparse
import json
import sys
import time

from laggard.cli.report_text import render_report
from laggard.cli.sources import add_verdicts, open_sources, time_range
from laggard.client import Client, Json
from laggard.records.rows import Records
from laggard.records.summary import TimeRange
from laggard.units import time_span

WATCH_S = 2


def report(args: argparse.Namespace) -> int:
    source = open_sources(args)
    if isinstance(source, Records):
        add_verdicts(source)
    while True:
        found = _report(source, time_range(args, of_files=isinstance(source, Records)))
        if args.json:
            print(json.dumps(found))
        else:
            clear = "\x1b[H\x1b[J" if args.watch and sys.stdout.isatty() else ""
            print(clear + render_report(found) + ("" if found["first_ns"] or found["running"] else _hint(source)))
        if not args.watch:
            return 0
        time.sleep(WATCH_S)


def _report(source: Client | Records, span: TimeRange) -> Json:
    if isinstance(source, Client):
        return source.get("report", **span._asdict())
    from laggard.reports.files import summarize
    from laggard.reports.report import build_report

    return build_report(summarize(source, span))


def _hint(source: Client | Records) -> str:
    if isinstance(source, Client):
        stored = source.get("health")["tables"]["requests"]
        ends = [stored["first_ns"], stored["last_ns"]] if stored["rows"] else []
    else:
        ends = [request.end_ns for request in source.requests]
    if ends:
        return f"\nThere are requests from {time_span(ends[0], ends[-1])}. Reach them with a longer --since."
    return "\nStart an engine with `laggard run -- vllm serve MODEL` and send it traffic, or see `laggard doctor`."
