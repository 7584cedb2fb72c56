"""Holds what one source has said of a call until the others have had their say."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from laggard.flow_rules import FlowRules
from laggard.records.rows import Flow, Request, Source
from laggard.sources.match import Call, attach, calls, overlap
from laggard.sources.merge import Seen, has_real_id, sources_of
from laggard.sources.parts import PREFILL_REPLICA, are_legs, may_be_prefill_leg
from laggard.sources.spans import Span
from laggard.sources.traces import is_whole, read_trace

_S = 10**9
HOLD_NS = 6 * _S + _S // 2  # OpenTelemetry's exporters send every 5 s.
BRIEF_HOLD_NS = 3 * _S // 2
LONG_HOLD_NS = 600 * _S  # For a trace's root, or a decode leg.
EXPECTED_FOR_NS: dict[Source, int] = {"recorder": 30 * _S, "proxy": 30 * _S, "spans": 900 * _S, "app": 900 * _S}
MAX_SPANS = 200_000  # Past this the oldest traces are read as they stand.
MAX_TRACE_SPANS = 10_000

Key = tuple[str, str, int]


@dataclass(slots=True)
class _Trace:
    first_ns: int
    last_ns: int
    changed: bool = True
    whole: bool = False
    spans: dict[str, Span] = field(default_factory=dict)
    given: set[Key] = field(default_factory=set)


class Pending:
    """Times are the collector's own, of when it received something."""

    def __init__(self, rules: FlowRules) -> None:
        self._rules = rules
        self._rows: dict[Key, tuple[int, Seen]] = {}
        self._traces: dict[str, _Trace] = {}
        self._heard_ns: dict[Source, int] = {}
        self._disaggregated = False
        self.flows: list[tuple[int, Flow]] = []

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def oldest_ns(self) -> int | None:
        times = [t for t, _ in (*self._rows.values(), *self.flows)] + [each.first_ns for each in self._traces.values()]
        return min(times, default=None)

    def heard_from(self, source: Source, now_ns: int) -> None:
        self._heard_ns[source] = now_ns

    def expected(self, now_ns: int) -> set[Source]:
        return {source for source, t in list(self._heard_ns.items()) if now_ns - t < EXPECTED_FOR_NS.get(source, 0)}

    def add_rows(self, rows: Iterable[Seen], now_ns: int) -> None:
        for seen in rows:
            since_ns = self._rows.get(key := _key(seen.request), (now_ns,))[0]
            self._rows[key] = since_ns, seen
            self.heard_from(sources_of(seen.request)[0], now_ns)

    def add_spans(self, spans: Iterable[Span], now_ns: int) -> None:
        for span in spans:
            trace = self._traces.get(span.trace_id) or self._traces.setdefault(span.trace_id, _Trace(now_ns, now_ns))
            trace.spans[span.span_id], trace.last_ns, trace.changed = span, now_ns, True

    def due(self, now_ns: int, everything: bool = False) -> list[Call]:
        """They stay here until `done`."""
        self._read_traces(now_ns, everything)
        found = calls(seen for _, seen in self._rows.values())
        self._disaggregated |= any(PREFILL_REPLICA in each.request.labels for call in found for each in call)
        since = {span: t for t, seen in self._rows.values() for span in seen.request.span_ids}
        expected = self.expected(now_ns)

        def waited_ns(row: Request) -> int:
            return now_ns - (max(map(since.__getitem__, row.span_ids)) if row.span_ids else self._rows[_key(row)][0])

        return [
            call
            for call in found
            if everything or max(waited_ns(each.request) for each in call) >= self._hold_ns(call, expected)
        ]

    def done(self, finished: list[Call]) -> None:
        rows = [each.request for call in finished for each in call]
        keys, spans = set(map(_key, rows)), {span for row in rows for span in row.span_ids}
        for key, (_, (row, _)) in list(self._rows.items()):
            if key in keys or spans.intersection(row.span_ids):
                del self._rows[key]
                if trace := self._traces.get(row.trace_id):
                    trace.given.add(key)

    def not_among(self, stored: list[Request], due: list[Call]) -> list[Call]:
        """Leaves out what came again, or too late to be joined."""
        spans = {span for row in stored for span in row.span_ids}
        known = [[Seen(row)] for row in stored]
        names: dict[object, list[Request]] = {}
        for row in stored:
            for name in (row.id, row.trace_id, row.request_bytes):
                names.setdefault(name, []).append(row)

        def is_stored(row: Request) -> bool:
            if row.sources == ["spans"]:
                peers = (*names.get(row.id, ()), *(names.get(row.trace_id, ()) if row.trace_id else ()))
                self._disaggregated |= any(are_legs(each, row) or are_legs(row, each) for each in peers[:64])
            same = names.get(row.id if has_real_id(row) or row.id in names else row.request_bytes, ())
            return bool(spans.intersection(row.span_ids)) or any(_repeats(row, each) for each in same)

        due = [call for call in due if not any(is_stored(each.request) for each in call)]
        alone = {id(each) for each in attach(known, [each for call in due for each in call])}
        return [call for call in due if all(id(each) in alone for each in call)]

    def _hold_ns(self, call: Call, expected: set[Source]) -> int:
        rows = [each.request for each in call]
        present = {source for row in rows for source in sources_of(row)}
        missing = expected - present
        if not any(row.trace_id for row in rows):
            missing.discard("app")
        if "recorder" in present:  # An engine's spans add nothing to it.
            return HOLD_NS if missing - {"spans"} else 0
        one_leg = any(row.sources == ["spans"] and may_be_prefill_leg(row) for row in rows)
        if one_leg and self._disaggregated:
            return LONG_HOLD_NS
        growing = any(not trace.whole for row in rows if (trace := self._traces.get(row.trace_id)))
        if missing or growing or one_leg or self._disaggregated:
            return HOLD_NS
        return BRIEF_HOLD_NS if any(row.span_ids for row in rows) else 0

    def _read_traces(self, now_ns: int, everything: bool) -> None:
        too_many = sum(len(trace.spans) for trace in self._traces.values()) - MAX_SPANS
        for trace_id, trace in list(self._traces.items()):
            spans = list(trace.spans.values())
            if trace.changed:
                trace.whole = is_whole(spans)
            quiet = trace.whole and now_ns - trace.last_ns >= HOLD_NS
            overdue = now_ns - trace.first_ns >= LONG_HOLD_NS or len(spans) >= MAX_TRACE_SPANS or too_many > 0
            if closed := everything or quiet or overdue:
                del self._traces[trace_id]
                too_many -= len(spans)
            if closed or trace.changed:
                trace.changed = False
                read = read_trace(spans, self._rules, closed)
                self.add_rows((Seen(row) for row in read.requests if _key(row) not in trace.given), trace.last_ns)
                self.flows += [(trace.first_ns, flow) for flow in read.flows]


def _key(row: Request) -> Key:
    return f"{sources_of(row)[0]}/{row.replica}", row.id, row.end_ns


def _repeats(row: Request, stored: Request) -> bool:
    """Whether `stored` was made from this very row, or for spans from another sequence of its call."""
    source = sources_of(row)[0]
    if source not in sources_of(stored):
        return False
    if source == "recorder":
        return row.arrival_ns == stored.arrival_ns and row.replica == stored.replica
    if source == "spans":
        same_engine = row.replica == stored.replica or "recorder" in stored.sources
        return row.id == stored.id and same_engine and overlap(row, stored)
    if source == "proxy" and "app" in stored.sources:
        return stored.start_ns <= row.start_ns and row.end_ns <= stored.end_ns
    return row.end_ns - row.start_ns == stored.end_ns - stored.start_ns
