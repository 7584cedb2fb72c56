"""Reads traces from their stored spans, and keeps their views of calls and their flows up to date."""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TypeVar

import msgspec

from laggard.records.groups import grouped
from laggard.records.rows import Drop, Flow, Records, Request
from laggard.records.summary import TimeRange
from laggard.runtime.codec import BadRow, Batch, bounded
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.spans import Span, span_keys
from laggard.sources.traces import is_whole, read_trace
from laggard.store import inbox
from laggard.store.database import Database
from laggard.store.inbox import MAX_TRACE_SPANS, View, of_traces
from laggard.store.write import revise, write_batch

QUIET_S = 7  # OpenTelemetry's exporters send every 5 s.
WAIT_FOR_ROOT_S = 600
_decode = msgspec.json.Decoder(Span).decode
Row = TypeVar("Row", Request, Flow)

log = logging.getLogger(__name__)


@dataclass
class Reading:
    views: list[View] = field(default_factory=list)  # New or not.
    withdrawn: list[View] = field(default_factory=list)
    open_until_s: dict[str, int] = field(default_factory=dict)  # The traces to read again, and when.
    rootless: set[str] = field(default_factory=set)  # Of those, the ones that are still under way.
    # What is to be written:
    changed_views: list[View] = field(default_factory=list)
    flows: list[Flow] = field(default_factory=list)
    withdrawn_flows: list[Flow] = field(default_factory=list)
    drops: list[Drop] = field(default_factory=list)


def read_traces(database: Database, rules: FlowRules, traces: Mapping[str, TimeRange], close_all: bool) -> Reading:
    """A trace that is still open gives no flow and no failed call, since its root or a retry may follow."""
    time = TimeRange(min(each.start_ns for each in traces.values()), max(each.end_ns for each in traces.values()))
    stored, kept, flows = of_traces(database, list(traces), time)
    views_of = grouped((each for each in kept if each.view.request.span_ids), lambda each: each.view.request.trace_id)
    flows_of, now_s = grouped(flows, lambda flow: flow.id), database.now_s()
    reading = Reading()
    for trace_id, own in grouped(stored, lambda span: span.trace_id).items():
        if trace_id not in traces:
            continue
        own = sorted({span.span_id: span for span in sorted(own, key=lambda span: span.stored_s)}.values())
        try:
            spans = [_decode(span.payload) for span in own]
            read, closes_s = read_trace(spans, rules), _closes_s(spans, [span.stored_s for span in own], now_s)
            is_open = closes_s > now_s and not close_all and (read.flows or _has_failed_calls(read.requests))
            if is_open:
                read, reading.open_until_s[trace_id] = read_trace(spans, rules, closed=False), closes_s
                if not is_whole(spans):
                    reading.rootless.add(trace_id)
        except Exception:
            log.exception("could not read trace %s, so its spans count as dropped", trace_id)
            reading.drops.append(Drop(own[0].end_ns, "collector", len(own), "spans"))
            continue
        is_all = not is_open and len(own) < MAX_TRACE_SPANS
        _compare_views(_valid(read.requests, reading), views_of.get(trace_id, []), spans, is_all, reading)
        if not is_open:
            _compare_flows(_valid(read.flows, reading), flows_of.get(trace_id, []), spans, reading)
    inbox.keep(database, reading.changed_views, database.next_revision(), reading.withdrawn)
    deleted = [False] * len(reading.flows) + [True] * len(reading.withdrawn_flows)
    revise(database, "flows", reading.flows + reading.withdrawn_flows, deleted=deleted)
    if reading.drops:
        write_batch(database, Batch("joiner", 0, Records(drops=reading.drops)))
    return reading


def _closes_s(spans: list[Span], stored_s: list[int], now_s: int) -> int:
    if max(stored_s) > now_s:  # The store's clock was set back.
        return now_s
    latest_s = min(stored_s) + WAIT_FOR_ROOT_S
    return min(max(stored_s) + QUIET_S, latest_s) if is_whole(spans) else latest_s


def _has_failed_calls(rows: list[Request]) -> bool:
    return any("app" in row.sources and row.outcome != "completed" for row in rows)


def _valid(rows: Iterable[Row], reading: Reading) -> list[Row]:
    valid = []
    for row in rows:
        try:
            valid.append(bounded(row))
        except BadRow:
            reading.drops.append(Drop(row.end_ns, "collector", 1, "spans", int(isinstance(row, Request))))
    return valid


def _compare_views(
    rows: list[Request], kept: list[inbox.Kept], spans: list[Span], is_all: bool, reading: Reading
) -> None:
    """An earlier view goes if its spans now belong to another. With all of the trace read, also if they are no call."""
    views = {view.key: view for view in map(View, rows)}
    live = {each.view.key: each.view for each in kept if not each.is_withdrawn}
    read = {f"{span.trace_id}/{span.span_id}" for span in spans}
    replaced = read if is_all else {key for row in rows for key in span_keys(row)}
    reading.views += views.values()
    reading.changed_views += [view for key, view in views.items() if live.get(key) != view]
    for each in kept:
        keys = span_keys(each.view.request)
        # One that is withdrawn already may still be a part of a request, if the collector was killed in between.
        is_ours = len(each.view.request.sources) == 1 and read.issuperset(keys)
        if is_ours and each.view.key not in views and not replaced.isdisjoint(keys):
            reading.withdrawn.append(each.view)


def _compare_flows(flows: list[Flow], stored: list[Flow], spans: list[Span], reading: Reading) -> None:
    """A stored flow whose root is not among these spans was read from more than is left of its trace, so it stands."""
    roots = {(span.start_ns, span.end_ns) for span in spans}
    standing = [flow for flow in stored if (flow.start_ns, flow.end_ns) not in roots]
    new = {flow.end_ns: flow for flow in flows if not any(_is_part_of(flow, other) for other in standing)}
    old = {flow.end_ns: flow for flow in stored if (flow.start_ns, flow.end_ns) in roots}
    reading.flows += [flow for end_ns, flow in new.items() if old.get(end_ns) != flow]
    reading.withdrawn_flows += [flow for end_ns, flow in old.items() if end_ns not in new]


def _is_part_of(flow: Flow, other: Flow) -> bool:
    overlap = other.start_ns < flow.end_ns and flow.start_ns < other.end_ns
    return overlap and not set(flow.request_ids).isdisjoint(other.request_ids)
