"""Puts a file without dates where an earlier import put it, so that its rows are known again."""

from collections.abc import Callable

from laggard.files.file import File, OnlySummary, Reader
from laggard.records.rows import Request


def place_as_stored(file: File, reader: Reader, stored_end_ns: Callable[[Request], int | None]) -> None:
    try:
        first = next(reader.sound_rows(file.anew()), None)
    except OnlySummary:
        return
    if isinstance(first, Request) and first.clock != "epoch" and (end_ns := stored_end_ns(first)) is not None:
        file.saved_ns += end_ns - first.end_ns
