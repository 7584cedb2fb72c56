"""Settles what a request log's time columns mean, and makes each request's start, end and marks from them."""

from collections import Counter
from collections.abc import Callable
from itertools import accumulate
from math import gcd, lcm
from statistics import median_high
from typing import Any

from laggard.errors import LaggardError
from laggard.files.tables.columns import flag_for, recognised, tool_unit
from laggard.files.tables.fields import NS_IN, SIGNS, stem
from laggard.files.tables.moments import EPOCH_NS, TimeColumns, TimeReader, first_items, is_dated, items
from laggard.files.tables.numbers import (
    MAX_DURATION_NS,
    Numbers,
    ToFloat,
    ToNs,
    agreeing_unit,
    duration_reader,
    needs_unit,
    readable,
    with_point,
)
from laggard.files.tables.table import FileColumn, FileTable, is_missing
from laggard.records.latency import note_chunks
from laggard.records.rows import Clock, Outcome, Request
from laggard.runtime.codec import BadRow
from laggard.runtime.units import duration

STAMPS = ("start", "end")
MARKS = ("first_token", "chunk_times")  # Moments in some logs, and lengths since the start in others.
LENGTHS = ("e2e", "ttft", "queue", "load", "prefill", "decode", "gaps")
_LISTS = ("gaps", "chunk_times")
_ROUNDING_NS = 1_000_000
_COARSE_NS = NS_IN["s"] // 2
_NEEDED = (*STAMPS, "e2e")  # Without any other time, a request still counts.
_COLD_NS = NS_IN["s"] // 2  # Ollama reports up to some 300 ms of loading for a model that is in memory.
# What any engine could do. A unit is taken only if it is the one unit that puts the median request within these.
_FASTEST_TOKEN_NS, _SLOWEST_TOKEN_NS, _LONGEST_WAIT_NS = 200_000, 2 * NS_IN["s"], 10 * NS_IN["min"]
_SHORTEST_PART_NS = 2 * NS_IN["ms"]
_ALL_STEPS_NS = lcm(86_400, 100_000) * NS_IN["s"]  # Times are rounded to a part of a day, or to a power of ten.


class LogTimes:
    def __init__(self, table: FileTable, columns: dict[str, FileColumn], numbers: Numbers) -> None:
        self._table, self._columns, self._floats = table, columns, numbers.reader
        self.times: dict[str, TimeReader] = {}
        self.clock: Clock = "none"
        self.offset_ns = 0  # From the log's clock to the epoch.
        on_clock = [field for field in columns if field in STAMPS or (field in MARKS and self._is_on_clock(field))]
        clock = TimeColumns(table, {field: columns[field] for field in on_clock}, numbers)
        self._settle_moments(clock, on_clock)
        step_ns = gcd(_ALL_STEPS_NS, *(t_ns for field in STAMPS for t_ns in self._sampled(field)))
        self.is_coarse = step_ns >= _COARSE_NS  # End minus start is a poor latency.
        lengths = [field for field in columns if field in (*LENGTHS, *MARKS) and field not in on_clock]
        self._settle_lengths(lengths, step_ns)
        if self.is_coarse:
            self._judge_precision(step_ns)
        self.first_ns = next(iter(self._sampled("start") or self._sampled("end")), None)
        clock.rewind()

    def _is_on_clock(self, field: str) -> bool:
        column, start = self._columns[field], self._columns.get("start")
        if start is None or is_dated(self._table, start) or is_dated(self._table, column):
            return is_dated(self._table, column)
        ratio = NS_IN[column.unit] / NS_IN[start.unit] if {column.unit, start.unit} <= set(NS_IN) else 1
        marks, starts = (readable(self._floats(each), first_items(self._table, each)) for each in (column, start))
        return bool(marks and starts) and 0.9 * median_high(starts) <= median_high(marks) * ratio >= min(starts)

    def _settle_moments(self, clock: TimeColumns, fields: list[str]) -> None:
        found: dict[str, TimeReader] = {}
        for field in fields:
            unit = tool_unit(self._table, self._columns[field])
            if moments := clock.moments(field) or clock.moments(field, unit or self._unit_of_own_clock()):
                found[field] = moments
        if unknown := [field for field in fields if field not in found]:
            if set(fields) & set(MARKS) or ("e2e" not in self._columns and "end" in fields):
                raise self._no_unit(unknown)
            flag = flag_for(unknown[0], self._columns[unknown[0]], "s")
            self._note(f"{self._columns[unknown[0]]} has no unit, so it was not used; give one like {flag}.")
        elif len({moments.kind for moments in found.values()}) > 1:
            named = " and ".join(str(self._columns[field]) for field in found)
            raise self._table.refusal(f"{named} are not on one clock; leave one out with --column FIELD=none")
        elif found:
            self.times = found
            self.clock = "epoch" if found[fields[0]].kind == "epoch" else "relative"
            if self.clock == "relative" and (stamps := sorted(self._sampled(fields[0]))):
                self.offset_ns = self._table.file.saved_ns - stamps[len(stamps) * 9 // 10]
            if found[fields[0]].told == "time of day" and {"date", "day"} & set(map(stem, self._table.names)):
                self.clock = "none"

    def _unit_of_own_clock(self) -> str:
        """That in which end minus start agrees with the latency, or the only one that leaves room for the TTFT."""
        field = "e2e" if "e2e" in self._columns else "ttft"
        if not {*STAMPS, field} <= set(self._columns):
            return ""
        column = self._columns[field]
        read = duration_reader(self._floats(column), self._named_unit(column)[0])
        start, end = (self._floats(self._columns[stamp]) for stamp in STAMPS)
        pairs = [(b - a, ns) for a, b, ns in self._side_by_side(start=start, end=end, **{field: read})]
        if field == "e2e":
            return agreeing_unit(pairs)
        return "s" if 2 * sum(span * NS_IN["ms"] * 1.02 < ns for span, ns in pairs) > len(pairs) else ""

    def _settle_lengths(self, fields: list[str], step_ns: int) -> None:
        unknown, inferred = [], ""
        for field in fields:
            column, to_float = self._columns[field], self._floats(self._columns[field])
            unit, told = self._named_unit(column)
            is_bare = not unit and needs_unit(first_items(self._table, column), to_float)
            if is_bare and field == "e2e":
                unit, told = self._unit_of_latency(to_float)
                inferred = unit
            elif is_bare:
                unit = self._unit_of_part(field, to_float, inferred)
                told = f"{unit}, to fit within the latency"
            read = duration_reader(to_float, unit)
            if field == "e2e" and self._disagrees(read, step_ns):
                # A `response_time` may be the time to the first token, and a `duration` that of the audio.
                is_used = column.flagged or self.is_coarse
                verdict = "used all the same" if is_used else "not used"
                self._note(f"{column} does not agree with end minus start; it was {verdict}.")
                if not is_used:
                    continue
            if is_bare and not unit and field == "load" and not column.flagged:
                self._note(f"{column} has no unit, so it was not used.")
            elif is_bare and not unit:
                unknown.append(field)
            else:
                self.times[field] = TimeReader(read, told, "length")
        if unknown:
            raise self._no_unit(unknown)

    def _unit_of_latency(self, to_float: ToFloat) -> tuple[str, str]:
        """The unit, if the file's other numbers settle it, and how they do."""
        if self._beside_spans():
            return (unit := agreeing_unit(self._beside_spans(to_float))), f"{unit}, by start and end"
        if "output_tokens" not in self._columns:
            return "", ""
        tokens = self._floats(self._columns["output_tokens"], whole=True)
        pairs = [pair for pair in self._side_by_side(e2e=to_float, output_tokens=tokens) if min(pair) > 0]
        latency, count = (median_high([pair[at] for pair in pairs] or [0]) for at in (0, 1))
        least_ns, most_ns = count * _FASTEST_TOKEN_NS, count * _SLOWEST_TOKEN_NS + _LONGEST_WAIT_NS
        units = [unit for unit in ("s", "ms", "us", "ns") if 0 < least_ns <= latency * NS_IN[unit] <= most_ns]
        for column in recognised(self._table, SIGNS).get("token_rate", [])[:1]:
            rate = median_high(readable(with_point, first_items(self._table, column)) or [0])
            units = [unit for unit in units if rate / 10 < count / (latency * NS_IN[unit] / 1e9) < rate * 10] or units
        return (units[0], f"{units[0]}, as {latency:g} for {count:g} tokens must be") if len(units) == 1 else ("", "")

    def _unit_of_part(self, field: str, to_float: ToFloat, inferred: str) -> str:
        """That of the latency if it was `inferred` too and fits, or else the one of s and ms that alone fits."""
        whole_ns = self._sampled("e2e") or [round(span) for _, span in self._beside_spans()]
        parts = [each for each in readable(to_float, first_items(self._table, self._columns[field])) if each > 0]
        if not (whole_ns and parts):
            return ""
        least_ns, part = 0 if field in ("queue", "load") else _SHORTEST_PART_NS, median_high(parts)
        most_ns = median_high(whole_ns) * 1.02 if least_ns else max(whole_ns)
        units = {unit for unit in ("s", "ms", inferred or "s") if least_ns <= part * NS_IN[unit] <= most_ns}
        return inferred if inferred in units else units.pop() if len(units) == 1 and least_ns else ""

    def _disagrees(self, read: ToNs, step_ns: int) -> bool:
        if not (spans := self._beside_spans()):
            return False
        pairs = [(ns, span) for ns, span in self._beside_spans(read) if ns and span >= 0]
        agreeing = sum(abs(ns - span) <= step_ns + NS_IN["ms"] + span / 20 for ns, span in pairs)
        return agreeing < 0.8 * len(pairs) or len(pairs) < len(spans) / 2

    def _judge_precision(self, step_ns: int) -> None:
        step = duration(step_ns / 1e6)
        if "e2e" not in self.times and (spans := [span for _, span in self._beside_spans()]):
            if spans.count(0) > len(spans) / 10:
                raise self._table.refusal(
                    f"start and end are rounded to {step}, too coarse to give a latency; save them with fractions of "
                    "a second and not in E-notation, or name a latency with --column e2e=COLUMN:ms",
                    self._table.first_line,
                )
            self._note(f"Start and end are rounded to {step}, and so is each latency.")
        stamps = self._sampled("start") or self._sampled("end")
        if step_ns >= NS_IN["min"] and len(set(stamps)) < len(stamps):
            self.clock = "none"
            self._note("Its times are rounded to a minute or more, so which requests overlapped is unknown.")

    def _named_unit(self, column: FileColumn) -> tuple[str, str]:
        if column.unit in NS_IN:
            return column.unit, column.unit
        if self._table.unit:
            return self._table.unit, f"{self._table.unit}, as the file says"
        unit = tool_unit(self._table, column)
        return unit, f"{unit}, as in {self._table.tool.name}" if unit else "unit in each value"

    def _no_unit(self, fields: list[str]) -> LaggardError:
        first = self._columns[fields[0]]
        values = self._table.values(first)
        line, cell = next((value for value in values if value[1][-1].isdigit()), values[0])
        flags = " ".join(flag_for(field, self._columns[field], "UNIT") for field in fields)
        return self._table.refusal(
            f"the unit of {cell[:30]} in {first} is ambiguous, since nothing in the file shows it; "
            f"give {flags} with s, ms, us or ns as UNIT, or leave a column out with FIELD=none",
            line,
        )

    def _beside_spans(self, read: ToFloat | None = None) -> list[tuple[float, float]]:
        """The sample's latencies, each with its end minus start."""
        if not set(STAMPS) <= set(self.times):
            return []
        readers = {field: self.times[field].read for field in STAMPS}
        found = self._side_by_side(**readers, e2e=read) if read else self._side_by_side(**readers)
        return [(values[-1], values[1] - values[0]) for values in found]

    def _side_by_side(self, **readers: ToFloat) -> list[list[float]]:
        """The sample's rows in which all these fields can be read."""
        places = [(self._columns[field].position, read) for field, read in readers.items()]
        rows = (cells for _, cells in self._table.sample)
        return readable(lambda cells: [read(cells[at]) for at, read in places], rows)

    def _sampled(self, field: str) -> list[int]:
        if field not in self.times:
            return []
        return readable(self.times[field].read, first_items(self._table, self._columns[field]))

    def _note(self, sentence: str) -> None:
        self._table.file.notes.append(sentence[0].upper() + sentence[1:])


class Marker:
    def __init__(self, times: LogTimes, columns: dict[str, FileColumn], saved_ns: int, is_untimed: bool) -> None:
        """A request of a log that `is_untimed` is made to end at its first token."""
        self._times, self._saved_ns, self._is_untimed = times, saved_ns, is_untimed
        self._readers = [(field, columns[field].position, _reader(field, time)) for field, time in times.times.items()]
        self._moment_marks = [field for field in MARKS if field in times.times and times.times[field].kind != "length"]
        self._has_stamps = "start" in times.times or "end" in times.times
        self._may_subtract = not times.is_coarse or "e2e" not in times.times
        self._last_start, self.unread = times.first_ns, Counter[str]()
        self.load_ns = 0  # Of the last request, if its model had to be loaded.

    def request(self, line: int, cells: list[str], outcome: Outcome) -> tuple[Request, list[int]]:
        """With its chunks' times. One that did not complete is counted even if its latencies are unreadable."""
        is_completed, self.load_ns = outcome == "completed", 0
        found: dict[str, Any] = {}
        for field, at, read in self._readers:
            try:
                found[field] = read(cells[at])
            except (ValueError, OverflowError):
                if is_completed and not is_missing(cells[at]):
                    if field in _NEEDED:
                        raise BadRow(f"its {field} is negative, over a day or not a time") from None
                    self.unread[field] += 1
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
                raise BadRow("it has no latency" if e2e is None else "it ends before it starts, or over a day after")
            e2e = 0
        if start is None:
            # An error's record may hold nothing else, and counts all the same.
            start = end - e2e if end is not None else None if is_completed else self._last_start
        start_ns, self._last_start = self._start_ns(line, start, e2e), start
        request = Request("", start_ns, start_ns + e2e, outcome, "client", ["client"], self._times.clock)
        parts = found.get("queue", 0) + found.get("prefill", 0) + found.get("decode", 0)
        if max(ttft or 0, parts, chunks[-1] if chunks else 0) > e2e * 1.02 + _ROUNDING_NS or (ttft or 0) < 0:
            if is_completed:
                raise BadRow("its first token, chunks or phases do not lie between its start and end")
            return request, []
        if _COLD_NS <= found.get("load", 0) <= (e2e - parts) * 1.02:
            self.load_ns = min(found["load"], e2e - parts)
        if ttft:  # Tools write 0 when they saw no token.
            request.first_chunk_ns = start_ns + min(ttft, e2e)
        if parts:
            _mark_phases(request, ttft, found, self.load_ns)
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
                raise BadRow("its chunk times run backwards")
            return chunks[0], chunks
        return ttft, list(accumulate(found["gaps"], initial=ttft)) if ttft and "gaps" in found else []

    def _start_ns(self, line: int, start: int | None, e2e: int) -> int:
        if not self._has_stamps:
            return self._saved_ns - e2e - line  # Rows that share an id must not share an end too.
        if start is None:
            raise BadRow("it has no time")
        start += self._times.offset_ns
        if not (EPOCH_NS.start if self._times.clock == "epoch" else 0) <= start < EPOCH_NS.stop:
            raise BadRow("its time is not of this century")
        return start


def _reader(field: str, time: TimeReader) -> Callable[[str], Any]:
    return (lambda cell: [time.read(item) for item in items(cell)]) if field in _LISTS else time.read


def _sum_of_parts(ttft: int | None, found: dict[str, Any]) -> int | None:
    if ttft is None and {"queue", "prefill"} <= found.keys():
        ttft = found["queue"] + found["prefill"]
    return ttft + found["decode"] if ttft and "decode" in found else None


def _mark_phases(request: Request, ttft: int | None, found: dict[str, Any], load_ns: int) -> None:
    """A log gives only their lengths, so they are laid end to end, with prefill ending at the first token."""
    queue, prefill, decode = found.get("queue"), found.get("prefill"), found.get("decode")
    latest = request.end_ns - request.start_ns - (decode or 0)
    before = (queue or 0) + (prefill or 0)
    first_token = max(
        load_ns + before,
        min(ttft or (latest if prefill is None else 0), latest),
    )
    t_ns = request.start_ns + (0 if prefill is None else first_token - before)
    if queue is not None:
        request.submitted_ns = t_ns
    if queue is not None or prefill is not None:
        request.first_scheduled_ns = t_ns + (queue or 0)
    if prefill is not None or decode is not None:
        request.first_token_ns = request.start_ns + first_token
    if decode is not None:
        request.last_token_ns = request.start_ns + first_token + decode
