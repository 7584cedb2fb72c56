"""Makes the starts, ends and marks of logged requests from their time columns, a batch at a time.

A moment is an integer, and UNREAD if it is unknown. A length of time is a float, and NaN if it is unknown.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from laggard.diagnosis.arrays import Array
from laggard.files.logs.faults import Faults
from laggard.files.logs.times import PART_SLACK, STAMPS, LogTimes
from laggard.files.tables.batches import UNREAD, Batch
from laggard.files.tables.fields import NS_IN
from laggard.files.tables.moments import EPOCH_NS, TimeReader, items
from laggard.files.tables.numbers import MAX_DURATION_NS
from laggard.files.tables.table import FileColumn, is_missing

LISTS = ("gaps", "chunk_times")
_PHASES = ("queue", "prefill", "decode")
_ROUNDING_NS = 1_000_000
_NEEDED = (*STAMPS, "e2e")  # Without any other time, a request still counts.
_COLD_NS = NS_IN["s"] // 2  # Ollama reports up to some 300 ms of loading for a model that is in memory.
_FAR_NS = 2**62 - 1  # Past this century, and two of them add up within 64 bits.

Lists = dict[int, list[int]]  # By place in the batch.
Lengths = defaultdict[str, Array]  # By field.


class Marks(NamedTuple):
    start_ns: Array
    end_ns: Array
    instants: dict[str, Array]  # By field of Request. These and the chunks count from the start.
    chunks: Lists
    load_ns: Array  # 0 unless its model had to be loaded.

    def take(self, places: Array) -> "Marks":
        instants = {name: ns[places] for name, ns in self.instants.items()}
        chunks = dict(enumerate(self.chunks.get(place, []) for place in places.tolist())) if self.chunks else {}
        return Marks(self.start_ns[places], self.end_ns[places], instants, chunks, self.load_ns[places])


class Marker:
    def __init__(self, times: LogTimes, columns: dict[str, FileColumn], saved_ns: int, is_untimed: bool) -> None:
        """A request of a log that `is_untimed` is made to end at its first token."""
        self._times, self._columns, self._saved_ns, self._is_untimed = times, columns, saved_ns, is_untimed
        self._last_start = UNREAD if times.first_ns is None else _within_reach(times.first_ns)
        self.unread = Counter[str]()

    def marks(self, batch: Batch, completed: Array, faults: Faults) -> Marks:
        """A request that did not complete is counted even if its latencies are unreadable."""
        fields, unknown = self._times.times, np.full(batch.lines.size, UNREAD)
        found, lists = self._read(batch, completed, faults)
        start, end = (found.pop(field, unknown) for field in STAMPS)
        lengths: Lengths = defaultdict(lambda: np.full(batch.lines.size, np.nan))
        lengths |= {field: _between(0, ns) for field, ns in found.items() if fields[field].kind == "length"}
        e2e = lengths["e2e"]
        if "end" in fields:
            if not self._times.is_coarse or "e2e" not in fields:
                e2e = _or_else(e2e, _between(start, end))
            start = np.where((start == UNREAD) & ~np.isnan(e2e), _before(end, e2e), start)
        if "first_token" in fields and fields["first_token"].kind != "length":
            lengths["first_token"] = _between(start, np.where(found["first_token"] == 0, UNREAD, found["first_token"]))
        ttft, last_chunk = _or_else(lengths["ttft"], lengths["first_token"]), lengths["last_chunk"]
        chunks = self._chunks(lists, start, ttft, faults)
        for place, own in chunks.items():
            ttft[place], last_chunk[place] = own[0], own[-1]
        if not {"e2e", "end"} & fields.keys():
            e2e = ttft if self._is_untimed else _or_else(last_chunk, _sum_of_parts(ttft, lengths))
        faults.add(completed & np.isnan(e2e), "it has no latency")
        is_timed = (e2e >= 0) & (e2e <= MAX_DURATION_NS)
        faults.add(completed & ~is_timed, "it ends before it starts, or over a day after")
        e2e = np.where(is_timed, e2e, 0)
        if fields.keys().isdisjoint(STAMPS):
            start = self._saved_ns - e2e.astype(int) - batch.lines  # Rows that share an id must not share an end too.
        else:
            start = self._on_the_epoch(np.where(start == UNREAD, end, start), completed, faults)
        parts = sum((np.nan_to_num(lengths[field]) for field in _PHASES if field in fields), np.zeros(e2e.size))
        fits = ~((np.fmax(np.fmax(ttft, last_chunk), parts) > e2e * PART_SLACK + _ROUNDING_NS) | (ttft < 0))
        faults.add(completed & ~fits, "its first token, chunks or phases do not lie between its start and end")
        is_cold = fits & (lengths["load"] >= _COLD_NS) & (lengths["load"] <= (e2e - parts) * PART_SLACK)
        load = np.where(is_cold, np.minimum(lengths["load"], e2e - parts), 0)
        # Tools write 0 when they saw no token.
        instants = {"first_chunk_ns": np.where(fits & (ttft > 0), np.minimum(ttft, e2e), np.nan)}
        if (has_parts := fits & (parts > 0)).any():
            for name, ns in _phases(e2e, ttft, lengths, load).items():
                instants[name] = np.where(has_parts, ns, np.nan)
        for place, own in list(chunks.items()):
            latency = int(e2e[place])
            chunks[place] = [min(ns, latency) for ns in own] if fits[place] else []
        return Marks(start, start + e2e.astype(int), instants, chunks, load)

    def _read(self, batch: Batch, completed: Array, faults: Faults) -> tuple[dict[str, Array], dict[str, Lists]]:
        """What cannot be read in bulk is read a row at a time, since a local time may depend on the one before it."""
        found, lists, left = dict[str, Array](), {field: Lists() for field in LISTS}, []
        for field, time in self._times.times.items():
            cells, into = batch.cells(self._columns[field].position), lists.get(field)
            if into is None:
                found[field] = cells.in_bulk(time.in_bulk)
                places = np.flatnonzero(faults.sound & (found[field] == UNREAD) & cells.filled())
            else:
                places = np.flatnonzero(faults.sound)
            texts = dict(zip(places.tolist(), cells.take(places).texts(), strict=True))
            left.append((field, texts, _reader(field, time), found[field] if into is None else into))
        unreadable = {field: np.zeros(batch.lines.size, bool) for field in self._times.times}
        for place in sorted(set().union(*(texts for _, texts, _, _ in left))):
            for field, texts, read, values in left:
                if place in texts:
                    try:
                        values[place] = read(texts[place])
                    except (ValueError, OverflowError):
                        unreadable[field][place] = not is_missing(texts[place])
        for field, faulty in unreadable.items():
            if field in _NEEDED:
                faults.add(completed & faulty, f"its {field} is negative, over a day or not a time")
            else:
                self.unread[field] += int(np.count_nonzero(completed & faulty & faults.sound))
        return found, lists

    def _chunks(self, lists: dict[str, Lists], start: Array, ttft: Array, faults: Faults) -> Lists:
        chunks = {place: own for place, own in lists["chunk_times"].items() if own}
        if chunks and self._times.times["chunk_times"].kind != "length":
            starts = start.tolist()
            chunks = {at: [ns - starts[at] for ns in own] for at, own in chunks.items() if starts[at] != UNREAD}
        backwards = np.zeros(start.size, bool)
        backwards[[place for place, own in chunks.items() if own != sorted(own)]] = True
        faults.add(backwards, "its chunk times run backwards")
        for place, gaps in lists["gaps"].items():
            if place not in chunks and abs(ttft[place]) > 0:
                chunks[place] = list(accumulate(gaps, initial=int(ttft[place])))
        return chunks

    def _on_the_epoch(self, start: Array, completed: Array, faults: Faults) -> Array:
        offset_ns = _within_reach(self._times.offset_ns)
        least, stop = (EPOCH_NS.start if self._times.clock == "epoch" else 0) - offset_ns, EPOCH_NS.stop - offset_ns
        # An error's record may hold nothing else, and counts all the same. It takes the start of the row above.
        good = np.flatnonzero(faults.sound & (start >= least) & (start < stop))
        starts, bare = np.append(self._last_start, start[good]), np.flatnonzero((start == UNREAD) & ~completed)
        start[bare], self._last_start = starts[np.searchsorted(good, bare)], starts[-1]
        faults.add(start == UNREAD, "it has no time")
        faults.add((start < least) | (start >= stop), "its time is not of this century")
        return start + offset_ns


def _reader(field: str, time: TimeReader) -> Callable[[str], Any]:
    if field in LISTS:
        return lambda cell: [time.read(item) for item in items(cell)]
    return time.read if time.kind == "length" else lambda cell: _within_reach(time.read(cell))


def _within_reach(t_ns: int) -> int:
    return t_ns if -_FAR_NS < t_ns < _FAR_NS else _FAR_NS if t_ns > 0 else -_FAR_NS


def _between(start: Array | int, end: Array) -> Array:
    return np.where((start == UNREAD) | (end == UNREAD), np.nan, end - start)


def _before(end: Array, length: Array) -> Array:
    return np.where(end == UNREAD, UNREAD, end - np.nan_to_num(length).astype(int))


def _or_else(length: Array, other: Array | float) -> Array:
    return np.where(np.isnan(length), other, length)


def _sum_of_parts(ttft: Array, lengths: Lengths) -> Array:
    ttft = _or_else(ttft, lengths["queue"] + lengths["prefill"])
    return np.where(ttft == 0, np.nan, ttft + lengths["decode"])


def _phases(e2e: Array, ttft: Array, lengths: Lengths, load: Array) -> dict[str, Array]:
    """A log gives only their lengths, so they are laid end to end, with prefill ending at the first token."""
    queue, prefill, decode = (np.nan_to_num(lengths[field]) for field in _PHASES)
    no_queue, no_prefill, no_decode = (np.isnan(lengths[field]) for field in _PHASES)
    latest = e2e - decode
    stated = np.where(ttft > 0, ttft, np.where(no_prefill, latest, 0))
    first_token = np.maximum(load + queue + prefill, np.minimum(stated, latest))
    submitted = np.where(no_prefill, 0, first_token - queue - prefill)
    return {
        "submitted_ns": np.where(no_queue, np.nan, submitted),
        "first_scheduled_ns": np.where(no_queue & no_prefill, np.nan, submitted + queue),
        "first_token_ns": np.where(no_prefill & no_decode, np.nan, first_token),
        "last_token_ns": first_token + lengths["decode"],
    }
