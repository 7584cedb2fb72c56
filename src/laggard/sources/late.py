"""Recognises what is stored already: it was sent again, read again after a restart, or came too late to be joined."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from dataclasses import replace

from laggard.records.groups import grouped
from laggard.records.latency import last_attempt_ns
from laggard.records.rows import Flow, Request
from laggard.sources.match import Call, attach, overlap
from laggard.sources.merge import Seen, has_real_id, sources_of
from laggard.sources.parts import NEARBY, are_legs, are_sequences
from laggard.sources.spans import span_keys


class Stored:
    """The stored requests that some rows may belong to."""

    def __init__(self, rows: list[Request]) -> None:
        self._rows, self._spans = rows, {key for row in rows for key in span_keys(row)}
        self._named: dict[Hashable, list[Request]] = {}
        for row in sorted(rows, key=last_attempt_ns):
            for name in filter(None, {row.id, row.trace_id, row.request_bytes}):
                self._named.setdefault(name, []).append(row)

    def new(self, calls: list[Call]) -> list[Call]:
        calls = [call for call in calls if not any(self._has(each.request) for each in call)]
        known = [[Seen(row)] for row in self._rows]
        alone = set(map(id, attach(known, [each for call in calls for each in call])))
        return [call for call in calls if alone.issuperset(map(id, call))]

    def prefill_replicas(self, row: Request) -> Iterator[str]:
        """Those whose leg of this call was stored without it."""
        for name in (row.id, row.trace_id) if row.sources == ["spans"] else ():
            yield from (each.replica for each in self._near(name, row) if are_legs(each, row))

    def told_apart(self, joined: list[Seen]) -> Iterator[Seen]:
        """The store knows a request by its id and its end, so one of two that share both ends a nanosecond later."""
        taken, moved_to = {(row.id, row.end_ns) for row in self._rows}, dict[tuple[str, int], int]()
        for row, trace in joined:
            end_ns = moved_to.get((row.id, row.end_ns), row.end_ns)
            while (row.id, end_ns) in taken:
                end_ns += 1
            taken.add((row.id, end_ns))
            if end_ns != row.end_ns:
                moved_to[row.id, row.end_ns] = end_ns
                row, trace = replace(row, end_ns=end_ns), trace and replace(trace, end_ns=end_ns)
            yield Seen(row, trace)

    def _has(self, row: Request) -> bool:
        name = row.id if has_real_id(row) or row.id in self._named else row.request_bytes
        return not self._spans.isdisjoint(span_keys(row)) or any(_repeats(row, it) for it in self._near(name, row))

    def _near(self, name: Hashable, row: Request) -> list[Request]:
        """A server may give every call one id."""
        named = self._named.get(name, [])
        middle = bisect_left(named, last_attempt_ns(row), key=last_attempt_ns)
        return named[max(0, middle - NEARBY) : middle + NEARBY]


def _repeats(row: Request, stored: Request) -> bool:
    """Whether `stored` was made from this very row, or for spans from another sequence of its call."""
    source = sources_of(row)[0]
    if source == "app" or source not in sources_of(stored):
        return False
    if source == "recorder":
        return row.arrival_ns == stored.arrival_ns and row.replica == stored.replica
    if source == "spans":
        if not row.engine_ids or (row.replica != stored.replica and "recorder" not in stored.sources):
            return False
        return are_sequences(row, stored) if stored.sources == ["spans"] else overlap(row, stored)
    if "app" in stored.sources:
        return last_attempt_ns(stored) <= row.start_ns and row.end_ns <= stored.end_ns
    # It may have been moved onto an engine's clock.
    as_long = 0 <= (stored.end_ns - stored.start_ns) - (row.end_ns - row.start_ns) <= 1
    return as_long and (row.start_ns == stored.start_ns or len(stored.sources) > 1)


def new_flows(flows: list[Flow], stored: list[Flow]) -> Iterator[Flow]:
    """A part of a trace, read on its own, has another root than the whole had, but the same calls."""
    ends = {(flow.id, flow.end_ns) for flow in stored}
    by_call = grouped(((name, flow) for flow in stored for name in flow.request_ids), lambda it: (it[1].id, it[0]))
    for flow in flows:
        same_calls = (each for name in flow.request_ids for _, each in by_call.get((flow.id, name), ()))
        a_part = any(each.start_ns < flow.end_ns and flow.start_ns < each.end_ns for each in same_calls)
        if not a_part and (flow.id, flow.end_ns) not in ends:
            ends.add((flow.id, flow.end_ns))
            yield flow
