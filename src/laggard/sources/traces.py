"""Reads the spans of one trace: the engines' requests, an application's calls to them, and the flow around those."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from laggard.records.rows import Records, Request
from laggard.runtime.config.flow_rules import FlowRules
from laggard.sources.app import conventions
from laggard.sources.app.calls import find_calls, request_of
from laggard.sources.app.flow import find_flows
from laggard.sources.app.tree import Tree, roots_of
from laggard.sources.engines.base import RequestSpans, SpanReader, drop_impossible_marks
from laggard.sources.engines.table import ENGINES
from laggard.sources.spans import Span


@dataclass
class _Split:
    trees: list[tuple[SpanReader, RequestSpans]] = field(default_factory=list)
    rest: list[Span] = field(default_factory=list)  # The application's.
    rootless: bool = False  # Some of an engine's spans came without their root.


def read_trace(spans: list[Span], rules: FlowRules, closed: bool = True) -> Records:
    """Its `requests`, one for each observer of a call and not yet joined; if it is `closed`, its `flows` too."""
    split = _split(spans)
    served = []
    for engine, tree in split.trees:
        if request := engine.read(tree):
            request.engine = engine.name
            drop_impossible_marks(request)
            served.append(request)
    seen = read_app(split.rest, served, rules, closed) if split.rest else Records()
    seen.requests = served + seen.requests
    return seen


def is_whole(spans: list[Span]) -> bool:
    """False while a root, or another process's part of a tree, is missing and could change what `read_trace` gives."""
    split = _split(spans)
    if split.rootless or not all(engine.is_whole(tree) for engine, tree in split.trees):
        return False
    return not split.rest or bool(roots_of(split.rest))


def _split(spans: list[Span]) -> _Split:
    """All that lies under an engine's root is one request, even another engine's root."""
    for each in ENGINES:
        spans = each.prepare(spans)
    by_id = {span.span_id: span for span in spans}
    children: dict[str, list[Span]] = defaultdict(list)
    for span in by_id.values():
        children[span.parent_id].append(span)
    split, unread = _Split(), dict(by_id)
    tops = [span for span in by_id.values() if span.parent_id not in by_id]
    # Spans whose parents run in a circle have no top, and are reached last.
    for span in [*_with_descendants(tops, children, by_id), *by_id.values()]:
        if unread.pop(span.span_id, None) is None:
            continue
        family = RequestSpans(span, children[span.span_id], by_id.get(span.parent_id))
        engine = next((engine for engine in ENGINES if engine.is_root(family)), None)
        if engine is None and not any(other.is_part(span) for other in ENGINES):
            split.rest.append(span)
            continue
        below = _with_descendants(family.below, children, unread)
        for member in below:
            del unread[member.span_id]
        if engine:
            split.trees.append((engine, family._replace(below=below)))
        else:
            split.rootless = True
    return split


def _with_descendants(spans: list[Span], children: dict[str, list[Span]], among: Mapping[str, Span]) -> list[Span]:
    """Parents come before their children. No span in `spans` may descend from itself within `among`."""
    found = [span for span in spans if span.span_id in among]
    for span in found:
        found.extend(child for child in children[span.span_id] if child.span_id in among)
    return found


def read_app(spans: list[Span], served: list[Request], rules: FlowRules, closed: bool) -> Records:
    """`spans` are one trace's, less the engines' own, whose requests are in `served`.

    Until the trace is `closed` it gives no flow, and no failed call, since a retry may follow.
    """
    tree = Tree(spans)
    calls = [(call, request_of(call, tree)) for call in find_calls(tree, served)]
    routes = {span.span_id: conventions.route_of(root) for root in tree.roots for span in tree.below(root)[1:]}
    for call, row in calls:
        last = call[-1].span
        row.route = routes.get(last.span_id) or conventions.text("route", last)
    return Records(
        requests=[row for _, row in calls if closed or row.outcome == "completed"],
        flows=find_flows(tree, calls, served, rules) if closed and tree.roots else [],
    )
