"""Takes the detail out of a batch, and counts it in that batch."""

from dataclasses import replace

from laggard.agent.spool import files
from laggard.agent.spool.merging import time_of
from laggard.records.rows import Drop, Records
from laggard.runtime import codec

DETAIL = ("running", "traces", "steps", "ranks", "pauses", "host", "gauges", "gpus")


def rows_of(records: Records) -> int:
    return len(records) - len(records.drops)


def thin(header: files.Header, batch: codec.Batch) -> bytes:
    """Changes both, and returns their file. Rows that could not be unpacked go too."""
    before = rows_of(batch.records) + len(batch.rejected)
    t_ns = time_of(batch.records) + 1 + batch.number % 10**6  # The store tells one count from another by its time.
    kept = batch.records = replace(batch.records, **{table: [] for table in DETAIL})
    if rows := before - rows_of(kept):
        requests = max(0, (header.requests or 0) - len(kept.requests))
        kept.drops = [*kept.drops, Drop(t_ns, "spool", rows, "", requests)]
    header.rows, header.requests, header.drops = rows_of(kept), len(kept.requests), kept.drops
    return files.joined(header, codec.pack(batch))
