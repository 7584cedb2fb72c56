import zlib

import msgspec


def pack_by_row(batch):
    """As the first release does."""
    records = {name: rows for name, rows in batch.records.tables() if rows}
    return zlib.compress(msgspec.msgpack.encode({"version": 1, "records": records}))
