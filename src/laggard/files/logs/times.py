"""Settles what a request log's time columns mean."""

from collections import Counter
from itertools import pairwise
from math import gcd, lcm
from operator import itemgetter
from statistics import median_high

from laggard.errors import LaggardError
from laggard.files.tables.columns import flag_for, recognised, tool_unit
from laggard.files.tables.fields import NS_IN, SIGNS, stem
from laggard.files.tables.moments import TimeColumns, TimeReader, first_items, is_dated
from laggard.files.tables.numbers import (
    MAX_DURATION_NS,
    Numbers,
    ToFloat,
    ToNs,
    agreeing_unit,
    bulk_reader,
    duration_reader,
    needs_unit,
    readable,
    with_point,
)
from laggard.files.tables.table import FileColumn, FileTable
from laggard.records.rows import Clock
from laggard.runtime.units import capital, duration

STAMPS = ("start", "end")
MARKS = ("first_token", "chunk_times")  # Moments in some logs, and lengths since the start in others.
LENGTHS = ("e2e", "ttft", "queue", "load", "prefill", "decode", "gaps")
PART_SLACK = 1.02  # Tools time a part and the whole separately, so the part may come out this much longer.
_COARSE_NS = NS_IN["s"] // 2
# What any engine could do. A unit is taken only if it is the one unit that puts the median request within these.
_FASTEST_TOKEN_NS, _SLOWEST_TOKEN_NS, _LONGEST_WAIT_NS = 200_000, 2 * NS_IN["s"], 10 * NS_IN["min"]
_MIN_INTERVALS = 10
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
        self.interval_ns = self._interval_ns()
        self.first_ns = next(iter(self._sampled("start") or self._sampled("end")), None)
        clock.rewind()

    def _interval_ns(self) -> int:
        """The whole seconds from each row's time to the next one's, if those are evenly spaced. Otherwise 0."""
        if not self.is_coarse or not (field := next((each for each in STAMPS if each in self.times), "")):
            return 0
        read = self.times[field].read
        stamps = readable(lambda value: (value[0], read(value[1])), self._table.values(self._columns[field]))
        steps = Counter((t_ns - before_ns) // (line - above) for (above, before_ns), (line, t_ns) in pairwise(stamps))
        step_ns, count = max(steps.items(), key=itemgetter(1), default=(0, 0))
        return abs(step_ns) if count >= max(_MIN_INTERVALS, 0.8 * steps.total()) and step_ns % NS_IN["s"] == 0 else 0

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
        """The unit in which end minus start agrees with the latency, or the only one that leaves room for the TTFT."""
        field = "e2e" if "e2e" in self._columns else "ttft"
        if not {*STAMPS, field} <= set(self._columns):
            return ""
        column = self._columns[field]
        read = duration_reader(self._floats(column), self._named_unit(column)[0])
        start, end = (self._floats(self._columns[stamp]) for stamp in STAMPS)
        pairs = [(b - a, ns) for a, b, ns in self._side_by_side(start=start, end=end, **{field: read})]
        if field == "e2e":
            return agreeing_unit(pairs)
        return "s" if 2 * sum(span * NS_IN["ms"] * PART_SLACK < ns for span, ns in pairs) > len(pairs) else ""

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
                in_bulk = bulk_reader(to_float, NS_IN[unit], MAX_DURATION_NS) if unit in NS_IN else None
                self.times[field] = TimeReader(read, told, "length", in_bulk)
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
        """The latency's unit if that was `inferred` too and fits, or else whichever of s and ms alone fits."""
        whole_ns = self._sampled("e2e") or [round(span) for _, span in self._beside_spans()]
        parts = [each for each in readable(to_float, first_items(self._table, self._columns[field])) if each > 0]
        if not (whole_ns and parts):
            return ""
        least_ns, part = 0 if field in ("queue", "load") else _SHORTEST_PART_NS, median_high(parts)
        most_ns = median_high(whole_ns) * PART_SLACK if least_ns else max(whole_ns)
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
        self._table.file.notes.append(capital(sentence))
