"""Holds what one source has said of a call until the others have had their say."""

import logging
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field

from laggard.flow_rules import FlowRules
from laggard.records.rows import Flow, Request, Source
from laggard.records.times import SECOND
from laggard.sources.match import Call, calls
from laggard.sources.merge import Seen, sources_of
from laggard.sources.parts import LEG, PREFILL_REPLICA, may_be_prefill_leg
from laggard.sources.spans import Span, span_keys
from laggard.sources.traces import is_whole, read_trace

HOLD_NS = 6 * SECOND + SECOND // 2  # OpenTelemetry's exporters send every 5 s.
BRIEF_HOLD_NS = 3 * SECOND // 2
LONG_HOLD_NS = 600 * SECOND  # For a trace's root, or a decode leg.
EXPECTED_FOR_NS: dict[Source, int] = {
    "recorder": 30 * SECOND,
    "proxy": 30 * SECOND,
    "spans": 900 * SECOND,
    "app": 900 * SECOND,
}
MAX_SPANS = 200_000  # Past this the oldest traces are read as they stand.
MAX_TRACE_SPANS = 10_000

log = logging.getLogger(__name__)


@dataclass(slots=True)
class _Trace:
    first_ns: int
    last_ns: int
    changed: bool = True
    whole: bool = False
    spans: dict[str, Span] = field(default_factory=dict)
    held: set[Hashable] = field(default_factory=set)  # The keys of its rows, as last read.
    given: set[str] = field(default_factory=set)  # The spans whose rows are done.


class Pending:
    """Times are the collector's own, of when it received something."""

    def __init__(self, rules: FlowRules) -> None:
        self._rules = rules
        self._rows: dict[Hashable, tuple[int, Seen]] = {}
        self._traces: dict[str, _Trace] = {}
        self._heard_ns: dict[Source, int] = {}
        self.prefill_replicas: set[str] = set()
        self.flows: list[tuple[int, Flow]] = []
        self.lost = 0  # Spans and rows that could not be read or stored.

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def oldest_ns(self) -> int | None:
        times = [t for t, _ in (*self._rows.values(), *self.flows)] + [each.first_ns for each in self._traces.values()]
        return min(times, default=None)

    def heard_from(self, source: Source, now_ns: int) -> None:
        self._heard_ns[source] = max(now_ns, self._heard_ns.get(source, 0))

    def expected(self, now_ns: int) -> set[Source]:
        return {source for source, t in list(self._heard_ns.items()) if now_ns - t < EXPECTED_FOR_NS.get(source, 0)}

    def add_rows(self, rows: Iterable[Seen], now_ns: int) -> None:
        for seen in rows:
            since_ns = self._rows.get(key := _keys(seen.request)[0], (now_ns,))[0]
            self._rows[key] = since_ns, seen
            self.heard_from(sources_of(seen.request)[0], now_ns)

    def add_spans(self, spans: Iterable[Span], now_ns: int) -> None:
        for span in spans:
            trace = self._traces.get(span.trace_id) or self._traces.setdefault(span.trace_id, _Trace(now_ns, now_ns))
            trace.spans[span.span_id], trace.last_ns, trace.changed = span, now_ns, True

    def due(self, now_ns: int, everything: bool = False) -> list[Call]:
        """They stay here until `done`."""
        self._read_traces(now_ns, everything)
        try:
            found = calls(seen for _, seen in self._rows.values())
        except Exception:
            log.exception("could not join %d rows, so each is stored on its own", len(self._rows))
            return [[seen] for _, seen in self._rows.values()]
        labels = (each.request.labels for call in found for each in call)
        self.prefill_replicas.update(each[PREFILL_REPLICA] for each in labels if PREFILL_REPLICA in each)
        expected = self.expected(now_ns)
        return [call for call in found if everything or now_ns - self._since_ns(call) >= self._hold_ns(call, expected)]

    def done(self, finished: list[Call]) -> None:
        for key in (key for call in finished for each in call for key in _keys(each.request)):
            if (held := self._rows.pop(key, None)) and (trace := self._traces.get(held[1].request.trace_id)):
                trace.given.update(held[1].request.span_ids)

    def _since_ns(self, call: Call) -> int:
        """When its first source had finished."""
        return min(max(self._rows[key][0] for key in _keys(each.request) if key in self._rows) for each in call)

    def _hold_ns(self, call: Call, expected: set[Source]) -> int:
        rows = [each.request for each in call]
        present = {source for row in rows for source in sources_of(row)}
        missing = expected - present
        if not any(row.trace_id for row in rows):
            missing.discard("app")
        if "recorder" in present:  # An engine's spans add nothing to it.
            return HOLD_NS if missing - {"spans"} else 0
        legs = [row for row in rows if row.sources == ["spans"] and may_be_prefill_leg(row)]
        if self.prefill_replicas and any(row.replica in self.prefill_replicas or LEG in row.labels for row in legs):
            return LONG_HOLD_NS
        growing = any(not trace.whole for row in rows if (trace := self._traces.get(row.trace_id)))
        # A span's caller, or the engine that a span called, may be about to send for the first time.
        one_side = present == {"app"} or (present == {"spans"} and rows[0].parent_span_id)
        if missing or growing or one_side or legs or self.prefill_replicas:
            return HOLD_NS
        return BRIEF_HOLD_NS if any(row.span_ids for row in rows) else 0

    def _read_traces(self, now_ns: int, everything: bool) -> None:
        too_many = sum(len(trace.spans) for trace in self._traces.values()) - MAX_SPANS
        for trace_id, trace in list(self._traces.items()):
            full = too_many > 0 or len(trace.spans) >= MAX_TRACE_SPANS
            try:
                if trace.changed:
                    trace.whole = is_whole(list(trace.spans.values()))
                quiet = trace.whole and now_ns - trace.last_ns >= HOLD_NS
                closed = everything or full or quiet or now_ns - trace.first_ns >= LONG_HOLD_NS
                if closed or trace.changed:
                    self._read(trace, closed)
            except Exception:
                log.exception("could not read trace %s, so its spans count as dropped", trace_id)
                closed, self.lost = True, self.lost + len(trace.spans)
            if closed:
                del self._traces[trace_id]
                too_many -= len(trace.spans)

    def _read(self, trace: _Trace, closed: bool) -> None:
        """A span that came since may have changed a row, or made one of two."""
        read = read_trace(list(trace.spans.values()), self._rules, closed)
        rows = {_keys(row)[0]: Seen(row) for row in read.requests if trace.given.isdisjoint(row.span_ids)}
        for key in trace.held - rows.keys():
            self._rows.pop(key, None)
        trace.held, trace.changed = set(rows), False
        self.add_rows(rows.values(), trace.last_ns)
        self.flows += [(trace.first_ns, flow) for flow in read.flows]


def _keys(row: Request) -> Sequence[Hashable]:
    """It is held under the first. If it was put together from several, they are held under the others."""
    return span_keys(row) or [(sources_of(row)[0], row.replica, row.id, row.end_ns)]
