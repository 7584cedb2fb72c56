"""The spool's files: a line of JSON that says what a batch answers for, then the batch as it is sent."""

import contextlib
import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import msgspec

from laggard.agent.spool.shifting import ClockSetting, shifted
from laggard.records.rows import DETAIL, TABLES, Drop, Records
from laggard.runtime import codec

VERSION = 2
_NAME = re.compile(r"(?P<number>\d{1,18})\.v(?P<version>\d{1,9})")
_LAST_BYTES = 8192


class Flight(msgspec.Struct, omit_defaults=True):
    """The oldest batches, from when they are first sent until the collector has answered for them."""

    shifts_ns: dict[int, int] = {}  # By number: how far its times are moved.
    is_split: bool = False  # They were refused together, and go one by one.


class Header(msgspec.Struct, omit_defaults=True):
    number: int = 0
    rows: int = 0  # Without `drops`.
    requests: int | None = None
    drops: list[Drop] = []
    tallies: dict[str, int] = {}  # By recorder: its requests that this batch and those before hold or count.
    replaces: list[str] = []  # The files that `drops` counts. A crash may have left them behind.
    thinned_to: int = 0  # Batches up to this number have no detail to give up.
    made_ns: int | None = None
    clock: ClockSetting | None = None  # That of its times.
    flight: Flight | None = None  # Only in the file `last`.

    def shift_to(self, clock: ClockSetting | None) -> int:
        return self.clock.shift_to(clock) if self.clock and clock else 0


def name_of(number: int) -> str:
    return f"{number:012d}.v{VERSION}"


def parse_name(name: str) -> tuple[int, int] | None:
    """Its number and its version."""
    match = _NAME.fullmatch(name)
    return (int(match["number"]), int(match["version"])) if match else None


def joined(header: Header, batch: bytes) -> bytes:
    return b"%b\n%b" % (msgspec.json.encode(header), batch)


def split(content: bytes) -> tuple[Header, bytes]:
    """A damaged header counts as that of one row."""
    line, _, batch = content.partition(b"\n")
    try:
        return msgspec.json.decode(line, type=Header), batch
    except (ValueError, RecursionError):
        return Header(rows=1), batch


def read_last(folder: Path) -> Header:
    try:
        return split((folder / "last").read_bytes())[0]
    except OSError:
        return Header()


def write_last(folder: Path, gone: Header, flight: Flight, sync: bool = False) -> None:
    """Keeps the tallies of a batch that has gone. Written in place, it needs no room on a full disk."""
    line = joined(Header(gone.number, tallies=gone.tallies, flight=flight), b"").ljust(_LAST_BYTES)
    with contextlib.suppress(OSError), _in_place(folder / "last") as file:
        file.write(line)
        if sync:
            os.fsync(file.fileno())


def reserve(folder: Path, size: int) -> None:
    """Keeps that much of the disk for later, if there is as much."""
    with contextlib.suppress(OSError), _in_place(folder / "reserve") as file:
        if (missing := size - file.seek(0, os.SEEK_END)) > 0:
            file.write(os.urandom(missing))  # A file system may compress zeros away.
        elif missing:
            file.truncate(size)


def scan(folder: Path) -> tuple[list[tuple[int, str, int]], int]:
    """Each batch's number, name and size, and how many more a newer Laggard wrote. Those stay as they are."""
    found, newer = [], 0
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, exist_ok=True)
    if not folder.is_dir():
        return [], 0
    for file in folder.iterdir():
        if not (parsed := parse_name(file.name)):
            if file.name.startswith(".") and parse_name(file.stem[1:]):
                file.unlink()  # A draft that a crash left.
        elif parsed[1] > VERSION:
            newer += 1
        else:
            found.append((parsed[0], file.name, file.stat().st_size))
    return sorted(found), newer


def _in_place(path: Path) -> BinaryIO:
    return os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0)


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


def thin(header: Header, batch: codec.Batch) -> bytes:
    """Takes out the detail. Changes both, and returns their file. Rows that could not be unpacked go too."""
    before = rows_of(batch.records) + len(batch.rejected)
    t_ns = time_of(batch.records) + 1 + batch.number % 10**6  # The store tells one count from another by its time.
    kept = batch.records = replace(batch.records, **{table: [] for table in DETAIL})
    if rows := before - rows_of(kept):
        requests = max(0, (header.requests or 0) - len(kept.requests))
        kept.drops = [*kept.drops, Drop(t_ns, "spool", rows, "", requests)]
    header.rows, header.requests, header.drops = rows_of(kept), len(kept.requests), kept.drops
    return joined(header, codec.pack(batch))
