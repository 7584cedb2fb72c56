"""Holds a reader's rows to the limits that the store has."""

import re
from collections.abc import Iterator

from laggard.files.file import File, Reader, Row
from laggard.records.rows import Request, Trace
from laggard.runtime.codec import BadRow, bounded
from laggard.sources.spans import Span


def sound_rows(file: File, reader: Reader) -> Iterator[Row]:
    """Counts them in `file.rows`. A request that is skipped takes its trace with it."""
    number, keep_trace = 0, False
    for row in reader.read(file):
        if isinstance(row, Trace):
            if keep_trace and is_sound(row, file, f"the chunk times of row {number}"):
                yield row
            continue
        number += 1
        sound = isinstance(row, Span) or is_sound(row, file, f"row {number}")
        keep_trace = sound and isinstance(row, Request)
        if sound:
            file.rows += 1
            yield row
    if file.skipped and not file.rows:
        why, _ = file.skipped.most_common(1)[0]
        raise file.refusal(
            f"every row was skipped ({file.skipped.total():,}), as at {file.first_skipped[why]}: {why}; "
            "mend the file, or say what its columns mean with --column"
        )
    if not file.rows:
        raise file.refusal(f"{reader.name} without a single row; check that the tool which wrote it has finished")


def is_sound(row: object, file: File, where: str) -> bool:
    try:
        bounded(row)
    except BadRow as error:
        field = re.search(r"at `\$\.(\w+)", str(error))
        file.skip(where, f"its {field[1]} is negative, too large or too long" if field else str(error))
        return False
    return True
