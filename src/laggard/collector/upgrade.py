"""Takes in what a collector of schema 7 had accepted and not finished with."""

import logging
import shutil
from pathlib import Path

import msgspec

from laggard.collector.ingest.intake import Intake
from laggard.errors import LaggardError
from laggard.records.rows import Records, Request, Trace
from laggard.runtime import codec
from laggard.sources.spans import Span
from laggard.store.database import Database
from laggard.store.schema import from_version_7

log = logging.getLogger(__name__)


class _Entry(msgspec.Struct):
    requests: list[Request] = []
    traces: list[Trace] = []
    spans: list[Span] = []


class _Group(msgspec.Struct):
    batches: list[bytes] = []


def take_unfinished(database: Database, data_dir: Path | None, tell: from_version_7.Tell = lambda _news: None) -> None:
    """`data_dir` is that of an embedded store, whose journal held the batches that were being written."""
    intake = Intake(database)
    for payload in from_version_7.waiting_entries(database, tell):
        entry = msgspec.json.decode(payload, type=_Entry)
        intake.take_spans(entry.spans, 0)
        intake.take_batches([codec.Batch("upgrade", 0, Records(entry.requests, traces=entry.traces))])
    if data_dir and (journal := data_dir / "groups" / "unfinished").exists():
        try:
            group = msgspec.msgpack.decode(journal.read_bytes(), type=_Group)
            batches = list(map(codec.unpack, group.batches))
        except (ValueError, LaggardError) as error:
            log.warning(
                "%s is damaged (%s); its batches were not acknowledged, so their agents resend them", journal, error
            )
        else:
            intake.take_batches(batches)
    if data_dir:
        shutil.rmtree(data_dir / "groups", ignore_errors=True)
