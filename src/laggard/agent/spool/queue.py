"""Batches that wait for the collector, oldest first, up to a size.

Whatever is given up is counted in a batch that reaches the disk in the same step, so a crash loses no count.
The oldest batch and those in flight with it are never touched, since the collector may have stored them already. They
are sent again just as they were, also after a crash, so that the store knows their rows for the same ones.
"""

import contextlib
import math
import os
import threading
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from pathlib import Path

from laggard.agent.spool import files
from laggard.agent.spool.files import Flight, Header, merge, rows_of, thin
from laggard.agent.spool.shifting import ClockSetting, shifted
from laggard.errors import LaggardError
from laggard.records.groups import grouped
from laggard.records.outcomes import Losses
from laggard.records.rows import Drop, Records
from laggard.runtime import codec
from laggard.runtime.folders import write_whole

MAX_HELD_BYTES = 16 << 20  # In memory, while the disk refuses.
RESERVE_BYTES = 256 << 10
MAX_COUNTED_TIMES = 16  # In one batch.
MAX_MERGED_BATCHES = 60
MAX_MERGED_ROWS, MAX_MERGED_REQUESTS = 20_000, 5000  # About what a busy agent's one batch asks of the collector.
MAX_MERGED_BYTES = 900_000  # Under the limit that a proxy in front of the collector usually has.
_BLOCK = 4096  # A small file still takes a block of the disk.


@dataclass(slots=True, eq=False)
class SpooledBatch:
    number: int
    name: str
    size: int
    held: bytes | None = None  # Its content, while that is not on disk.


class Spool:
    """One thread may add while another takes."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder, self._max_bytes, self._sender = folder, max_bytes, os.urandom(8).hex()
        self._lock = threading.Lock()
        self._refused: list[SpooledBatch] = []
        self._disk_error = ""
        found, self._newer_files = files.scan(folder)
        self._entries = [SpooledBatch(number, name, _blocks(size)) for number, name, size in found]
        self.bytes = 0
        last = self._gone = files.read_last(folder)
        self._flight = last.flight or Flight()
        self._forget(())
        files.write_last(folder, last, self._flight)
        if self._entries and self._entries[-1].number > last.number:
            last = self._read(self._entries[-1])[0]
            self._unlink(replaced := set(last.replaces) & {entry.name for entry in self._entries[:-1]})
            self._entries = [entry for entry in self._entries if entry.name not in replaced]
        self._number = max([last.number, *(entry.number for entry in self._entries[-1:])])
        self._thinned_to = last.thinned_to
        self.tallies: Mapping[str, int] = last.tallies  # As far as they outlive a crash.
        self.bytes = sum(entry.size for entry in self._entries)

    def add(
        self,
        records: Records,
        tallies: Mapping[str, int],
        now_ns: int,
        clock: ClockSetting | None = None,
        may_wait: bool = False,
    ) -> None:
        """A batch that `may_wait` reaches the disk only if it is still here when the next one comes."""
        with self._lock:
            self._number += 1
            batch = codec.Batch(self._sender, self._number, records)
            header = Header(self._number, rows_of(records), len(records.requests), records.drops, dict(tallies))
            header.thinned_to, header.made_ns, header.clock = self._thinned_to, now_ns, clock
            content = files.joined(header, codec.pack(batch))
            first, room = self._room()
            room -= _blocks(len(content))
            room += self._thin_oldest(first, -room)
            if room < 0:
                size, content = _blocks(len(content)), thin(header, batch)
                room += size - _blocks(len(content))
            if given_up := self._take_oldest(first, -room) + self._refused:
                self._count_in(header, batch.records, given_up, now_ns)
                content = files.joined(header, codec.pack(batch))
            size = _blocks(len(content))
            self._entries.append(SpooledBatch(self._number, files.name_of(self._number), size, content))
            self.bytes += size
            if not may_wait or header.drops or len(self._entries) > 1:
                self._write_held()

    @property
    def is_empty(self) -> bool:
        return not self._entries

    def oldest(self, clock: ClockSetting | None = None) -> tuple[list[SpooledBatch], bytes] | None:
        """The next call's batches, and its body. Those whose clock was unchecked are moved onto `clock`."""
        with self._lock:
            if not self._entries:
                return None
            if not self._flight.shifts_ns:
                self._begin_flight(clock)
            entries = self._entries[: 1 if self._flight.is_split else self._untouchable]
            batches = [(self._read(entry)[1], self._flight.shifts_ns.get(entry.number, 0)) for entry in entries]
        first_body, first_shift_ns = batches[0]
        if len(batches) == 1 and not first_shift_ns:
            return entries, first_body
        try:
            return entries, merge(batches)
        except LaggardError:
            # The collector will refuse the damaged one when its turn comes.
            return self.oldest() if self.split(entries) else (entries, first_body)

    def shipped(self, entries: Sequence[SpooledBatch]) -> None:
        with self._lock:
            self._gone = self._read(entries[-1])[0]
            files.write_last(self._folder, self._gone, self._flight)
            if entries[-1].held:
                self.tallies = self._gone.tallies
                self._unlink(self._gone.replaces)
            self._unlink([entry.name for entry in entries])
            self._forget(entries)

    def split(self, entries: Sequence[SpooledBatch]) -> bool:
        """From now on they go one by one. False if there is only one."""
        if len(entries) > 1:
            with self._lock:
                self._flight.is_split = True
                files.write_last(self._folder, self._gone, self._flight)
        return len(entries) > 1

    def refused(self, entries: Sequence[SpooledBatch]) -> None:
        """For a batch that was sent alone. The next batch counts it."""
        with self._lock:
            self._refused += entries
            self._forget(entries)

    def not_visible(self) -> list[str]:
        lines = []
        if self._disk_error:
            lines.append(f"The agent cannot write its spool ({self._disk_error}), so it holds batches in memory.")
        if self._newer_files:
            lines.append(f"A newer Laggard left {self._newer_files:,} batches in the spool. Upgrade to send them.")
        return lines

    @property
    def _untouchable(self) -> int:
        """How many of the oldest entries must stay as they are, since the collector may have stored them."""
        last_sent = max(self._flight.shifts_ns, default=0)
        return max(1, bisect_right(self._entries, last_sent, key=lambda entry: entry.number))

    def _begin_flight(self, clock: ClockSetting | None) -> None:
        shifts_ns: dict[int, int] = {}
        rows = requests = size = 0
        must_be_noted = False
        for entry in self._entries[:MAX_MERGED_BATCHES]:
            header = self._read(entry)[0]
            rows, requests, size = rows + header.rows, requests + (header.requests or 0), size + entry.size
            fits = rows <= MAX_MERGED_ROWS and requests <= MAX_MERGED_REQUESTS
            fits &= size <= min(MAX_MERGED_BYTES, self._max_bytes // 4)
            # After a crash nothing would show that a batch from memory had been delivered.
            if shifts_ns and (entry.held or not fits):
                break
            shifts_ns[entry.number] = header.shift_to(clock)
            must_be_noted = len(shifts_ns) > 1 or bool(header.clock and not header.clock.is_checked)
        self._flight = Flight(shifts_ns)
        if must_be_noted:
            files.write_last(self._folder, self._gone, self._flight, sync=True)

    def _forget(self, oldest: Sequence[SpooledBatch]) -> None:
        del self._entries[: len(oldest)]
        self.bytes -= sum(entry.size for entry in oldest)
        left = {entry.number for entry in self._entries[: self._untouchable]}
        self._flight.shifts_ns = {number: ns for number, ns in self._flight.shifts_ns.items() if number in left}

    def _room(self) -> tuple[int, int]:
        """The first entry that may be given up, and the bytes that are free."""
        if self._write_held() < len(self._entries):
            # The disk is full before the spool is. Thinning a file takes room for its copy.
            files.reserve(self._folder, 0)
            self._thin_oldest(self._untouchable, RESERVE_BYTES + sum(entry.size for entry in self._held()))
        first = self._write_held()
        files.reserve(self._folder, RESERVE_BYTES if len(self._entries) > 1 else 0)
        if first == len(self._entries):
            return self._untouchable, self._max_bytes - self.bytes
        held = sum(entry.size for entry in self._held())
        return max(self._untouchable, first), min(self._max_bytes, MAX_HELD_BYTES) - held

    def _thin_oldest(self, first: int, wanted: int) -> int:
        """Returns the bytes freed."""
        if wanted <= 0:
            return 0
        freed = 0
        index = max(first, bisect_right(self._entries, self._thinned_to, key=lambda entry: entry.number))
        for entry in self._entries[index:]:
            header, packed = self._read(entry)
            with contextlib.suppress(LaggardError, OSError):
                content = thin(header, codec.unpack(packed))
                if entry.held:
                    entry.held = content
                else:
                    write_whole(self._folder / entry.name, content)
                freed, entry.size = freed + entry.size - _blocks(len(content)), _blocks(len(content))
            if first == self._untouchable:
                self._thinned_to = entry.number
            if freed >= wanted:
                break
        self.bytes -= freed
        return freed

    def _take_oldest(self, first: int, wanted: int) -> list[SpooledBatch]:
        taken = []
        while wanted > 0 and first < len(self._entries):
            taken.append(entry := self._entries.pop(first))
            wanted, self.bytes = wanted - entry.size, self.bytes - entry.size
        return taken

    def _count_in(self, header: Header, records: Records, given_up: list[SpooledBatch], now_ns: int) -> None:
        """Each count keeps the time of its batch, so that a question on that time learns what it lacks."""
        drops = []
        for entry in given_up:
            lost = self._read(entry)[0]
            stage, source = ("collector", "agent") if entry in self._refused else ("spool", "")
            own = Drop(lost.made_ns or now_ns, stage, lost.rows, source, lost.requests or 0)
            drops += shifted(Records(drops=[*lost.drops, own]), lost.shift_to(header.clock)).drops
            header.replaces += lost.replaces if entry.held else [entry.name]
        header.drops = records.drops = _fewer(drops) + records.drops
        self._refused = []

    def _held(self) -> list[SpooledBatch]:
        return list(takewhile(lambda entry: entry.held, reversed(self._entries)))[::-1]

    def _write_held(self) -> int:
        """In order, so that no file's tallies pass over a batch that is only in memory. Returns the first left."""
        held = self._held()
        for index, entry in enumerate(held, len(self._entries) - len(held)):
            try:
                write_whole(self._folder / entry.name, entry.held or b"")
            except OSError as error:
                self._disk_error = error.strerror or "it failed"
                return index
            header, entry.held, self._disk_error = self._read(entry)[0], None, ""
            self.tallies = header.tallies
            self._unlink(header.replaces)
        return len(self._entries)

    def _read(self, entry: SpooledBatch) -> tuple[Header, bytes]:
        try:
            return files.split(entry.held or (self._folder / entry.name).read_bytes())
        except OSError:
            return files.split(b"")

    def _unlink(self, names: Iterable[str]) -> None:
        for name in filter(files.parse_name, names):
            with contextlib.suppress(OSError):
                (self._folder / name).unlink()


def _fewer(drops: list[Drop]) -> list[Drop]:
    """Counts that are handed on again and again must not fill the spool, so neighbours in time are added up."""
    by_time = sorted(grouped(drops, lambda drop: drop.t_ns).items())
    together = max(1, math.ceil(len(by_time) / MAX_COUNTED_TIMES))
    fewer: list[Drop] = []
    for first in range(0, len(by_time), together):
        times_ns, groups = zip(*by_time[first : first + together], strict=True)
        fewer += Losses(chain.from_iterable(groups)).rows(times_ns[0])
    return fewer


def _blocks(size: int) -> int:
    return math.ceil(size / _BLOCK) * _BLOCK
