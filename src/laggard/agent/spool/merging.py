"""Makes one batch of several. The same batches and shifts always give the same rows."""

from collections.abc import Iterable

from laggard.agent.spool.shifting import shifted
from laggard.records.rows import TABLES, Drop, Records
from laggard.runtime import codec


def merge(batches: Iterable[tuple[bytes, int]]) -> bytes:
    """Each comes with the nanoseconds by which to move its times. Raises LaggardError if one is damaged."""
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
