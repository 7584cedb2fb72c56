"""`laggard import` and `laggard export`."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from laggard.cli.extras import require
from laggard.cli.parser import settings_of
from laggard.cli.sources import is_url, require_readers, time_range
from laggard.cli.terminal import Progress, plain
from laggard.client import client_for
from laggard.errors import LaggardError
from laggard.records.rows import TABLES
from laggard.records.summary import TimeRange


def import_(args: argparse.Namespace) -> int:
    client = client_for(settings_of(args))
    if any(map(is_url, args.sources)):
        raise LaggardError("import reads files; name the collector with --collector URL")
    require_readers()
    from laggard.cli.files import open_files
    from laggard.cli.upload import Upload

    upload = Upload(client)
    with open_files(args) as files:
        upload.send(files)
        files.say_notes()
    print(json.dumps(upload.counts()) if args.json else upload.sentences())
    return 0


def export(args: argparse.Namespace) -> int:
    client, span = client_for(settings_of(args)), time_range(args)
    require("collector", "msgspec")
    from laggard.recording.write import write_recording

    # A fixed end keeps the files in step with each other while traffic goes on.
    last_ns = max(table["last_ns"] or 0 for table in client.get("health")["tables"].values())
    span = span._replace(end_ns=min(span.end_ns, last_ns + 1))

    def rows(table: str, within: TimeRange) -> Iterator[Any]:
        row_type = TABLES[table].row
        names = {field.name for field in fields(row_type)}  # A newer collector may know more.
        start_ns, count = within.start_ns, 0
        while start_ns is not None:
            page = client.get("records", table=table, start_ns=start_ns, end_ns=within.end_ns)
            yield from (row_type(**{name: row[name] for name in names & row.keys()}) for row in page["rows"])
            start_ns, count = page["next_ns"], count + len(page["rows"])
            progress(f"exporting {table}: {count:,} rows")

    with Progress() as progress:
        requests = write_recording(Path(args.folder), rows, span)
    hint = "" if requests else " The range is empty: try a longer --since."
    text = f"Wrote {requests:,} requests to {plain(args.folder)}.{hint}"
    print(json.dumps({"requests": requests, "folder": args.folder}) if args.json else text)
    return 0
