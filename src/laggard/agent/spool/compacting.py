"""Merges batches into one, and takes the detail out of one."""

from collections.abc import Iterable
from dataclasses import replace

from laggard.agent.spool import files
from laggard.agent.spool.shifting import shifted
from laggard.records.rows import DETAIL, TABLES, Drop, Records
from laggard.runtime import codec


def merge(batches: Iterable[tuple[bytes, int]]) -> bytes:
    """Each comes with the nanoseconds by which to move its times. Raises LaggardError if one is damaged.

    The same batches and shifts always give the same rows.
    """
    whole = codec.Batch("", 0, Records())
    for packed, shift_ns in batches:
        batch = codec.unpack(packed)
        if batch.rejected:  # The collector will not see these, so they are counted for it.
            count = Drop(time_of(batch.records), "collector", len(batch.rejected), "", batch.rejected_requests)
            batch.records.drops.append(count)
        whole.sender, whole.number = batch.sender, batch.number
        for name, rows in shifted(batch.records, shift_ns).tables():
            getattr(whole.records, name).extend(rows)
    return codec.pack(whole)


def time_of(records: Records) -> int:
    """For a count of what a batch has lost: that of its last row, which is on the batch's own clock."""
    return [0, *(getattr(rows[-1], TABLES[name].time) for name, rows in records.tables() if rows)][-1]


def rows_of(records: Records) -> int:
    return len(records) - len(records.drops)


def thin(header: files.Header, batch: codec.Batch) -> bytes:
    """Takes out the detail. Changes both, and returns their file. Rows that could not be unpacked go too."""
    before = rows_of(batch.records) + len(batch.rejected)
    t_ns = time_of(batch.records) + 1 + batch.number % 10**6  # The store tells one count from another by its time.
    kept = batch.records = replace(batch.records, **{table: [] for table in DETAIL})
    if rows := before - rows_of(kept):
        requests = max(0, (header.requests or 0) - len(kept.requests))
        kept.drops = [*kept.drops, Drop(t_ns, "spool", rows, "", requests)]
    header.rows, header.requests, header.drops = rows_of(kept), len(kept.requests), kept.drops
    return files.joined(header, codec.pack(batch))
