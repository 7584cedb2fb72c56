"""`laggard import` and `laggard export`."""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from laggard.cli.extras import require
from laggard.cli.parser import settings_of
from laggard.cli.sources import add_verdicts, is_url, read_files, time_range
from laggard.cli.terminal import Progress, plain
from laggard.client import Client
from laggard.errors import LaggardError
from laggard.records.rows import TABLES, Records
from laggard.records.summary import TimeRange
from laggard.units import DEFAULT_SINCE, since, time_span

BATCH_ROWS = 5000
TRACE_BATCH_ROWS = 200  # A trace may hold tens of thousands of times.


def import_(args: argparse.Namespace) -> int:
    client = Client(settings_of(args).collector_url)
    if any(map(is_url, args.sources)):
        raise LaggardError("import reads recording folders; name the collector with --collector URL")
    records = read_files(args.sources)
    add_verdicts(records, keep_current=True)
    from laggard import codec

    stored: Counter[str] = Counter()
    sent = rejected = 0
    with Progress() as progress:
        for part in _parts(records):
            answer = client.send(codec.pack(codec.Batch("import", 0, part, imported=True)))
            stored.update(answer["stored"])
            sent, rejected = sent + len(part), rejected + answer["rejected"]
            progress(f"importing: {sent:,} of {len(records):,} rows")
    known = sent - rejected - stored.total()
    if args.json:
        print(json.dumps({"stored": stored, "already_stored": known, "rejected": rejected}))
        return 0
    notes = [f"{known:,} rows were there already."] * bool(known) + [f"{rejected:,} were refused."] * bool(rejected)
    print(f"Stored {stored['requests']:,} requests and {stored.total() - stored['requests']:,} other rows.", *notes)
    if records.requests and not since(DEFAULT_SINCE).holds(first_ns := records.requests[0].end_ns):
        days = (time.time_ns() - first_ns) // (86_400 * 10**9) + 1
        print(
            f"They are from {time_span(first_ns, records.requests[-1].end_ns)}: use `laggard report --since {days}d`."
        )
    return 0


def _parts(records: Records) -> Iterator[Records]:
    # Requests go last, so that their evidence is there when they appear.
    for name, rows in reversed(list(records.tables())):
        size = TRACE_BATCH_ROWS if name == "traces" else BATCH_ROWS
        for first in range(0, len(rows), size):
            yield Records(**{name: rows[first : first + size]})


def export(args: argparse.Namespace) -> int:
    client, span = Client(settings_of(args).collector_url), time_range(args)
    require("collector", "msgspec")
    from laggard.recording.write import write_recording

    # A fixed end keeps the files in step with each other while traffic goes on.
    last_ns = max(table["last_ns"] or 0 for table in client.get("health")["tables"].values())
    span = span._replace(end_ns=min(span.end_ns, last_ns + 1))

    def rows(table: str, within: TimeRange) -> Iterator[Any]:
        start_ns, count = within.start_ns, 0
        while start_ns is not None:
            page = client.get("records", table=table, start_ns=start_ns, end_ns=within.end_ns)
            yield from (TABLES[table].row(**row) for row in page["rows"])
            start_ns, count = page["next_ns"], count + len(page["rows"])
            progress(f"exporting {table}: {count:,} rows")

    with Progress() as progress:
        requests = write_recording(Path(args.folder), rows, span)
    hint = "" if requests else " The range is empty: try a longer --since."
    text = f"Wrote {requests:,} requests to {plain(args.folder)}.{hint}"
    print(json.dumps({"requests": requests, "folder": args.folder}) if args.json else text)
    return 0
