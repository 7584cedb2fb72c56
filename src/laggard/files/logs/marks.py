"""Makes a request's start, end and marks from the times in one row of a log."""

from collections.abc import Callable
from itertools import accumulate
from typing import Any

from laggard.files.logs.times import MARKS, LogTimes, TimeColumn
from laggard.files.tables.durations import MAX_DURATION_NS
from laggard.files.tables.moments import EPOCH_NS, items
from laggard.files.tables.table import BadCell, is_missing
from laggard.records.latency import note_chunks
from laggard.records.rows import Outcome, Request

_LISTS = ("gaps", "chunk_times")
_ROUNDING_NS = 1_000_000


class Marker:
    def __init__(self, times: LogTimes, saved_ns: int, is_untimed: bool) -> None:
        """A request of a log that `is_untimed` is made to end at its first token."""
        self._times, self._saved_ns, self._is_untimed = times, saved_ns, is_untimed
        self._readers = [(field, time.column.position, _reader(field, time)) for field, time in times.times.items()]
        self._moment_marks = [field for field in MARKS if field in times.times and times.times[field].is_moment]
        self._has_stamps = "start" in times.times or "end" in times.times
        self._may_subtract = not times.is_coarse or "e2e" not in times.times

    def request(self, line: int, cells: list[str], outcome: Outcome) -> tuple[Request, list[int]]:
        """With its chunks' times. One that did not complete is counted even if its latencies are unreadable."""
        is_completed = outcome == "completed"
        found: dict[str, Any] = {}
        for field, at, read in self._readers:
            try:
                found[field] = read(cells[at])
            except (ValueError, OverflowError):
                if is_completed and not is_missing(cells[at]):
                    raise BadCell(f"its {field} is negative, NaN, over a day or not a time") from None
        start, end, e2e = found.get("start"), found.get("end"), found.get("e2e")
        if e2e is None and start is not None and end is not None and self._may_subtract:
            e2e = end - start
        if start is None and end is not None and e2e is not None:
            start = end - e2e
        ttft, chunks = self._since_start(found, start)
        if e2e is None and not {"e2e", "end"} & self._times.times.keys():
            e2e = ttft if self._is_untimed else chunks[-1] if chunks else _sum_of_parts(ttft, found)
        if e2e is None or not 0 <= e2e <= MAX_DURATION_NS:
            if is_completed:
                raise BadCell("it has no latency" if e2e is None else "it ends before it starts, or over a day after")
            e2e = 0
        start_ns = self._start_ns(line, start if start is not None or end is None else end - e2e, e2e)
        request = Request("", start_ns, start_ns + e2e, outcome, "client", ["client"], self._times.clock)
        parts = found.get("queue", 0) + found.get("prefill", 0) + found.get("decode", 0)
        if max(ttft or 0, parts, chunks[-1] if chunks else 0) > e2e * 1.02 + _ROUNDING_NS or (ttft or 0) < 0:
            if is_completed:
                raise BadCell("its first token, chunks or phases do not lie between its start and end")
            return request, []
        if ttft:  # Tools write 0 when they saw no token.
            request.first_chunk_ns = start_ns + min(ttft, e2e)
        if parts:
            _mark_phases(request, ttft, found)
        if chunks:
            chunks = [start_ns + min(ns, e2e) for ns in chunks]
            note_chunks(request, chunks)
        return request, chunks

    def _since_start(self, found: dict[str, Any], start: int | None) -> tuple[int | None, list[int]]:
        """The TTFT and the chunks' times."""
        for field in self._moment_marks:
            mark = found.pop(field, None)
            if mark and start is not None:
                found[field] = [t_ns - start for t_ns in mark] if field in _LISTS else mark - start
        ttft = found.get("ttft", found.get("first_token"))
        if chunks := found.get("chunk_times"):
            if chunks != sorted(chunks):
                raise BadCell("its chunk times run backwards")
            return chunks[0], chunks
        return ttft, list(accumulate(found["gaps"], initial=ttft)) if ttft and "gaps" in found else []

    def _start_ns(self, line: int, start: int | None, e2e: int) -> int:
        if not self._has_stamps:
            return self._saved_ns - e2e - line  # Rows that share an id must not share an end too.
        if start is None:
            raise BadCell("it has no time")
        start += self._times.offset_ns
        if not (EPOCH_NS.start if self._times.clock == "epoch" else 0) <= start < EPOCH_NS.stop:
            raise BadCell("its time is not of this century")
        return start


def _reader(field: str, time: TimeColumn) -> Callable[[str], Any]:
    return (lambda cell: [time.read(item) for item in items(cell)]) if field in _LISTS else time.read


def _sum_of_parts(ttft: int | None, found: dict[str, Any]) -> int | None:
    if ttft is None and {"queue", "prefill"} <= found.keys():
        ttft = found["queue"] + found["prefill"]
    return ttft + found["decode"] if ttft and "decode" in found else None


def _mark_phases(request: Request, ttft: int | None, found: dict[str, Any]) -> None:
    """A log gives only their lengths, so they are laid end to end, with prefill ending at the first token."""
    queue, prefill, decode = found.get("queue"), found.get("prefill"), found.get("decode")
    latest = request.end_ns - request.start_ns - (decode or 0)
    before = (queue or 0) + (prefill or 0)
    first_token = max(before, min(ttft or (latest if prefill is None else 0), latest))
    t_ns = request.start_ns + (0 if prefill is None else first_token - before)
    if queue is not None:
        request.submitted_ns = t_ns
    if queue is not None or prefill is not None:
        request.first_scheduled_ns = t_ns + (queue or 0)
    if prefill is not None or decode is not None:
        request.first_token_ns = request.start_ns + first_token
    if decode is not None:
        request.last_token_ns = request.start_ns + first_token + decode
