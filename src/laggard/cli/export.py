"""`laggard export`, which reads a collector's rows a little at a time."""

import argparse
import json
from collections.abc import Callable, Iterator
from dataclasses import fields
from pathlib import Path
from typing import Any

from laggard.cli.extras import require
from laggard.cli.parser import settings_of
from laggard.cli.sources import dropped_in, incomplete, time_range, wait_until_stored
from laggard.cli.terminal import Progress
from laggard.records.answers.health import Lacking
from laggard.records.rows import TABLES
from laggard.records.selection import Selection
from laggard.records.summary import TimeRange
from laggard.records.times import SECOND
from laggard.reports.wording import lacking_sentences
from laggard.runtime.client import Client, client_for
from laggard.runtime.escaping import plain

ROWS_AT_ONCE = 1000  # A full page is ten times that, and one of requests takes 80 MB to parse.


def export(args: argparse.Namespace) -> int:
    client = client_for(settings_of(args))
    span = time_range(args, client)
    require("collector", "msgspec")
    from laggard.files.recording.write import write_recording

    if (behind := wait_until_stored(args, [(client, span, Selection())])) and not args.allow_incomplete:
        raise incomplete(behind)
    lacking = Lacking(behind=behind, dropped_requests=dropped_in(client, span))
    with Progress() as progress:
        rows = StoredRows(client, progress)
        # A fixed end keeps the files in step with each other while traffic goes on.
        requests = write_recording(Path(args.folder), rows, span._replace(end_ns=min(span.end_ns, rows.last_ns + 1)))
    hint = "" if requests else " The range is empty: try a longer --since."
    text = plain(f"{lacking_sentences(lacking)} Wrote {requests:,} requests to {args.folder}.{hint}".strip())
    print(json.dumps({"requests": requests, "folder": args.folder, **lacking}) if args.json else text)
    return 0


class StoredRows:
    def __init__(self, client: Client, progress: Callable[[str], None]) -> None:
        self._client, self._progress = client, progress
        self._tables = client.get("health")["tables"]
        self.last_ns: int = max(table["last_ns"] or 0 for table in self._tables.values())

    def __call__(self, table: str, time: TimeRange) -> Iterator[Any]:
        """In time order. Each question covers about as much time as held ROWS_AT_ONCE in the one before."""
        row_type, stored = TABLES[table].row, self._tables.get(table, {})
        names = {field.name for field in fields(row_type)}  # A newer collector may know more.
        start_ns, width_ns, count = time.start_ns, SECOND, 0
        while start_ns < time.end_ns:
            end_ns = time.end_ns
            if stored.get("rows", 0) > ROWS_AT_ONCE and start_ns <= stored["last_ns"]:
                end_ns = min(end_ns, max(start_ns, stored["first_ns"]) + width_ns)
            page = self._client.get("records", table=table, start_ns=start_ns, end_ns=end_ns)
            rows, start_ns = page.pop("rows"), page["next_ns"] or end_ns
            yield from (row_type(**{name: row[name] for name in names & row.keys()}) for row in rows)
            width_ns = max(SECOND, min(2 * width_ns, width_ns * ROWS_AT_ONCE // max(len(rows), 1)))
            count += len(rows)
            rows.clear()
            self._progress(f"exporting {table}: {count:,} rows")
