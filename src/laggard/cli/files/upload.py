"""`laggard import`: sends files to a collector."""

import argparse
import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from laggard.cli.files.opening import Files, open_files
from laggard.cli.parser import settings_of
from laggard.cli.sources import is_url
from laggard.cli.terminal import say
from laggard.diagnosis.columns import Columns
from laggard.errors import LaggardError
from laggard.files.gpus.lining_up import RequestRange
from laggard.files.inputs import place_as_stored
from laggard.records import Json
from laggard.records.rows import Records, Request
from laggard.records.summary import TimeRange
from laggard.records.times import DAY
from laggard.reports.of_files.summary import verdicts_on
from laggard.runtime import codec
from laggard.runtime.client import Client, Denied, Refused, client_for
from laggard.runtime.units import DEFAULT_SINCE, since, time_span

BATCH_ROWS = 5000
TRACE_BATCH_ROWS = 200  # A trace may hold tens of thousands of times.


def import_(args: argparse.Namespace) -> int:
    upload = Upload(client_for(settings_of(args)))
    if any(map(is_url, args.sources)):
        raise LaggardError("import reads files; name the collector with --collector URL")
    with open_files(args) as files:
        upload.send(files)
    print(json.dumps(upload.counts()) if args.json else upload.sentences())
    return 0


class Upload:
    def __init__(self, client: Client) -> None:
        self._client, self._range = client, RequestRange()
        self._stored: Counter[str] = Counter()
        self._sent = self._rejected = 0

    def send(self, files: Files) -> None:
        for file, reader in files.inputs.files:
            place_as_stored(file, reader, self._stored_end_ns)
        self.send_as_placed(files)

    def send_as_placed(self, files: Files, labels: Mapping[str, str] = {}) -> None:
        """Each request and each engine also gets these `labels`."""
        for evidence, chosen in files.parts(TimeRange(), to_store=True):
            for rows in (chosen.requests, chosen.running, chosen.processes) if labels else ():
                for row in rows:
                    row.labels = {**row.labels, **labels}
            self._range.widen(Columns.of(chosen.requests))
            for part in _parts(replace(chosen, verdicts=verdicts_on(evidence, chosen.requests, files.progress))):
                answer = self._client.send(codec.pack(codec.Batch("import", 0, part, imported=True)))
                self._stored.update(answer["stored"])
                self._sent, self._rejected = self._sent + len(part), self._rejected + answer["rejected"]
                files.progress(f"importing: {self._sent:,} rows")
        files.say_notes()

    def counts(self) -> Json:
        known = self._sent - self._rejected - self._stored.total()
        return {"stored": self._stored, "already_stored": known, "rejected": self._rejected}

    def sentences(self) -> str:
        requests, known = self._stored["requests"], self.counts()["already_stored"]
        said = f"Stored {requests:,} requests and {self._stored.total() - requests:,} other rows."
        said += f" {known:,} rows were there already." if known else ""
        said += f" {self._rejected:,} were refused." if self._rejected else ""
        if not (span := self._range.time):
            return said
        days, is_recent = (time.time_ns() - span.start_ns) // DAY + 1, since(DEFAULT_SINCE).holds(span.start_ns)
        reach = "." if is_recent else f": use `laggard report --since {days}d`."
        if not self._range.dated:
            return f"{said}\nThey have no dates, so they lie where the file was saved, {time_span(*span)}{reach}"
        return said if is_recent else f"{said}\nThey are from {time_span(*span)}{reach}"

    def _stored_end_ns(self, request: Request) -> int | None:
        try:
            stored = self._client.get("request", id=request.id)
        except Refused:
            return None
        except Denied:
            say("warning: without the read token, a file without dates is stored anew if it was saved again or copied")
            return None
        # Another log may use the same id.
        same = stored["end_ns"] - stored["start_ns"] == request.end_ns - request.start_ns
        return stored["end_ns"] if same else None


def _parts(records: Records) -> Iterator[Records]:
    # Requests go last, so that their evidence is there when they appear.
    for name, rows in reversed(list(records.tables())):
        size = TRACE_BATCH_ROWS if name == "traces" else BATCH_ROWS
        for first in range(0, len(rows), size):
            yield Records(**{name: rows[first : first + size]})
